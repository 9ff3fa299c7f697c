"""What every tier promises. A subclass says, in its `open_` fixture, how to open a store on it."""

import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import pytest
import torch

from kvkeep.identity.chain import Salt
from kvkeep.layout.groups import Kind
from kvkeep.metrics.series import Counter
from kvkeep.store import Store
from kvkeep.testing.engine import BLOCK_TOKENS, MODEL, Engine, prompt

Open = Callable[..., Store]
"""Takes settings besides those that the tier needs."""

KEY, OTHER_KEY = "k" * 32, "o" * 32


def saved(store: Store, tokens: list[int], salt: Salt = None, **engine: Any) -> Store:
    assert Engine(store, **engine).save(tokens, salt) == len(tokens) // BLOCK_TOKENS
    assert store.flush() == 0
    return store


def counted(store: Store, counter: Counter, label: str) -> float:
    store.flush()
    series = store._runtime().journal.counters().get(counter, {})
    return sum(value for labels, value in series.items() if label in labels)


def branch(tokens: list[int], at: int, seed: int, blocks: int) -> list[int]:
    return tokens[: at * BLOCK_TOKENS] + prompt(seed, blocks)


class TierContract:
    def test_another_store_gets_the_same_bytes(self, open_: Open) -> None:
        tokens, reader = prompt(1, 200), Engine(open_())
        assert reader.lookup(tokens) == reader.load(tokens) == 0
        saved(open_(), tokens)
        assert reader.lookup(tokens) == reader.load(tokens) == 200

    def test_a_hit_ends_at_the_block_where_prompts_part(self, open_: Open) -> None:
        tokens = prompt(1, 200)
        saved(open_(), tokens)
        for at in (0, 1, 7, 131, 199):
            reader = Engine(open_())
            assert reader.lookup(branch(tokens, at, 2, 9)) == at
            assert reader.load(branch(tokens, at, 2, 9)) == at

    def test_a_tree_that_many_stores_packed_at_their_own_boundaries(self, open_: Open) -> None:
        dice, stores = random.Random(0), [open_() for _ in range(3)]
        prompts: list[list[int]] = [[]]
        for seed in range(1, 25):
            stem = dice.choice(prompts[-4:])
            at = max(len(stem) // BLOCK_TOKENS - dice.choice([0, 0, 1, 5, 40]), 0)
            prompts.append(branch(stem, min(at, 200), seed, dice.choice([1, 2, 9, 50])))
            saved(dice.choice(stores), prompts[-1])
        reader = Engine(open_())
        lengths = [len(tokens) // BLOCK_TOKENS for tokens in prompts[1:]]
        assert list(map(reader.lookup, prompts[1:])) == lengths
        assert list(map(reader.load, prompts[1:])) == lengths

    @pytest.mark.parametrize("kind", [Kind.window(40), Kind.state()])
    def test_windows_and_states(self, open_: Open, kind: Kind) -> None:
        tokens = prompt(1, 150)
        saved(open_(), tokens, kinds={1: kind})
        reader = Engine(open_(), kinds={1: kind})
        for at in (150, 77):
            longer = branch(tokens, at, 2, 50)
            assert reader.lookup(longer) == at
            blocks = range(len(longer) // BLOCK_TOKENS)
            assert reader.cache.load(longer, blocks).result() == at * BLOCK_TOKENS

    def test_blocks_that_fill_no_page(self, open_: Open) -> None:
        source = torch.randint(255, (9, 100), dtype=torch.uint8)
        target, tokens = torch.zeros_like(source), list(range(9))
        for length in (4, 9):
            store = open_()
            store.bind([source], MODEL, 1).save(tokens[:length], range(9)).result()
            store.flush()
        assert open_().bind([target], MODEL, 1).load(tokens, range(9)).result() == 9
        assert torch.equal(source, target)

    @pytest.mark.parametrize("key", [None, KEY])
    def test_compressed_and_plain_entries_make_one_hit(self, open_: Open, key: str | None) -> None:
        source = torch.randn(24, 99_999).bfloat16()
        target, tokens = torch.zeros_like(source), list(range(24))
        for length, compress in ((12, "always"), (16, "never"), (24, "always")):
            store = open_(key=key, compress=compress)
            store.bind([source], MODEL, 1).save(tokens[:length], range(24)).result()
            assert store.flush() == 0
        assert open_(key=key).bind([target], MODEL, 1).load(tokens, range(24)).result() == 24
        assert torch.equal(source, target)

    def test_stores_that_save_at_once(self, open_: Open) -> None:
        stores = [open_() for _ in range(3)]
        prompts = [branch(prompt(1, 30), 30, seed, 5) for seed in (2, 3, 4)]
        with ThreadPoolExecutor() as threads:
            list(threads.map(saved, stores, prompts))
        assert list(map(Engine(open_()).load, prompts)) == [35, 35, 35]

    def test_models_and_tenants_are_apart(self, open_: Open) -> None:
        tokens = prompt(1, 9)
        saved(open_(), tokens, "a")
        assert [Engine(open_()).load(tokens, salt) for salt in ("a", "b", None)] == [9, 0, 0]
        assert Engine(open_(), model=replace(MODEL, weights="others")).load(tokens, "a") == 0

    def test_a_wrong_key_is_a_miss(self, open_: Open) -> None:
        tokens = prompt(1, 20)
        saved(open_(key=KEY), tokens)
        keys = (OTHER_KEY, None, KEY)
        assert [Engine(open_(key=key)).load(tokens) for key in keys] == [0, 0, 20]

    def test_clear_by_tenant_by_model_and_all(self, open_: Open) -> None:
        tokens, other = prompt(1, 9), replace(MODEL, name="other/*")
        owners = [(MODEL, "a"), (MODEL, "b"), (other, "a"), (other, "b")]
        for model, salt in owners:
            saved(open_(), tokens, salt, model=model)

        def after_clearing(**which: str | None) -> list[int]:
            open_().clear(**which)
            store = open_()
            return [Engine(store, model=model).lookup(tokens, salt) for model, salt in owners]

        assert after_clearing(model="unknown") == [9, 9, 9, 9]
        assert after_clearing(salt="a") == [0, 9, 0, 9]
        assert after_clearing(model=other.name) == [0, 9, 0, 0]
        assert after_clearing() == [0, 0, 0, 0]
