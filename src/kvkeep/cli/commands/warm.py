"""`kvkeep warm`."""

from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from tqdm import tqdm

import kvkeep
from kvkeep.cli.common import dir_option, json_option, one_line_errors, print_json
from kvkeep.cli.display import count, line, show
from kvkeep.cli.prefix import (
    Prefixes,
    pin_tokens,
    read_text,
    request_of,
    role_option,
    salt_option,
    tokenizer_option,
    unpinning_on_error,
)
from kvkeep.cli.server import Server

if TYPE_CHECKING:
    from kvkeep.engines.transformers.commands.warming import Warmer
    from kvkeep.store import Store

_Result = dict[str, Any]


@click.command()
@dir_option
@json_option
@click.option("--model", required=True, metavar="M", help="A model's hub name or folder.")
@tokenizer_option
@role_option
@salt_option
@click.option("--url", metavar="URL", help="Have this vLLM or SGLang server compute them.")
@click.option("--api-key", metavar="K", envvar="KVKEEP_API_KEY", help="The server's key.")
@click.option("--pin", is_flag=True, help="Also keep them from eviction.")
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
def warm(
    folder: str | None,
    as_json: bool,
    model: str,
    tokenizer: str | None,
    role: str,
    salt: str | None,
    url: str | None,
    api_key: str | None,
    pin: bool,
    paths: tuple[Path, ...],
) -> None:
    """Compute and store the KV of files ahead of time.

    PATHS are UTF-8 files, or folders of them. KV serves only the engine that computed it:
    Transformers, as for `kvkeep generate`, or the server at --url.
    """
    if salt and not url:
        raise click.UsageError("only servers have tenants: give --url with --salt")
    if not (files := dict.fromkeys(map(str, _files(paths)))):
        raise click.ClickException("there are no files to warm")
    with one_line_errors("use the server"):
        server = Server(url, api_key, model) if url else None
    prefixes = Prefixes(tokenizer or model, role) if pin or not server else None
    tokens: dict[str, list[int]] = {}

    def compute(file: str, warmer: "Warmer | None") -> _Result:
        text = read_text(file, role)
        tokens[file], result = prefixes.tokens(text) if prefixes else [], {}
        if pin:  # first, or a full tier or the write limit would keep only the file's head
            pinned = pin_tokens(folder, model, tokens[file], file, salt or None)
            result = {"pinned_tokens": pinned["pinned_tokens"]}
        with one_line_errors(f"warm {file}"):
            if server:
                tenant = {"cache_salt": salt} if salt else {}
                return result | {"tokens": server.compute(request_of(text, role, "?") | tenant)}
            if warmer:
                warmer.warm(tokens[file])
        return result | {"tokens": len(tokens[file])}

    results: list[_Result] = []
    with nullcontext() if server else _open(folder) as store:
        warmer = _warmer(model, store) if store else None
        for file in tqdm(files, "Warming", unit="file", leave=False, disable=None):
            try:
                with unpinning_on_error(folder, file) if pin else nullcontext():
                    results.append({"file": file} | compute(file, warmer))
            except click.ClickException as error:
                results.append({"file": file, "error": error.message})
    if warmer and (warmed := [result for result in results if "error" not in result]):
        # Opened again, it lacks what later files evicted, and memory that only this process kept.
        with _open(folder) as store:
            found = warmer.found_in(store, (tokens[result["file"]] for result in warmed))
        for result, stored in zip(warmed, found, strict=True):
            result["stored_tokens"] = stored
    if as_json:
        print_json(results)
    else:
        show(*(line(result.get("error") or _summary(result)) for result in results))
    if failed := sum("error" in result for result in results):
        raise click.ClickException(f"{count(failed, 'file')} of {len(results):,} failed")


def _files(paths: tuple[Path, ...]) -> Iterator[Path]:
    """A folder's hidden and empty files are left out."""
    for path in paths:
        if not path.is_dir():
            yield path
            continue
        for found in sorted(path.rglob("*")):
            hidden = any(part.startswith(".") for part in found.relative_to(path).parts)
            if found.is_file() and not hidden and found.stat().st_size:
                yield found


def _open(folder: str | None) -> "Store":
    with one_line_errors("use the store"):
        return kvkeep.Store(folder)


def _warmer(model: str, store: "Store") -> "Warmer":
    from kvkeep.engines.transformers.commands.warming import Warmer  # noqa: PLC0415 - imports torch

    with one_line_errors("warm"):
        warmer = Warmer(model, store)
    store.flush()  # so that a pin finds the model
    return warmer


def _summary(result: _Result) -> str:
    stored = f", {result['stored_tokens']:,} stored" if "stored_tokens" in result else ""
    pinned = f", {result['pinned_tokens']:,} pinned" if "pinned_tokens" in result else ""
    return f"{result['file']}: {result['tokens']:,} tokens{stored}{pinned}"
