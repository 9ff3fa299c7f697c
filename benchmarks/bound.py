"""The workload through `Store.bind`."""

from collections.abc import Sequence
from concurrent.futures import Future

from benchmarks.workload import Request, Workload, new_tokens
from kvkeep import Kind, Model, Store

KEEPS_THE_NEWEST = "lru"
"""The policy for a full tier. The default may decline a prompt, which then cannot be timed."""

_MODEL = Model(name="benchmark", weights="none")


class Bound:
    def __init__(self, store: Store, work: Workload) -> None:
        self._store, self._work = store, work
        kinds = {layer: Kind.window(work.shape.window) for layer in work.windowed}
        self.cache = store.bind(work.layers, _MODEL, work.block_tokens, kinds=kinds)

    def begin_save(self, request: Request) -> Future[int]:
        return self.cache.save(request.tokens, request.source)

    def save(self) -> None:
        """Ends when every tier has the prompts."""
        for saving in list(map(self.begin_save, self._work.requests)):
            saving.result()
        self._store.flush()

    def load(self, requests: Sequence[Request] = ()) -> None:
        """Looks up first, as an engine does."""
        begun = [
            (len(tokens), self.cache.lookup(tokens), self.cache.load(tokens, target))
            for tokens, _, target in requests or self._work.requests
        ]
        for length, found, loading in begun:
            if not found == loading.result() == length:
                raise AssertionError(
                    f"of {length} tokens, {found} found, {loading.result()} loaded"
                )

    def fill(self, size: int) -> None:
        """With other prompts."""
        for _ in range(0, size, self._work.bytes):
            self.cache.save(new_tokens(self._work.length), self._work.source).result()
            self._store.flush()

    def round_trip(self) -> dict[str, float]:
        return {"save": self._work.timed_save(self.save), "load": self._work.timed_load(self.load)}
