"""`pdaf monitor`."""

import os
from pathlib import Path

import click

from pdaf_hw.errors import InputError
from pdaf_service.cli.commands.ctl import socket_option
from pdaf_service.cli.runner import json_option, print_json
from pdaf_service.daemon.signals import install_stop_handlers

STOP_POLL_INTERVAL_S = 0.25


@click.command()
@socket_option
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8723,
    show_default=True,
    help="On 127.0.0.1; 0 takes any free one.",
)
@json_option
def command(socket_path: Path | None, port: int, as_json: bool) -> None:
    """Serve a web page that shows and controls a running daemon, until SIGTERM or Ctrl-C.

    Open the address that it prints. It listens on loopback only, so from another computer use
    an ssh tunnel. With --json, it prints one object when it is ready: url, port and pid.
    """
    should_stop = install_stop_handlers()

    from pdaf_service.client import Client
    from pdaf_service.monitor.server import LOOPBACK, MonitorServer

    if socket_path and socket_path.exists() and not socket_path.is_socket():
        raise InputError(f"--socket {socket_path} is not a socket")
    with MonitorServer(socket_path, port) as server:
        try:
            Client(socket_path).close()
        except ConnectionError as error:
            click.echo(f"waiting: {error}", err=True)
        if as_json:
            print_json({"url": server.url, "port": server.port, "pid": os.getpid()})
        else:
            tunnel = f"ssh -N -L {server.port}:{LOOPBACK}:{server.port} USER@BOARD"
            click.echo(f"Open {server.url}")
            click.echo(f"From another computer, first run there: {tunnel}")
        server.timeout = STOP_POLL_INTERVAL_S
        while not should_stop():
            server.handle_request()
