"""A prompt as commands take it: a file, then text. Either may be - for standard input."""

import click

_LINE_ENDS = "has CRLF line ends, which are read as LF: a prompt sent with CRLF has other tokens"

prompt_file_option = click.option(
    "--prompt-file", metavar="F", help="A UTF-8 file that goes before TEXT."
)


def read_prompt(file: str | None, text: str | None, *, verbatim: bool = False) -> str:
    """The parts become paragraphs, unless they are to be joined `verbatim`."""
    head = read_file(file, verbatim=verbatim) if file is not None else ""
    parts = [head, read_file(text, verbatim=verbatim) if text == "-" else text or ""]
    prompt = "".join(parts) if verbatim else "\n\n".join(p.rstrip() for p in parts if p.strip())
    if not prompt:
        raise click.ClickException("the prompt is empty: give TEXT, --prompt-file or both")
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise click.ClickException("TEXT is not UTF-8: check the terminal's encoding") from None
    return prompt


def read_file(path: str, *, verbatim: bool = False) -> str:
    source = "standard input" if path == "-" else repr(path)
    try:
        with click.open_file(path, encoding="utf-8-sig") as file:
            text = str(file.read())
            if verbatim and "\r" in "".join(getattr(file, "newlines", None) or ()):
                click.echo(f"kvkeep: {source} {_LINE_ENDS}", err=True)
            return text
    except OSError as error:
        raise click.ClickException(f"cannot read {source}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise click.ClickException(f"{source} is not UTF-8 text: save it as UTF-8") from None
