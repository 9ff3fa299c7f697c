"""kvkeep as a contender: the workload through `Store.bind`."""

from benchmarks.workload import BLOCK_TOKENS, Workload
from kvkeep import Model, Store

_MODEL = Model(name="llama-3-8b-shape", weights="none")


class Bound:
    def __init__(self, store: Store, work: Workload) -> None:
        self._store, self._work = store, work
        self.cache = store.bind(work.layers, _MODEL, BLOCK_TOKENS)

    def save(self) -> None:
        """Ends when every tier has the prompt."""
        self.cache.save(self._work.tokens, self._work.source).result()
        self._store.flush()

    def load(self) -> None:
        """Looks up first, as an engine does."""
        found = self.cache.lookup(self._work.tokens)
        loaded = self.cache.load(self._work.tokens, self._work.target).result()
        if not found == loaded == self._work.length:
            raise AssertionError(f"of {self._work.length} tokens, {found} found, {loaded} loaded")

    def round_trip(self) -> dict[str, float]:
        return {"save": self._work.timed_save(self.save), "load": self._work.timed_load(self.load)}
