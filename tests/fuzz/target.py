"""What the fuzzer needs to know of a parser."""

from collections.abc import Callable, Sequence
from typing import NamedTuple


class Target(NamedTuple):
    run: Callable[[bytes], object]
    """Fails on any error but those that the parser promises, and on any result that is unsound."""
    covers: tuple[str, ...]
    """The modules and packages of kvkeep whose branches guide the search."""
    seeds: Sequence[bytes]
    words: Sequence[str]
    """Pieces of the grammar, which coverage cannot discover behind a parser written in C."""
    quick_runs: int


TARGETS: dict[str, Target] = {}


def target(*covers, seeds, words=(), quick_runs=400):
    def register(run):
        modules = tuple(f"kvkeep.{name}" for name in covers)
        TARGETS[run.__name__] = Target(run, modules, seeds, words, quick_runs)
        return run

    return register
