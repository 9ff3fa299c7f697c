"""The store that users open."""

import logging
import os
import threading
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Never, Self

from kvkeep.cache.cache import Cache
from kvkeep.cache.caretaker import Caretaker
from kvkeep.cache.clearing import clear
from kvkeep.cache.runtime import Runtime
from kvkeep.identity.chain import Salt
from kvkeep.identity.model import Model
from kvkeep.layout.groups import Kind, Layout
from kvkeep.metrics.events import Event
from kvkeep.settings import Settings

if TYPE_CHECKING:
    from kvkeep.cache.bound import BoundCache
    from kvkeep.layout.pages import Layers

log = logging.getLogger("kvkeep")


class Store:
    """KV in memory and on disk, shared by every process that opens the same `dir`.

    Budgets are bytes or text such as "2GiB", and 0 turns a tier off. What is not given comes from
    `KVKEEP_*` variables, then from the settings file, then from what the machine has.
    `remote` is the URL of storage that machines share, and `key` encrypts what leaves memory.
    docs/eviction.md describes `policy`, `write_limit`, `ttl` and `wait`, and docs/compression.md
    `compress`.
    """

    def __init__(
        self,
        dir: str | os.PathLike[str] | None = None,  # noqa: A002
        memory: int | str | None = None,
        disk: int | str | None = None,
        remote: str | None = None,
        key: str | None = None,
        *,
        policy: str | None = None,
        write_limit: int | str | None = None,
        ttl: float | str | None = None,
        wait: bool | None = None,
        compress: bool | str | None = None,
        **misspelt: Never,
    ) -> None:
        self.settings = Settings.resolve(
            dir=dir,
            memory=memory,
            disk=disk,
            remote=remote,
            key=key,
            policy=policy,
            write_limit=write_limit,
            ttl=ttl,
            wait=wait,
            compress=compress,
            **misspelt,
        )
        self._closed = False
        # By process id, because neither threads nor locks survive a fork.
        self._caretakers: dict[int, Caretaker] = {}
        self._opening: dict[int, threading.Lock] = {}
        self._runtime()

    @property
    def closed(self) -> bool:
        own = self._caretakers.get(os.getpid())
        return self._closed or bool(own and own.closed)

    def bind(
        self,
        layers: "Layers",
        model: Model,
        block_tokens: int = 16,
        block_axis: int = 0,
        kinds: Mapping[Any, Kind] | None = None,
    ) -> "BoundCache":
        """A cache for an engine's paged KV memory.

        `layers` is a list or dict with, per layer, a tensor, a tuple or list of tensors, or None.
        `kinds` names, by index or key, the layers that are not full attention.
        """
        from kvkeep.cache.bound import BoundCache  # noqa: PLC0415 - imports torch

        return BoundCache(partial(self.open, model), layers, block_tokens, block_axis, kinds or {})

    def open(self, model: Model, layout: Layout) -> Cache:
        """The cache under `bind`, for engine adapters: see docs/extending.md."""
        cache = Cache(self._runtime, model, layout)
        log.info("kvkeep: %s for %s", self._runtime(), model)
        return cache

    def prepare(self, size: int) -> None:
        """For engine adapters: backs `size` bytes of the memory tier now, not at first use."""
        self._runtime().memory.prepare(size)

    def record(self, model: str | None, event: Event) -> None:
        """For engine adapters: counts an event under the name of its model."""
        self._runtime().metrics.record(model, event)

    def flush(self) -> int:
        """Waits for accepted saves, and returns how many were dropped since the last flush."""
        return 0 if self.closed else self._runtime().flush()

    def clear(self, model: str | None = None, salt: Salt = None) -> None:
        """Removes every entry, or those of a model's name or a tenant's salt, from every tier.

        Other files in the folder stay. Raises OSError if the disk or the remote keeps some.
        """
        clear(self._runtime(), model, salt)

    def close(self) -> None:
        """Finishes pending saves. It also happens at exit, or once nothing refers to the store."""
        self._closed = True
        if own := self._caretakers.pop(os.getpid(), None):
            own.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _runtime(self) -> Runtime:
        if self.closed:
            raise ValueError("the store is closed: open a new kvkeep.Store")
        pid = os.getpid()
        with self._opening.setdefault(pid, threading.Lock()):
            if pid not in self._caretakers:
                self._caretakers[pid] = Caretaker(partial(Runtime, self.settings), self)
            return self._caretakers[pid].runtime
