"""Keeps an LLM's KV cache in memory and on disk, so that no prompt prefix is computed twice."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvkeep.engines.transformers import attach
    from kvkeep.identity.model import Model
    from kvkeep.layout.groups import Kind
    from kvkeep.store import Store

__all__ = ["Kind", "Model", "Store", "attach"]
__version__ = "0.1.0"

# Resolved on first use, so that `import kvkeep` loads neither NumPy nor torch.
_HOMES = {
    "Kind": "kvkeep.layout.groups",
    "Model": "kvkeep.identity.model",
    "Store": "kvkeep.store",
    "attach": "kvkeep.engines.transformers",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'kvkeep' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
