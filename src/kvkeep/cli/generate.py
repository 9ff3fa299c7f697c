"""`kvkeep generate`."""

import click


@click.command()
def generate() -> None:
    """Answers a prompt with a Transformers model, reusing stored KV."""
    raise click.ClickException("not implemented yet")
