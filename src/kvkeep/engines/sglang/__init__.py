"""A storage back end for SGLang's HiCache: see docs/sglang.md."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvkeep.engines.sglang.storage import KVKeepStorage

__all__ = ["KVKeepStorage"]


def __getattr__(name: str) -> object:
    # Resolved on first use, so that `kvkeep run` imports neither torch nor SGLang.
    if name != "KVKeepStorage":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvkeep.engines.sglang.storage import KVKeepStorage  # noqa: PLC0415

    return KVKeepStorage
