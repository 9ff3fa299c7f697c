"""`kvkeep explain`."""

import re
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

import click
from rich.console import RenderableType

from kvkeep.cli.common import (
    dir_option,
    inspecting,
    json_option,
    one_line_errors,
    print_json,
    require_model,
)
from kvkeep.cli.display import identity_label, indented, line, nothing_stored, show, table
from kvkeep.cli.prompt import prompt_file_option, read_prompt
from kvkeep.extras import needing
from kvkeep.metrics.events import Miss, Prefill, Reason
from kvkeep.metrics.recorder import RECENT_REQUESTS

if TYPE_CHECKING:
    from kvkeep.inspection import Explanation
    from kvkeep.tiers.records.journal import Request


@click.command()
@dir_option
@json_option
@click.option("--model", metavar="M", help="A model, named as in `kvkeep ls`.")
@prompt_file_option
@click.option("--raw", is_flag=True, help="Tokenize the prompt as it is, with no chat template.")
@click.option("--token-ids", is_flag=True, help="The prompt is a list of token ids.")
@click.option("--salt", metavar="S", help="The tenant's salt (vLLM's cache_salt).")
@click.option(
    "--last",
    type=click.IntRange(1),
    default=20,
    show_default=True,
    metavar="N",
    help="How many recent requests to list.",
)
@click.argument("text", required=False)
def explain(
    folder: str | None,
    as_json: bool,
    model: str | None,
    prompt_file: str | None,
    raw: bool,
    token_ids: bool,
    salt: str | None,
    last: int,
    text: str | None,
) -> None:
    """Say why recent requests missed, or why a prompt would.

    The prompt is the file F, then TEXT, as for `kvkeep generate`. Either may be - for standard
    input. The answer says where its hit ends, under each stored identity of the model.

    \b
    kvkeep explain
    kvkeep explain --model M --prompt-file report.txt "Sum it up."
    kvkeep explain --model M --token-ids "[1, 9690, 198]"
    """
    if (prompt_file, text, salt) == (None, None, None) and not (raw or token_ids):
        _explain_recent(folder, model, last, as_json)
        return
    if model is None:
        raise click.UsageError("a prompt needs --model: `kvkeep ls` lists the models")
    if raw and token_ids:
        raise click.UsageError("--raw does not go with --token-ids: choose one")
    with inspecting(folder) as inspection:
        require_model(inspection, model)
    prompt = read_prompt(prompt_file, text, verbatim=raw)
    tokens = _parse_ids(prompt) if token_ids else _tokenize(model, prompt, raw)
    with inspecting(folder) as inspection:
        found = inspection.explain(model, tokens, salt or None)
    if as_json:
        identities = [own._asdict() | {"miss": own.miss and asdict(own.miss)} for own in found]
        print_json({"model": model, "prompt_tokens": len(tokens), "identities": identities})
    else:
        show(*_prompt_view(found, len(tokens)))


def _explain_recent(folder: str | None, model: str | None, last: int, as_json: bool) -> None:
    with inspecting(folder) as inspection:
        if model is not None:
            require_model(inspection, model)
        requests = [r for r in inspection.requests(RECENT_REQUESTS) if model in (None, r.model)]
        is_used = bool(inspection.models())
    requests = requests[:last][::-1]
    if as_json:
        print_json([{"time": r.time, "model": r.model} | asdict(r.prefill) for r in requests])
    elif requests:
        show(*_recent_view(requests))
    else:
        show(line("No requests yet.") if is_used else nothing_stored(inspection.dir))


def _recent_view(requests: list["Request"]) -> Iterator[RenderableType]:
    for index, model in enumerate(dict.fromkeys(request.model for request in requests)):
        rows = (
            (_clock(when), f"{own.prompt_tokens:,}", f"{own.restored_tokens:,}", _outcome(own))
            for when, name, own in requests
            if name == model
        )
        if index:
            yield line()
        yield line(model, "bold")
        yield table(["Time", ">Prompt", ">Restored", "Outcome"], rows)


def _prompt_view(found: list["Explanation"], tokens: int) -> Iterator[RenderableType]:
    for identity, hit, miss in found:
        yield line(identity_label(identity, (other.identity for other in found)), "bold")
        if hit is None:
            yield indented(line("SGLang makes its own keys, so a prompt cannot be looked up."))
        else:
            restored = f"{hit:,} of {tokens:,} prompt tokens would be restored"
            rest = "no miss: only its end is computed" if hit else "it is too short to be stored"
            yield indented(line(restored), line(_why(miss) if miss else rest))


def _outcome(prefill: Prefill) -> str:
    if prefill.miss:
        return _why(prefill.miss)
    return "hit" if prefill.restored_tokens else "in the engine's own cache, or too short to store"


def _why(miss: Miss) -> str:
    if miss.reason in (Reason.UNCACHEABLE, Reason.DIVERGED):
        return f"{miss.reason}: {miss.detail}"
    subject = f"from token {miss.start:,} on, it" if miss.start else "the prompt"
    return f"{miss.reason}: {subject} {miss.detail}"


def _clock(when: float) -> str:
    moment = time.localtime(when)
    return time.strftime("%X" if moment[:3] == time.localtime()[:3] else "%F %R", moment)


def _parse_ids(text: str) -> list[int]:
    words = re.findall(r"[^\s,\[\]]+", text)
    if wrong := [word for word in words if not word.isdecimal() or len(word) > 10]:
        raise click.ClickException(f"{wrong[0][:40]!r} is not a token id: write them like 1, 2, 3")
    return list(map(int, words))


def _tokenize(model: str, prompt: str, raw: bool) -> list[int]:
    with needing("kvkeep[transformers]"):
        from transformers import AutoTokenizer  # noqa: PLC0415 - imports torch
    from kvkeep.engines.transformers.commands import chat  # noqa: PLC0415

    with one_line_errors(f"load the tokenizer of {model!r} (--token-ids needs none)"):
        tokenizer = AutoTokenizer.from_pretrained(model)
    return list(tokenizer.encode(prompt) if raw else chat.tokenize(tokenizer, prompt)[0].tolist())
