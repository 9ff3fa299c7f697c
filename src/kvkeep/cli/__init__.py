"""The `kvkeep` command: its subcommands in `commands/`, and here what they are made of."""

import logging
from importlib import import_module

import click

import kvkeep
from kvkeep.extras import MissingExtraError

_COMMANDS = [
    "generate",
    "run",
    "warm",
    "pin",
    "simulate",
    "stats",
    "top",
    "explain",
    "ls",
    "clear",
    "check",
    "doctor",
]


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = import_module(f"{__name__}.commands.{cmd_name}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except MissingExtraError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(kvkeep.__version__, prog_name="kvkeep")
def main() -> None:
    """Keeps an LLM's KV cache, so that no prompt prefix is computed twice."""
    log = logging.getLogger("kvkeep")
    log.handlers = [logging.StreamHandler()]
    log.setLevel(logging.INFO)
