"""Runs `pdaf` commands in the test's process. Their errors are raised, not printed."""

from click.testing import CliRunner

from pdaf_service.cli.main import pdaf


def invoke_command(*arguments, **options):
    """Return click's result, whose `return_value` is the exit status."""
    return CliRunner().invoke(
        pdaf, list(map(str, arguments)), standalone_mode=False, catch_exceptions=False, **options
    )
