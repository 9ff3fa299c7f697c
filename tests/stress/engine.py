"""One thread's engine: it serves conversations, and checks every byte of its memory."""

import random
from contextlib import suppress

import numpy as np
import torch

import kvkeep
from kvkeep.cache.loading import Load

BLOCK_TOKENS, LAYER_BYTES, WINDOW_BLOCKS = 2, 1024, 3
LONGEST, BLOCKS = 96, 112
MODELS = {
    "plain": {},
    "hybrid": {1: kvkeep.Kind.window(WINDOW_BLOCKS * BLOCK_TOKENS + 1)},
}
SALTS = (None, "tenant")
UNTOUCHED = 0xAB

_NOISE = np.lib.stride_tricks.sliding_window_view(
    np.random.default_rng(0).integers(16, size=1 << 22, dtype=np.uint8), LAYER_BYTES
)
_ACTIVE, _REQUESTS_A_CONVERSATION = 8, 300
_served = {}


class Prompt:
    """Conversations share their first blocks. KV is a function of model, salt and prefix."""

    def __init__(self, number, blocks=LONGEST):
        self.model, self.salt = list(MODELS)[number % 4 == 0], SALTS[number % 3 == 0]
        self._tokens = np.random.default_rng(number).integers(1 << 30, size=(blocks, BLOCK_TOKENS))
        self._tokens[:4] = number % 2
        places = np.cumsum(self._tokens.sum(1) + 1) + 1009 * len(f"{self.model}{self.salt}")
        self.kv = _NOISE[np.stack((places, places + 7919)) % len(_NOISE)]

    def tokens(self, blocks=None):
        return self._tokens[:blocks].ravel()


class Engine:
    def __init__(self, store, watch, row):
        self._store, self._watch, self._row, self._random = store, watch, row, random.Random()
        self._memory = np.full((2, BLOCKS, LAYER_BYTES), UNTOUCHED, np.uint8)
        self._caches = {name: bind(store, name, self._memory) for name in MODELS}

    def serve(self):
        """One request. Some are of a conversation, which grows, and some never come again."""
        chance = self._random.random
        if chance() < 0.04:
            prompt = Prompt(self._random.getrandbits(62), self._random.randint(1, LONGEST // 2))
            self.save(prompt)
            return
        newest = self._watch.board.total("requests") // _REQUESTS_A_CONVERSATION
        prompt = Prompt(newest + int(_ACTIVE * chance() ** 3))
        cache = self._caches[prompt.model]
        if chance() < 0.3:
            with self._timing("lookup"):
                cache.lookup(prompt.tokens(), prompt.salt)
        if chance() < 0.02:
            with self._timing("load"):
                cache.prefetch(prompt.tokens(), prompt.salt).result()
        if chance() < 0.02:
            self._pin(prompt, newest)
        hit = self.load(prompt)
        if hit < LONGEST or chance() < 0.1:
            self.save(prompt, hit + self._random.randint(1, 48))
        if chance() < 0.005:
            with self._timing("flush"):
                self._store.flush()
        self._watch.count(self._row, "requests")

    def save(self, prompt, blocks=None):
        kv = prompt.kv[:, :blocks]
        table = self._table(kv.shape[1])
        self._memory[:, table] = kv
        with self._timing("save"):
            self._caches[prompt.model].save(prompt.tokens(blocks), table, prompt.salt).result()
        self._memory.fill(UNTOUCHED)  # a copy that came late would store this

    def load(self, prompt):
        """Returns the blocks restored."""
        cache, table = self._caches[prompt.model], self._table(prompt.kv.shape[1])
        with self._timing("load"):
            hit = cache.load(prompt.tokens(), table, prompt.salt).result() // BLOCK_TOKENS
        entries = _served.pop(cache._movers[0])
        if self._is_right(prompt, table, hit):
            self._watch.count(self._row, "loads")
            for tier, (count, size) in entries.items():
                self._watch.count(self._row, tier, count)
                self._watch.count(self._row, "bytes", size)
        self._memory.fill(UNTOUCHED)
        return hit

    def held(self, prompt):
        """By local tier, whether it has the prompt's last block."""
        cache = self._caches[prompt.model]
        held = cache._cache.held(cache._chain(prompt.tokens(), prompt.salt))
        return {tier: all(mask[-1] for mask in masks) for tier, masks in held.items()}

    def _pin(self, prompt, newest):
        """Pins come and go, and some are forgotten. Unlike requests, these calls may fail."""
        old = Prompt(max(newest - self._random.randrange(4), 0))
        with self._timing("pin"), suppress(OSError, ValueError):
            self._caches[old.model].unpin(old.tokens(8), old.salt)
            self._caches[prompt.model].pin(prompt.tokens(8), prompt.salt)

    def _is_right(self, prompt, table, hit):
        found = self._memory[:, table]
        needed = np.tile(np.arange(len(table)) < hit, (2, 1))
        right = needed & (found == prompt.kv).all(-1)
        if MODELS[prompt.model]:
            needed[1, : max(hit - WINDOW_BLOCKS, 0)] = False
        blank = (found == UNTOUCHED).all(-1) | ~found.any(-1)
        wrong = ~(right | (blank & ~needed))
        self._memory[:, table] = UNTOUCHED
        if size := (found[wrong] != prompt.kv[wrong]).sum() + (self._memory != UNTOUCHED).sum():
            details = (
                f"a hit of {hit} blocks, wrong in layer and block {np.argwhere(wrong).tolist()}"
            )
            self._watch.fail("wrong bytes", details, size)
        return not size

    def _table(self, blocks):
        if stray := (self._memory != UNTOUCHED).sum():
            self._watch.fail("wrong bytes", "a write after its future had resolved", stray)
        return self._random.sample(range(BLOCKS), blocks)

    def _timing(self, call):
        return self._watch.timing(self._row, call)


def bind(store, name, memory):
    layers, model = list(map(torch.from_numpy, memory)), kvkeep.Model(name, "weights")
    return store.bind(layers, model, BLOCK_TOKENS, kinds=MODELS[name])


def count_entries():
    """Notes how many distinct entries gave blocks to each hit, which no public call tells."""
    run = Load.run

    def counted(load, *args):
        length, entries = run(load, *args), {}
        for tier, parts in load._served.items():
            used = [p for part in parts if (p := part.within(part.lane.group.needed(length)))]
            size = sum(len(part) * part.lane.group.block_bytes for part in used)
            entries[tier] = len({part.slot.id for part in used}), size
        _served[load._lanes[0].mover] = entries
        return length

    Load.run = counted
