"""vLLM's KV connector. See docs/vllm.md."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvkeep.engines.vllm.connector import KVKeepConnector

__all__ = ["KVKeepConnector"]


def __getattr__(name: str) -> object:
    # Resolved on first use, so that `kvkeep run` starts without importing vLLM.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvkeep.engines.vllm.connector import KVKeepConnector  # noqa: PLC0415

    return KVKeepConnector
