"""`kvkeep generate`."""

import json
from contextlib import nullcontext
from importlib.util import find_spec
from typing import TYPE_CHECKING

import click

import kvkeep

if TYPE_CHECKING:
    from kvkeep.engines.transformers.chat import Answer


@click.command()
@click.option("--model", required=True, metavar="M", help="A model's hub name or folder.")
@click.option("--prompt-file", metavar="F", help="A UTF-8 file that goes before TEXT.")
@click.option(
    "--max-new-tokens",
    type=click.IntRange(1),
    default=256,
    show_default=True,
    metavar="N",
    help="The answer's greatest length.",
)
@click.option("--no-cache", is_flag=True, help="Neither reuse nor save KV.")
@click.option("--json", "as_json", is_flag=True, help="Print the answer and its figures as JSON.")
@click.argument("text", required=False)
def generate(
    model: str,
    prompt_file: str | None,
    max_new_tokens: int,
    no_cache: bool,
    as_json: bool,
    text: str | None,
) -> None:
    """Answers a prompt with a Transformers model, reusing stored KV.

    The prompt is the file F, then TEXT. Either may be - for standard input.
    """
    parts = [
        _read(prompt_file) if prompt_file is not None else "",
        _read(text) if text == "-" else text or "",
    ]
    prompt = "\n\n".join(part.rstrip() for part in parts if part.strip())
    if not prompt:
        raise click.ClickException("the prompt is empty: give TEXT, --prompt-file or both")
    if not find_spec("transformers"):
        raise click.ClickException("Transformers is missing: pip install 'kvkeep[transformers]'")
    try:
        store = None if no_cache else kvkeep.Store()
    except ValueError as error:
        raise click.ClickException(str(error)) from None

    from kvkeep.engines.transformers import chat  # noqa: PLC0415 - imports torch

    with store or nullcontext():
        try:
            answer = chat.answer(model, prompt, max_new_tokens, store, stream=not as_json)
        except chat.ChatError as error:
            raise click.ClickException(str(error)) from None
    if as_json:
        fields = {
            "text": answer.text,
            "prompt_tokens": answer.prompt_tokens,
            "cached_tokens": answer.reuse.cached_tokens,
            "ttft_s": round(answer.ttft_s, 4),
        }
        click.echo(json.dumps(fields))
    click.echo(_summary(answer), err=True)


def _read(path: str) -> str:
    source = "standard input" if path == "-" else repr(path)
    try:
        with click.open_file(path, encoding="utf-8-sig") as file:
            return str(file.read())
    except OSError as error:
        raise click.ClickException(f"cannot read {source}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise click.ClickException(f"{source} is not UTF-8 text: save it as UTF-8") from None


def _summary(answer: "Answer") -> str:
    why = f" ({answer.reuse.reason})" if answer.reuse.reason else ""
    return (
        f"kvkeep: reused {answer.reuse.cached_tokens:,} of {answer.prompt_tokens:,} prompt tokens"
        f"{why}; first token after {answer.ttft_s:.2f} s"
    )
