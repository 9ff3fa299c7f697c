"""`kvkeep warm`."""

import json
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack
from http.client import HTTPException
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

import kvkeep
from kvkeep.cli.common import dir_option, json_option, one_line_errors, print_json, printable
from kvkeep.cli.prefix import Prefixes, pin_tokens, request_of, role_option
from kvkeep.cli.prompt import read_prompt

_LONGEST_PREFILL = 3600  # seconds


@click.command()
@dir_option
@json_option
@click.option("--model", required=True, metavar="M", help="A model's hub name or folder.")
@role_option
@click.option("--url", metavar="URL", help="Have this vLLM or SGLang server compute them.")
@click.option("--api-key", metavar="K", envvar="KVKEEP_API_KEY", help="The server's key.")
@click.option("--pin", is_flag=True, help="Also keep them from eviction.")
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
def warm(
    folder: str | None,
    as_json: bool,
    model: str,
    role: str,
    url: str | None,
    api_key: str | None,
    pin: bool,
    paths: tuple[Path, ...],
) -> None:
    """Compute and store the KV of files ahead of time.

    PATHS are UTF-8 files, or folders of them. KV serves only the engine that computed it:
    Transformers, as for `kvkeep generate`, or the server at --url.
    """
    texts = {str(file): read_prompt(str(file), None, verbatim=True) for file in _files(paths)}
    if not texts:
        raise click.ClickException("there are no files to warm")
    prefixes = Prefixes(model, role) if pin or not url else None
    results = []
    with ExitStack() as stack:
        warmer = None if url else _warmer(stack, folder, model)
        for file, text in tqdm(texts.items(), "Warming", unit="file", leave=False, disable=None):
            tokens = prefixes.tokens(text) if prefixes else []
            with one_line_errors(f"warm {file}"):
                if warmer:
                    result = {"tokens": len(tokens), "stored_tokens": warmer.warm(tokens)}
                else:
                    body = request_of(text, role, "?") | {"model": model, "max_tokens": 1}
                    result = {"tokens": _ask(str(url), api_key, body)}
            results.append({"file": file} | result)
            if pin:
                results[-1] |= pin_tokens(folder, model, tokens, file)
            if not as_json:
                tqdm.write(printable(_summary(results[-1])))
    if as_json:
        print_json(results)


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
        return Warmer(model, store)


def _ask(url: str, api_key: str | None, body: dict[str, Any]) -> int:
    """Returns the prompt's tokens. Raises OSError and ValueError."""
    if not url.startswith(("http://", "https://")):
        raise ValueError(f"{url!r} is not a server: write one like http://localhost:8000")
    route = "completions" if "prompt" in body else "chat/completions"
    address = f"{url.rstrip('/').removesuffix('/v1')}/v1/{route}"
    request = urllib.request.Request(
        address, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    if api_key:
        request.add_unredirected_header("Authorization", f"Bearer {api_key}")
    try:
        with urllib.request.urlopen(request, timeout=_LONGEST_PREFILL) as reply:
            return int(json.load(reply)["usage"]["prompt_tokens"])
    except urllib.error.HTTPError as error:
        raise ValueError(f"{error}: {error.read(500).decode(errors='replace')}") from None
    except (HTTPException, json.JSONDecodeError, LookupError, TypeError):
        raise ValueError(f"{address} does not answer as OpenAI's API does") from None


def _summary(result: dict[str, Any]) -> str:
    stored = f", {result['stored_tokens']:,} stored" if "stored_tokens" in result else ""
    pinned = f", {result['pinned_tokens']:,} pinned" if "pinned_tokens" in result else ""
    return f"{result['file']}: {result['tokens']:,} tokens{stored}{pinned}"
