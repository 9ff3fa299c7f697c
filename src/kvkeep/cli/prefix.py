"""A file as the start of prompts, for `warm` and `pin`."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from kvkeep.cli.common import inspecting, one_line_errors, require_model
from kvkeep.cli.prompt import read_file

role_option = click.option(
    "--as",
    "role",
    type=click.Choice(["user", "system", "raw"]),
    default="user",
    show_default=True,
    help="Where prompts have the file: at the start of the first user message, as the system "
    "message, or at the start of a text with no chat template.",
)
salt_option = click.option("--salt", metavar="S", help="The tenant's salt (vLLM's cache_salt).")
tokenizer_option = click.option(
    "--tokenizer", metavar="T", help="A hub name or folder, if the model's name is neither."
)


def read_text(file: str, role: str) -> str:
    if not (text := read_file(file, verbatim=role == "raw")):
        raise click.ClickException(f"{file!r} is empty")
    return text


def request_of(text: str, role: str, question: str) -> dict[str, Any]:
    """The fields of an OpenAI-style request that puts `question` after the file."""
    if role == "raw":
        return {"prompt": text + question}
    if role == "user":
        return {"messages": [{"role": "user", "content": f"{text.rstrip()}\n\n{question}"}]}
    system = {"role": "system", "content": text.rstrip()}
    return {"messages": [system, {"role": "user", "content": question}]}


class Prefixes:
    def __init__(self, model: str, role: str) -> None:
        from kvkeep.simulator.served_model import ServedModel  # noqa: PLC0415 - imports torch

        with one_line_errors(f"load the model {model!r}"):
            self._served, self._role = ServedModel(model), role

    def tokens(self, text: str) -> list[int]:
        """Those that every prompt with this file starts with, whatever follows."""
        with one_line_errors("tokenize the file"):
            prompts = [self._served.tokenize(request_of(text, self._role, q)) for q in "A1"]
        same = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*prompts, strict=False))
        return [token for token, _ in same]


def pin_tokens(
    folder: str | None, model: str, tokens: Sequence[int], label: str, salt: str | None = None
) -> dict[str, object]:
    with inspecting(folder) as inspection:
        require_model(inspection, model)
        with one_line_errors(f"pin {label}"):
            pinned, stored = inspection.pin(model, tokens, salt, label)
    return {"file": label, "pinned_tokens": pinned, "stored_tokens": stored}


@contextmanager
def unpinning_on_error(folder: str | None, label: str) -> Iterator[None]:
    """Leaves no new pins for a file that fails, such as those of only some shards."""
    with inspecting(folder) as inspection:
        before = {pin.id for pin in inspection.pins()}
    try:
        yield
    except click.ClickException:
        with inspecting(folder) as inspection:
            for pin in inspection.pins():
                if pin.label == label and pin.id not in before:
                    inspection.unpin(pin.id)
        raise
