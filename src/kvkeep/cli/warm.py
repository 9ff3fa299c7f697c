"""`kvkeep warm`."""

from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

import kvkeep
from kvkeep.cli.common import dir_option, json_option, one_line_errors, print_json, printable
from kvkeep.cli.display import count
from kvkeep.cli.prefix import (
    Prefixes,
    pin_tokens,
    read_texts,
    request_of,
    role_option,
    salt_option,
    tokenizer_option,
    unpinning_on_error,
)
from kvkeep.cli.server import Server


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
    if not (texts := read_texts(_files(paths))):
        raise click.ClickException("there are no files to warm")
    with one_line_errors("use the server"):
        server = Server(url, api_key, model) if url else None
    prefixes = Prefixes(tokenizer or model, role) if pin or not server else None

    def compute(file: str, text: str) -> dict[str, Any]:
        tokens, result = prefixes.tokens(text) if prefixes else [], {}
        if pin:  # first, or a full tier or the write limit would keep only the file's head
            pinned = pin_tokens(folder, model, tokens, file, salt or None)
            result = {"pinned_tokens": pinned["pinned_tokens"]}
        with one_line_errors(f"warm {file}"):
            if server:
                tenant = {"cache_salt": salt} if salt else {}
                return result | {"tokens": server.compute(request_of(text, role, "?") | tenant)}
            return result | {"tokens": len(tokens), "stored_tokens": warmer.warm(tokens)}

    results = []
    with ExitStack() as stack:
        warmer: Any = None if server else _warmer(stack, folder, model)
        for file, text in tqdm(texts.items(), "Warming", unit="file", leave=False, disable=None):
            try:
                with unpinning_on_error(folder, file) if pin else nullcontext():
                    results.append({"file": file} | compute(file, text))
            except click.ClickException as error:
                results.append({"file": file, "error": error.message})
            if not as_json:
                tqdm.write(printable(results[-1].get("error") or _summary(results[-1])))
    if as_json:
        print_json(results)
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


def _warmer(stack: ExitStack, folder: str | None, model: str) -> Any:
    from kvkeep.engines.transformers.warming import Warmer  # noqa: PLC0415 - imports torch

    with one_line_errors("use the store"):
        store = stack.enter_context(kvkeep.Store(folder))
    with one_line_errors("warm"):
        warmer = Warmer(model, store)
    store.flush()  # so that a pin finds the model
    return warmer


def _summary(result: dict[str, Any]) -> str:
    stored = f", {result['stored_tokens']:,} stored" if "stored_tokens" in result else ""
    pinned = f", {result['pinned_tokens']:,} pinned" if "pinned_tokens" in result else ""
    return f"{result['file']}: {result['tokens']:,} tokens{stored}{pinned}"
