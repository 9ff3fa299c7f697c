"""What every tier promises. A subclass says, in its `open_` fixture, how to open a store on it."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import kvkeep
from kvkeep.metrics.series import Counter
from tests.engine import BLOCK_BYTES, BLOCK_TOKENS, MODEL, Engine, prompt

KEY, OTHER_KEY = "k" * 32, "o" * 32


def saved(store, tokens, salt=None, **engine):
    assert Engine(store, **engine).save(tokens, salt) == len(tokens) // BLOCK_TOKENS
    assert store.flush() == 0
    return store


def counted(store, counter, label):
    store.flush()
    series = store._runtime().journal.counters().get(counter, {})
    return sum(value for labels, value in series.items() if label in labels)


def branch(tokens, at, seed, blocks):
    return tokens[: at * BLOCK_TOKENS] + prompt(seed, blocks)


class TierContract:
    def test_another_store_gets_the_same_bytes(self, open_):
        tokens, reader = prompt(1, 200), Engine(open_())
        assert reader.lookup(tokens) == reader.load(tokens) == 0
        saved(open_(), tokens)
        assert reader.lookup(tokens) == reader.load(tokens) == 200

    def test_a_hit_ends_at_the_block_where_prompts_part(self, open_):
        tokens = prompt(1, 200)
        saved(open_(), tokens)
        for at in (0, 1, 7, 131, 199):
            reader = Engine(open_())
            assert reader.lookup(branch(tokens, at, 2, 9)) == at
            assert reader.load(branch(tokens, at, 2, 9)) == at

    def test_a_tree_that_many_stores_packed_at_their_own_boundaries(self, open_):
        dice, stores, prompts = random.Random(0), [open_() for _ in range(3)], [[]]
        for seed in range(1, 25):
            stem = dice.choice(prompts[-4:])
            at = max(len(stem) // BLOCK_TOKENS - dice.choice([0, 0, 1, 5, 40]), 0)
            prompts.append(branch(stem, min(at, 200), seed, dice.choice([1, 2, 9, 50])))
            saved(dice.choice(stores), prompts[-1])
        reader = Engine(open_())
        lengths = [len(tokens) // BLOCK_TOKENS for tokens in prompts[1:]]
        assert list(map(reader.lookup, prompts[1:])) == lengths
        assert list(map(reader.load, prompts[1:])) == lengths

    @pytest.mark.parametrize("kind", [kvkeep.Kind.window(40), kvkeep.Kind.state()])
    def test_windows_and_states(self, open_, kind):
        tokens = prompt(1, 150)
        saved(open_(), tokens, kinds={1: kind})
        reader = Engine(open_(), kinds={1: kind})
        for at in (150, 77):
            longer = branch(tokens, at, 2, 50)
            assert reader.lookup(longer) == at
            blocks = range(len(longer) // BLOCK_TOKENS)
            assert reader.cache.load(longer, blocks).result() == at * BLOCK_TOKENS

    def test_blocks_that_fill_no_page(self, open_):
        source = torch.randint(255, (9, 100), dtype=torch.uint8)
        target, tokens = torch.zeros_like(source), list(range(9))
        for length in (4, 9):
            store = open_()
            store.bind([source], MODEL, 1).save(tokens[:length], range(9)).result()
            store.flush()
        assert open_().bind([target], MODEL, 1).load(tokens, range(9)).result() == 9
        assert torch.equal(source, target)

    def test_stores_that_save_at_once(self, open_):
        stores = [open_() for _ in range(3)]
        prompts = [branch(prompt(1, 30), 30, seed, 5) for seed in (2, 3, 4)]
        with ThreadPoolExecutor() as threads:
            list(threads.map(saved, stores, prompts))
        assert list(map(Engine(open_()).load, prompts)) == [35, 35, 35]

    def test_models_and_tenants_are_apart(self, open_):
        tokens = prompt(1, 9)
        saved(open_(), tokens, "a")
        assert [Engine(open_()).load(tokens, salt) for salt in ("a", "b", None)] == [9, 0, 0]
        assert Engine(open_(), model=replace(MODEL, weights="others")).load(tokens, "a") == 0

    def test_a_wrong_key_is_a_miss(self, open_):
        tokens = prompt(1, 20)
        saved(open_(key=KEY), tokens)
        keys = (OTHER_KEY, None, KEY)
        assert [Engine(open_(key=key)).load(tokens) for key in keys] == [0, 0, 20]

    def test_clear_by_tenant_by_model_and_all(self, open_):
        tokens, other = prompt(1, 9), replace(MODEL, name="other/*")
        owners = [(MODEL, "a"), (MODEL, "b"), (other, "a"), (other, "b")]
        for model, salt in owners:
            saved(open_(), tokens, salt, model=model)

        def after_clearing(**which):
            open_().clear(**which)
            store = open_()
            return [Engine(store, model=model).lookup(tokens, salt) for model, salt in owners]

        assert after_clearing(model="unknown") == [9, 9, 9, 9]
        assert after_clearing(salt="a") == [0, 9, 0, 9]
        assert after_clearing(model=other.name) == [0, 9, 0, 0]
        assert after_clearing() == [0, 0, 0, 0]


class RemoteContract(TierContract):
    """Here each store is a machine, with a folder of its own."""

    def test_nothing_is_uploaded_twice(self, open_):
        tokens = prompt(1, 250)
        saved(open_(), tokens[: 101 * BLOCK_TOKENS])
        store = open_()
        engine = Engine(store)
        for blocks in range(110, 251, 10):  # without waiting, as a chunked prefill does
            engine.save(tokens[: blocks * BLOCK_TOKENS])
        assert counted(store, Counter.WRITTEN_BYTES, "remote") == 149 * BLOCK_BYTES
        assert Engine(open_()).load(tokens) == 250

    @pytest.mark.parametrize("tiers", [{"disk": 0}, {"memory": 0}, {"memory": 0, "disk": 0}])
    def test_without_a_local_tier(self, open_, tiers):
        tokens = prompt(1, 200)
        saved(open_(**tiers), tokens[:300])
        saved(open_(**tiers), tokens)
        assert Engine(open_(**tiers)).load(tokens) == 200

    @pytest.mark.parametrize("tiers", [{}, {"memory": 0}])
    def test_a_hit_is_promoted(self, open_, tiers):
        tokens, store = prompt(1, 50), open_(**tiers)
        saved(open_(), tokens)
        assert Engine(store).load(tokens) == Engine(store).load([*tokens, 0]) == 50
        assert counted(store, Counter.WRITTEN_BYTES, "disk") == 50 * BLOCK_BYTES
        store.close()
        assert Engine(open_(dir=store.settings.dir, remote="")).load(tokens) == 50

    def test_prefetch_warms_the_memory_tier(self, open_):
        tokens, store = prompt(1, 50), open_()
        saved(open_(), tokens[:160])
        engine = Engine(store)
        assert engine.cache.prefetch(tokens).result() == 160
        assert engine.load(tokens) == 40
        assert counted(store, Counter.HIT_TOKENS, "memory") == 160
        assert counted(store, Counter.HIT_TOKENS, "remote") == 0

    def test_prefetch_counts_only_what_this_machine_can_hold(self, open_):
        saved(open_(), prompt(1, 50))
        assert Engine(open_(memory="256KiB", disk=0)).cache.prefetch(prompt(1, 50)).result() <= 64

    def test_a_local_head_goes_on_with_a_remote_tail(self, open_):
        tokens, store = prompt(1, 250), open_()
        saved(open_(dir=store.settings.dir, remote=""), tokens[: 77 * BLOCK_TOKENS])
        saved(open_(), tokens)
        assert Engine(store).lookup(tokens) == Engine(store).load(tokens) == 250
        assert counted(store, Counter.HIT_TOKENS, "remote") == 173 * BLOCK_TOKENS
        assert counted(store, Counter.READ_BYTES, "remote") == 173 * BLOCK_BYTES

    def test_an_evicted_entry_shortens_the_hit_until_the_next_save(self, open_):
        tokens, writer = prompt(1, 60), open_()
        backend = writer._runtime().remote.link.backend

        def entries_after(blocks):
            saved(writer, tokens[: blocks * BLOCK_TOKENS])
            return {i.name for page in backend.scan("kvkeep-v1") for i in page if ".kv" in i.name}

        first, second, _ = map(entries_after, (20, 30, 60))
        backend.delete([max(second - first)])  # on Redis, one value of the entry's several
        store = open_()
        assert Engine(store).load(tokens) == Engine(store).lookup(tokens) == 20
        saved(open_(), tokens)
        assert Engine(open_()).load(tokens) == 60

    def test_a_long_lookup_takes_few_round_trips_and_a_miss_one(self, open_):
        blocks, writer, reader = torch.zeros(2048, 64, dtype=torch.uint8), open_(), open_()
        tokens, link = list(range(32768)), reader._runtime().remote.link
        for length in [*range(2048, 32000, 2048), *range(32000, 32769, 256)]:
            writer.bind([blocks], MODEL).save(tokens[:length], range(2048)).result()
        writer.flush()
        cache = reader.bind([blocks], MODEL)
        assert cache.lookup(tokens[::-1]) == 0
        assert link.round_trips == 1
        assert cache.lookup(tokens) == 32768
        assert link.round_trips - 1 <= (1 if link.backend.batch > 1 else 4)
