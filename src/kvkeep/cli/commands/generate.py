"""`kvkeep generate`."""

import json
from contextlib import nullcontext
from typing import TYPE_CHECKING

import click

import kvkeep
from kvkeep.cli.prompt import prompt_file_option, read_prompt

if TYPE_CHECKING:
    from kvkeep.engines.transformers.commands.chat import Answer
    from kvkeep.metrics.events import Decode


@click.command()
@click.option("--model", required=True, metavar="M", help="A model's hub name or folder.")
@prompt_file_option
@click.option(
    "--max-new-tokens",
    type=click.IntRange(1),
    default=256,
    show_default=True,
    metavar="N",
    help="The answer's greatest length.",
)
@click.option("--draft-model", metavar="D", help="A smaller model that drafts tokens for M.")
@click.option("--prompt-lookup", is_flag=True, help="Draft tokens by copying from the prompt.")
@click.option("--no-cache", is_flag=True, help="Neither reuse nor save KV.")
@click.option("--json", "as_json", is_flag=True, help="Print the answer and its figures as JSON.")
@click.argument("text", required=False)
def generate(
    *,
    model: str,
    prompt_file: str | None,
    max_new_tokens: int,
    draft_model: str | None,
    prompt_lookup: bool,
    no_cache: bool,
    as_json: bool,
    text: str | None,
) -> None:
    """Answer a prompt with a Transformers model, reusing stored KV.

    The prompt is the file F, then TEXT. Either may be - for standard input.
    """
    if draft_model is not None and prompt_lookup:
        raise click.ClickException("give --draft-model or --prompt-lookup, not both")
    prompt = read_prompt(prompt_file, text)

    from kvkeep.engines.transformers.commands import chat  # noqa: PLC0415 - imports torch

    try:
        store = None if no_cache else kvkeep.Store()
    except ValueError as error:
        raise click.ClickException(str(error)) from None

    with store or nullcontext():
        try:
            answer = chat.answer(
                model,
                prompt,
                max_new_tokens,
                store,
                stream=not as_json,
                draft_name=draft_model,
                prompt_lookup=prompt_lookup,
            )
        except chat.ChatError as error:
            raise click.ClickException(str(error)) from None
    if as_json:
        fields = {
            "text": answer.text,
            "prompt_tokens": answer.prompt_tokens,
            "cached_tokens": answer.reuse.cached_tokens,
            "ttft_s": round(answer.ttft_s, 4),
            **(_acceptance(answer.decode) if answer.decode else {}),
        }
        click.echo(json.dumps(fields))
    click.echo(_summary(answer), err=True)


def _acceptance(decode: "Decode") -> dict[str, float | None]:
    """Both are None if no token was drafted."""
    steps, proposed, accepted = decode.steps, decode.proposed_tokens, decode.accepted_tokens
    return {
        "spec_accept_length": round(accepted / steps + 1, 4) if steps else None,
        "spec_accept_rate": round(accepted / proposed, 4) if steps else None,
    }


def _summary(answer: "Answer") -> str:
    why = f" ({answer.reuse.reason})" if answer.reuse.reason else ""
    return (
        f"kvkeep: reused {answer.reuse.cached_tokens:,} of {answer.prompt_tokens:,} prompt tokens"
        f"{why}; first token after {answer.ttft_s:.2f} s{_drafts(answer.decode)}"
    )


def _drafts(decode: "Decode | None") -> str:
    if not decode:
        return ""
    if not decode.steps:
        return "; no tokens were drafted"
    length, rate = _acceptance(decode).values()
    return f"; {rate:.0%} of drafted tokens accepted, {length:.2f} tokens a step"
