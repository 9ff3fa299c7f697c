import gc
import threading
import weakref

import numpy as np
import pytest
import torch

import kvkeep
from kvkeep.transfer.cpu import CpuMover
from tests.engine import MODEL, Engine, entry_files, prompt

PROMPT = prompt(1, 32)


def noise(*shape, dtype=torch.bfloat16):
    raw = torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8)
    return raw.view(dtype)


def bits(tensor):
    return tensor.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def shared_between_layers():
    tensor = noise(8, 4, 16)
    return [tensor, tensor, (tensor, noise(8, 3))]


LAYOUTS = {
    "one tensor a layer": (lambda: [noise(2, 8, 4, 2, 16) for _ in range(3)], 1),
    "tuples with gaps": (lambda: [(noise(8, 4, 24), noise(8, 4, 16), None), None, [None]], 0),
    "mixed dtypes": (
        lambda: {
            "a": noise(8, 33, dtype=torch.float8_e4m3fn),
            "b": [noise(8, 5, 7, dtype=torch.float32), noise(8, 1, dtype=torch.float64)],
        },
        0,
    ),
    "views of one storage": (lambda: list(noise(8, 3, 4, 2, 16).permute(1, 0, 3, 2, 4)), 0),
    "padded blocks": (lambda: [noise(8, 200, dtype=torch.int8)[:, 3:150]], 0),
    "blocks last": (lambda: [noise(4, 6, 8)], -1),
    "shared between layers": (shared_between_layers, 0),
}


@pytest.mark.parametrize("tiers", [("1MiB", 0), (0, "1MiB")], ids=["memory", "disk"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_comes_back_bit_for_bit(open_store, name, tiers):
    make, axis = LAYOUTS[name]
    layers = make()
    members = layers.values() if isinstance(layers, dict) else layers
    nested = (layer if isinstance(layer, tuple | list) else [layer] for layer in members)
    tensors = [t.movedim(axis, 0) for layer in nested for t in layer if t is not None]
    expected = [bits(tensor) for tensor in tensors]

    cache = open_store(*tiers).bind(layers, MODEL, block_tokens=4, block_axis=axis)
    assert cache.save(list(range(14)), [5, 0, 3, 1]).result() == 12
    assert cache.load(list(range(14)), torch.tensor([2, 7, 4])).result() == 12
    for tensor, before in zip(tensors, expected, strict=True):
        assert torch.equal(bits(tensor), before[[0, 1, 5, 3, 3, 5, 6, 0]])


def test_hits_are_as_fine_as_blocks(open_store):
    engine = Engine(open_store())
    engine.save(PROMPT)
    for shared in (0, 3, 4, 53, 127):
        branch = PROMPT[:shared] + prompt(shared + 2, 9)
        assert engine.lookup(branch) == engine.load(branch) == shared // 4
        assert engine.save(branch) == engine.load(branch) == len(branch) // 4


def test_salts_models_and_dtypes_never_meet(open_store):
    store = open_store()
    engine = Engine(store)
    engine.save(PROMPT, salt="tenant")
    assert [engine.load(PROMPT, salt) for salt in (None, "other", "tenant")] == [0, 0, 32]
    assert Engine(store, model=kvkeep.Model(MODEL.name, "other")).load(PROMPT, "tenant") == 0
    assert store.bind(list(engine.memory.view(torch.int8)), MODEL, 4).lookup(PROMPT, "tenant") == 0


def test_what_is_stored_is_not_copied_again(open_store, monkeypatch):
    engine, copied = Engine(open_store()), []
    engine.save(PROMPT)
    monkeypatch.setattr(CpuMover, "gather", lambda _, pieces, __: copied.extend(pieces))
    engine.save(prompt(1, 35))
    assert [block for piece in copied for block in piece.blocks] == [32, 33, 34]


def test_disk_hits_are_promoted(open_store, folder):
    Engine(open_store(memory=0)).save(PROMPT)
    engine = Engine(open_store())
    assert engine.load(PROMPT) == 32
    for path in entry_files(folder):
        path.unlink()
    assert engine.load(PROMPT) == 32


def test_all_of_a_burst_larger_than_memory_reaches_the_disk(open_store):
    store = open_store(memory="1MiB")
    engine, prompts = Engine(store), [prompt(seed, 20 * seed) for seed in (3, 3, 1, 9, 2, 3, 4)]
    assert [engine.save(tokens) * 4 for tokens in prompts] == list(map(len, prompts))
    assert store.flush() == 0
    assert [engine.load(tokens) * 4 for tokens in prompts] == list(map(len, prompts))


def test_a_window_layer_loads_only_its_window(open_store):
    engine = Engine(open_store(), kinds={1: kvkeep.Kind.window(9)})
    engine.save(PROMPT)
    assert engine.cache.load(PROMPT, range(100, 132)).result() == 128
    assert engine.memory[:, 100:132].any(-1).tolist() == [[True] * 32, [False] * 30 + [True] * 2]


def test_a_running_transfer_cannot_be_cancelled_and_a_waiting_one_never_runs(
    open_store, monkeypatch
):
    engine, copying, go_on = Engine(open_store()), threading.Event(), threading.Event()
    monkeypatch.setattr(CpuMover, "gather", lambda *_: copying.set() or go_on.wait())
    running, waiting = (engine.cache.save(prompt(seed, 1), [0]) for seed in (1, 2))
    copying.wait()
    outcome = [running.cancel(), running.done(), waiting.cancel()]
    go_on.set()
    assert outcome == [False, False, True]
    assert (running.result(), engine.lookup(prompt(2, 1))) == (4, 0)


def test_a_save_that_fails_half_way_stores_nothing_wrong(open_store, monkeypatch):
    def failing(mover, pieces, after, gather=CpuMover.gather):
        if any(20 in piece.blocks for piece in pieces):
            raise RuntimeError("device fault")
        gather(mover, pieces, after)

    store = open_store(memory="1MiB")
    engine = Engine(store)
    monkeypatch.setattr(CpuMover, "gather", failing)
    kept = engine.save(PROMPT)
    assert store.flush() == 1
    assert engine.load(PROMPT) == kept <= 20


@pytest.mark.parametrize(
    ("blocks", "cause"),
    [
        ([0], "need 2 blocks"),
        ([0, 256], "block 256 does not exist"),
        ([0, -1], "block -1 does not exist"),
        ([0.0, 1.0], "integers"),
        ([3, 3], "one block twice"),
    ],
)
def test_impossible_blocks_are_refused(open_store, blocks, cause):
    with pytest.raises(ValueError, match=cause):
        Engine(open_store()).cache.load(prompt(1, 2), blocks)


def test_a_prompt_shorter_than_a_block_is_no_error(open_store):
    cache = Engine(open_store()).cache
    assert [cache.save([1], []).result(), cache.lookup([]), cache.load([1], [0]).result()] == [
        0
    ] * 3


def test_memory_that_has_moved_is_refused(open_store):
    engine = Engine(open_store())
    engine.memory.share_memory_()
    with pytest.raises(ValueError, match="has moved: bind the layers again"):
        engine.save(PROMPT)


def test_numpy_integers_are_integers(open_store):
    store, layers, (zero, one) = open_store(), [noise(8, 4)], np.arange(2)
    store.bind(layers, kvkeep.Model("m", "w", zero, one), one, zero).save([5], [3]).result()
    assert store.bind(layers, kvkeep.Model("m", "w"), 1).lookup([5]) == 1


def test_a_block_larger_than_the_budget_is_a_warning(open_store, caplog):
    assert Engine(open_store("8KiB", 0)).save(PROMPT) == 0
    assert "larger than the memory tier" in caplog.text


@pytest.mark.parametrize("memory", ["16MiB", 0])
def test_a_finished_transfer_keeps_no_tensor_alive(open_store, memory):
    store, layer = open_store(memory), noise(8, 4)
    cache, alive = store.bind([layer], MODEL, 1), weakref.ref(layer)
    gc.disable()
    try:
        assert cache.save([1], [0]).result() == cache.load([1], [1]).result() == 1
        store.close()
        del cache, layer
        assert alive() is None
    finally:
        gc.enable()


def test_a_prompt_that_is_changed_in_place_is_another_prompt(open_store):
    engine, tokens = Engine(open_store()), prompt(0, 4)
    assert engine.save(tokens) == engine.lookup(tokens) == 4
    tokens[0] += 1
    assert engine.lookup(tokens) == 0
