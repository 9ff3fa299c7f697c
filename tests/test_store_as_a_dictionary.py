"""The store against a plain dictionary, over random layouts and random sequences of calls."""

import tempfile

import numpy as np
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

import kvkeep
from kvkeep import Kind
from kvkeep.cache.job import Blocks
from kvkeep.identity.chain import Chain
from kvkeep.layout.pages import Pages
from kvkeep.transfer.choice import mover_for
from tests.transfer.layouts import layouts, noise, places, seeded

BLOCKS = 8
ROOMY, TIGHT = 8 << 20, 48 << 10
KINDS = [Kind.full(), Kind.window(2), Kind.window(5), Kind.chunked(4), Kind.state()]

budgets = st.tuples(*[st.sampled_from([ROOMY, TIGHT, 0])] * 2).filter(any)
groups = st.tuples(layouts(BLOCKS), st.sampled_from(KINDS), st.sampled_from([1, 2]))
models, salts = st.sampled_from("aab"), st.sampled_from([None, None, "tenant"])
tables = st.permutations(range(BLOCKS))
# Few enough that they often share a prefix, or come again.
prompts = st.builds(
    lambda tokens, length: tokens[:length],
    st.sampled_from([(0,) * fork + (1,) * (BLOCKS - fork) for fork in (8, 5, 2, 0)]),
    st.sampled_from([8, 8, 8, 7, 6, 4, 3, 1, 0]),
)


class Group:
    """Some layers in memory of their own, and what the dictionary knows of them."""

    def __init__(self, layout, kind, block_tokens):
        self.bytes = noise(layout.memory_bytes)
        memory = torch.from_numpy(self.bytes)
        layers = [[view.of(memory) for view in layer] for layer in layout.layers]
        pages = Pages(layers, layout.block_axis)
        self.places, self.mover = places(pages, memory), mover_for(pages)
        self.group, self.step = pages.group(kind, block_tokens), block_tokens
        self.saved = {}
        """By model, salt and prefix: the bytes of the block that ends it."""

    def keys(self, model, salt, tokens):
        return [(model, salt, tokens[:end]) for end in range(self.step, len(tokens) + 1, self.step)]

    def needed(self, length):
        """The blocks that a hit needs, worked out apart from the store's own rule."""
        kind = self.group.kind
        if kind.name == "chunked":
            first = length - length % kind.reach
        else:
            first = max(length - (kind.reach or length), 0)
        return range(first // self.step, length // self.step)


class StoreAgainstDictionary(RuleBasedStateMachine):
    store = None

    @initialize(groups=st.lists(groups, min_size=1, max_size=3), budgets=budgets)
    def begin(self, groups, budgets):
        self.groups, self.kv = [Group(*group) for group in groups], {}
        self.folder, self.random = tempfile.TemporaryDirectory(), np.random.default_rng(0)
        self.is_exact = True
        """Whether the store must hold all that the dictionary does."""
        self.open(budgets)

    def open(self, budgets):
        self.store, self.budgets = kvkeep.Store(self.folder.name, *budgets), budgets
        self.is_exact &= TIGHT not in budgets
        layout = [own.group for own in self.groups]
        self.caches = {name: self.store.open(kvkeep.Model(name, "w"), layout) for name in "ab"}

    def teardown(self):
        if self.store:
            self.store.close()
            self.folder.cleanup()

    @rule(
        model=models,
        salt=salts,
        tokens=prompts,
        table=tables,
        holes=st.sets(st.integers(0, 7), max_size=1),
    )
    def save(self, model, salt, tokens, table, holes):
        table = [-1 if at in holes else block for at, block in enumerate(table)]
        for own in self.groups:
            for key, block in zip(own.keys(model, salt, tokens), table, strict=False):
                if block >= 0:
                    fresh = self.random.integers(256, size=own.group.block_bytes, dtype=np.uint8)
                    own.bytes[own.places[block]] = own.saved[key] = self.kv.setdefault(
                        (own, key), fresh
                    )
        before = [own.bytes.copy() for own in self.groups]
        kept = self.caches[model].save(self.chain(tokens, salt), self.blocks(table)).result()
        assert all(map(np.array_equal, before, (own.bytes for own in self.groups)))
        self.check_length(kept, model, salt, tokens)
        self.load(model, salt, tokens, list(reversed(range(BLOCKS))), 0)

    @rule(model=models, salt=salts, tokens=prompts)
    def lookup(self, model, salt, tokens):
        self.check_length(self.caches[model].lookup(self.chain(tokens, salt)), model, salt, tokens)

    @rule(model=models, salt=salts, tokens=prompts, table=tables, start=st.sampled_from([0, 0, 2]))
    def load(self, model, salt, tokens, table, start):
        start = start if start <= len(tokens) else 0
        for own in self.groups:
            own.bytes[:] = self.random.integers(256, size=len(own.bytes), dtype=np.uint8)
        before = [own.bytes.copy() for own in self.groups]
        chain = self.chain(tokens, salt)
        length = self.caches[model].load(chain, self.blocks(table), start).result()
        self.check_length(length, model, salt, tokens, start)
        for own, expected in zip(self.groups, before, strict=True):
            for at, key in list(enumerate(own.keys(model, salt, tokens)))[start // own.step :]:
                place = own.places[table[at]]
                if at in own.needed(length):
                    expected[place] = own.saved[key]
                elif not own.bytes[place].any() or (
                    at < length // own.step and np.array_equal(own.bytes[place], own.saved.get(key))
                ):
                    expected[place] = own.bytes[place]
            np.testing.assert_array_equal(own.bytes, expected)

    @rule(blocks=st.integers(1, 6))
    def evict(self, blocks):
        """Another model's entries, of up to a tight tier's size."""
        layers = [torch.zeros(blocks, 4096, dtype=torch.uint8)]
        cache = self.store.bind(layers, kvkeep.Model("other", "w"), 1)
        cache.save(self.random.integers(1 << 30, size=blocks), range(blocks)).result()

    @rule(model=st.none() | models, salt=salts)
    def clear(self, model, salt):
        self.store.clear(model, salt)
        for own in self.groups:
            gone = {k for k in own.saved if model in (None, k[0]) and salt in (None, k[1])}
            if self.budgets[1]:
                for key in gone:
                    del own.saved[key], self.kv[own, key]  # so stale bytes would show
            elif gone:  # the disk, which is off, may still have them
                self.is_exact = False

    @rule(budgets=st.none() | budgets)
    def reopen(self, budgets):
        assert self.store.flush() == 0 or not self.is_exact
        self.store.close()
        budgets = budgets or self.budgets
        self.is_exact &= bool(self.budgets[1] and budgets[1])
        self.open(budgets)

    def check_length(self, length, model, salt, tokens, start=0):
        step = max(own.step for own in self.groups)
        possible = [
            end
            for end in range(start, len(tokens) + 1, step)
            if all(
                own.keys(model, salt, tokens)[at] in own.saved
                for own in self.groups
                for at in own.needed(end)
                if at >= start // own.step
            )
        ]
        assert length == possible[-1] if self.is_exact else length in possible

    def chain(self, tokens, salt):
        return Chain.from_tokens(list(tokens), self.caches["a"].block_tokens, salt=salt)

    def blocks(self, table):
        return [Blocks(own.mover, table) for own in self.groups]


TestStoreAgainstDictionary = StoreAgainstDictionary.TestCase
TestStoreAgainstDictionary.settings = settings(seeded(25), stateful_step_count=25)
