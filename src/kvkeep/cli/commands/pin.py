"""`kvkeep pin`."""

from os.path import abspath

import click

from kvkeep.cli.common import dir_option, inspecting, json_option, print_json, printable
from kvkeep.cli.display import count, line, show, table
from kvkeep.cli.prefix import (
    Prefixes,
    pin_tokens,
    read_text,
    role_option,
    salt_option,
    tokenizer_option,
    unpinning_on_error,
)


@click.command()
@dir_option
@json_option
@click.option("--model", metavar="M", help="A model, named as in `kvkeep ls`.")
@tokenizer_option
@role_option
@salt_option
@click.option("--remove", is_flag=True, help="Unpin, by the id or the file that the list shows.")
@click.argument("files", nargs=-1)
def pin(
    folder: str | None,
    as_json: bool,
    model: str | None,
    tokenizer: str | None,
    role: str,
    salt: str | None,
    remove: bool,
    files: tuple[str, ...],
) -> None:
    """Keep prefixes from eviction, or list or remove such pins.

    A pin holds what is stored and what is stored later. It computes nothing: `kvkeep warm` does.

    \b
    kvkeep pin --model M --as system rules.txt
    kvkeep pin
    kvkeep pin --remove rules.txt
    """
    if remove:
        _remove(folder, model, files, as_json)
    elif not files:
        _list(folder, model, as_json)
    elif model is None:
        raise click.UsageError("a pin needs --model: `kvkeep ls` lists the models")
    else:
        texts = {file: read_text(file, role) for file in files}
        prefixes, pins = Prefixes(tokenizer or model, role), []
        for file, text in texts.items():
            with unpinning_on_error(folder, file):
                pins.append(pin_tokens(folder, model, prefixes.tokens(text), file, salt or None))
        if as_json:
            print_json(pins)
        else:
            summary = (
                "{file}: pinned {pinned_tokens:,} tokens, of which {stored_tokens:,} are stored"
            )
            show(*(line(summary.format_map(pinned)) for pinned in pins))


def _list(folder: str | None, model: str | None, as_json: bool) -> None:
    with inspecting(folder) as inspection:
        pins = inspection.pins(model)
    if as_json:
        print_json([pinned._asdict() for pinned in pins])
    elif pins:
        rows = ((p.id, p.model, f"{p.tokens:,}", p.label) for p in pins)
        show(table(["Id", "Model", ">Tokens", "File"], rows))
    else:
        show(line("Nothing is pinned."))


def _remove(folder: str | None, model: str | None, names: tuple[str, ...], as_json: bool) -> None:
    if not names:
        raise click.UsageError("--remove needs an id or a file: `kvkeep pin` lists them")
    with inspecting(folder) as inspection:
        pins, ids = inspection.pins(model), []
        for name in names:
            named = [p.id for p in pins if p.id == name or _is_file(p.label, name)]
            if not named:
                raise click.ClickException(printable(f"{name!r} is not pinned: see `kvkeep pin`"))
            ids += named
        removed = list(filter(inspection.unpin, dict.fromkeys(ids)))
    if as_json:
        print_json({"removed": removed})
    else:
        show(line(f"Removed {count(len(removed), 'pin')}."))


def _is_file(label: str, name: str) -> bool:
    """Pins that were made from Python have no label."""
    return bool(label) and abspath(label) == abspath(name)
