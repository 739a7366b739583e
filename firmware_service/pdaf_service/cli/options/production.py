"""The options of a production line, for calibration and the field test."""

import click

from pdaf_service.cli.options.types import FILE, LABEL

serial_option = click.option(
    "--serial", "serial_number", type=LABEL, help="The module's serial number."
)
station_option = click.option(
    "--station", type=LABEL, envvar="PDAF_STATION", show_envvar=True, help="The station's name."
)
limits_option = click.option("--limits", "limits_path", type=FILE, help="A TOML file of limits.")
