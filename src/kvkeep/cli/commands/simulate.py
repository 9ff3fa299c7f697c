"""`kvkeep simulate`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NoReturn

import click
from tqdm import tqdm

from kvkeep.cli.common import json_option, one_line_errors, print_json
from kvkeep.cli.display import line, show, table

if TYPE_CHECKING:
    from kvkeep.simulator.replay import Trace
    from kvkeep.simulator.sweep import Sweep

_COUNT, _CAPACITY = click.IntRange(1, 2**32), click.IntRange(0, 2**62)
_QUIET = 1.0  # seconds before a progress bar appears


@click.command()
@click.argument("log", metavar="TRACE", type=click.File("rb"))
@click.option("--model", metavar="M", help="A hub name or folder, for its tokenizer and KV size.")
@click.option("--token-bytes", type=_COUNT, metavar="N", help="KV a token. [default: the model's]")
@click.option(
    "--block-tokens",
    type=_COUNT,
    metavar="N",
    help="Tokens a block. [default: 512 for hash_ids, 16 for text]",
)
@click.option("--capacity-tokens", type=_CAPACITY, metavar="N", help="Try only this size.")
@click.option(
    "--policy",
    type=click.Choice(["default", "lru", "optimum"]),
    help="The policy for --capacity-tokens. [default: default]",
)
@click.option(
    "--html",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Also write the sweep as a web page.",
)
@json_option
def simulate(
    log: BinaryIO,
    model: str | None,
    token_bytes: int | None,
    block_tokens: int | None,
    capacity_tokens: int | None,
    policy: str | None,
    html: Path | None,
    as_json: bool,
) -> None:
    """Replay a request log, to see how much cache it needs.

    TRACE is JSON Lines, plain or gzipped, or - for standard input: Mooncake's hash_ids and
    input_length, or OpenAI-style requests, whose text needs --model. The hit rate is leading stored
    tokens over all prompt tokens.
    """
    from kvkeep.simulator.logs import lines_of, read_log  # noqa: PLC0415 - imports NumPy

    if capacity_tokens is not None and html:
        raise click.UsageError("--html plots a sweep: leave out --capacity-tokens")
    if capacity_tokens is None and policy:
        raise click.UsageError("a sweep tries every policy: give --capacity-tokens with --policy")
    if html:
        _check_page(html, log)
    tokenize: Any = _needs_model
    if model is not None:
        from kvkeep.simulator.served_model import ServedModel  # noqa: PLC0415 - imports torch

        with one_line_errors(f"load the model {model!r}"):
            served = ServedModel(model)
            tokenize, token_bytes = served.tokenize, token_bytes or served.token_bytes
    name = str(getattr(log, "name", "-"))
    with (
        one_line_errors(f"read {name}"),
        tqdm(lines_of(log.read()), "Reading", delay=_QUIET, leave=False, disable=None) as lines,
    ):
        trace = read_log(lines, tokenize, block_tokens)
    if capacity_tokens is None:
        _sweep(trace, token_bytes, Path(name).name, html, as_json)
    else:
        _replay(trace, capacity_tokens, policy or "default", as_json)


def _check_page(html: Path, log: BinaryIO) -> None:
    """Before the replay, which may take minutes."""
    with one_line_errors("write the page"):
        if not html.parent.is_dir():
            raise ValueError(f"there is no folder {html.parent}")
        if html.exists() and os.path.samestat(html.stat(), os.fstat(log.fileno())):
            raise ValueError(f"{html} is the log itself")


def _needs_model(request: dict[str, Any]) -> NoReturn:
    if "messages" in request or "prompt" in request:
        raise ValueError("text needs a tokenizer: give --model")
    raise ValueError("a request needs hash_ids, a list of messages, or a prompt")


def _replay(trace: "Trace", capacity: int, policy: str, as_json: bool) -> None:
    from kvkeep.simulator.replay import hit_rates  # noqa: PLC0415 - imports NumPy

    with _progress(len(trace.requests)) as bar:
        (rate,) = hit_rates(trace, policy, [capacity], bar.update)
    if as_json:
        print_json(
            _totals(trace) | {"policy": policy, "capacity_tokens": capacity, "hit_rate": rate}
        )
    else:
        click.echo(f"Hit rate {rate:.2%} with {capacity:,} tokens under the {policy} policy")


def _sweep(
    trace: "Trace", token_bytes: int | None, name: str, html: Path | None, as_json: bool
) -> None:
    from kvkeep.simulator.page import page  # noqa: PLC0415 - imports NumPy
    from kvkeep.simulator.sweep import POLICIES, Sweep  # noqa: PLC0415

    with _progress(len(trace.requests) * len(POLICIES)) as bar:
        sweep = Sweep.of(trace, token_bytes, bar.update)
    if as_json:
        print_json(_totals(trace) | _figures(sweep))
    else:
        headers, *rows = sweep.rows()
        show(table([f">{header}" for header in headers], rows), line(), *map(line, sweep.verdict()))
        if not token_bytes:
            show(line("For sizes in bytes, give --model or --token-bytes.", "dim"))
    if html:
        with one_line_errors("write the page"):
            html.write_text(page(sweep, name), encoding="utf-8", errors="replace")


def _progress(total: int) -> Any:
    return tqdm(desc="Replaying", total=total, delay=_QUIET, leave=False, disable=None)


def _totals(trace: "Trace") -> dict[str, object]:
    return {
        "requests": len(trace.requests),
        "prompt_tokens": trace.prompt_tokens,
        "block_tokens": trace.block_tokens,
        "distinct_tokens": trace.distinct_tokens,
        "seconds": trace.seconds or None,
    }


def _figures(sweep: "Sweep") -> dict[str, object]:
    return {
        "token_bytes": sweep.token_bytes,
        "capacity_tokens": sweep.capacities,
        "hit_rates": sweep.rates,
        "advice_tokens": sweep.advice,
    }
