"""Servers that follow one another on one folder, all under the same served name."""

import shutil

import pytest

from kvkeep.engines.sglang.launch import EXTRA_CONFIG
from tests.integration.sglang.server import RESTORABLE, prompt, save_model, serving


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A model, the store that a server left, and that server's answer."""
    model = save_model(tmp_path_factory.mktemp("model"), seed=0)
    store = tmp_path_factory.mktemp("store")
    with serving(model, store) as server:
        return model, store, server.ask(prompt("restart"))


def assert_misses_then_hits(server):
    answers = [server.ask(prompt("restart")) for _ in range(2)]
    assert [answer.from_storage for answer in answers] == [0, RESTORABLE]
    return answers[0]


def test_a_restart_hits_with_the_same_output(first):
    model, store, computed = first
    with serving(model, store) as server:
        restored = server.ask(prompt("restart"))
    assert (computed.from_storage, restored.from_storage) == (0, RESTORABLE)
    assert restored.agrees_with(computed)


def test_a_plain_dynamic_back_end_attached_later_hits_too(first):
    model, store, computed = first
    plain = {key: EXTRA_CONFIG[key] for key in ("backend_name", "module_path", "class_name")}
    with serving(model, store, "--enable-hierarchical-cache", through_kvkeep=False) as server:
        server.generate(prompt("before the attach"))
        server.attach(plain)
        restored = server.ask(prompt("restart"))
    assert restored.from_storage == RESTORABLE
    assert restored.agrees_with(computed)


def test_another_dtype_misses(first):
    model, store, _ = first
    with serving(model, store, "--dtype", "bfloat16") as server:
        assert_misses_then_hits(server)


def test_another_model_with_kv_of_the_same_shape_misses(first, tmp_path):
    _, store, computed = first
    with serving(save_model(tmp_path / "qwen", seed=0, architecture="qwen3"), store) as server:
        assert not assert_misses_then_hits(server).agrees_with(computed)


def test_other_weights_at_the_same_path_miss(first, tmp_path):
    model, store, computed = first
    original = shutil.copytree(model, tmp_path / "original")
    try:
        with serving(save_model(model, seed=1), store) as server:
            assert not assert_misses_then_hits(server).agrees_with(computed)
    finally:
        shutil.copytree(original, model, dirs_exist_ok=True)
