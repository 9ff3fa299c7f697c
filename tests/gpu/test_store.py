import random

import pytest
import torch

from kvkeep import Model, Store
from tests.transfer.layouts import paged

MODEL = Model(name="tiny", weights="none")
BLOCKS = 100
TOKENS = list(range(16 * BLOCKS))


@pytest.fixture
def kv(device, caplog):
    """Blocks of 480 KB, so that entries and rows lie across the ends of registrations."""
    yield paged(5, 2 * BLOCKS, 16, 3000, device=device)
    assert not caplog.get_records("call")


def halves():
    order = random.Random(0).sample(range(2 * BLOCKS), 2 * BLOCKS)
    return order[:BLOCKS], order[BLOCKS:]


def check_load(store, layers, memory):
    source, target = halves()
    saved = memory[:, source]
    memory[:, target] = 0
    assert store.bind(layers, MODEL).load(TOKENS, target).result() == len(TOKENS)
    assert torch.equal(memory[:, target], saved)
    assert torch.equal(memory[:, source], saved)


def save(store, layers):
    assert store.bind(layers, MODEL).save(TOKENS, halves()[0]).result() == len(TOKENS)


@pytest.mark.parametrize("memory", [0, "20MiB", "128MiB"])
def test_a_prompt_comes_back_at_once_and_in_a_new_store(tmp_path, kv, memory):
    with Store(tmp_path, memory=memory) as store:
        save(store, kv[0])
        check_load(store, *kv)
    with Store(tmp_path, memory=memory) as store:
        check_load(store, *kv)


def test_closing_one_store_leaves_another_working(tmp_path, kv):
    with Store(tmp_path, memory="128MiB", disk=0) as staying:
        with Store(tmp_path, memory="128MiB", disk=0) as leaving:
            save(leaving, kv[0])
            check_load(staying, *kv)
        check_load(staying, *kv)
