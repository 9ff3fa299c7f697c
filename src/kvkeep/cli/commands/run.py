"""`kvkeep run`: starts an engine with kvkeep plugged in, and gets out of the way."""

import os
import shlex
import signal
import sys

import click

from kvkeep.engines.sglang import launch as sglang
from kvkeep.engines.vllm import launch as vllm
from kvkeep.settings import Settings


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--print", "only_print", is_flag=True, help="Show the command instead of running it.")
@click.argument("command", nargs=-1, required=True)
def run(only_print: bool, command: tuple[str, ...]) -> None:
    """Run vLLM or SGLang with kvkeep's settings added.

    \b
    kvkeep run vllm serve MODEL ...
    kvkeep run python -m sglang.launch_server --model-path MODEL ...
    """
    argv = list(command)
    engine = next((engine for engine in (vllm, sglang) if engine.recognizes(argv)), None)
    if engine is None:
        raise click.UsageError(
            f"{shlex.join(argv[:3])} does not start a server that kvkeep knows: "
            "write `vllm serve MODEL` or `python -m sglang.launch_server`"
        )
    try:
        if not Settings.resolve().disable:
            argv = engine.command(argv)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if only_print:
        click.echo(shlex.join(argv))
        return
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        click.echo(f"Error: cannot run {argv[0]}: {error.strerror}", err=True)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)  # as shells do
