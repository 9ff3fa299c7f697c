import pytest
import torch
from sglang.srt.mem_cache.utils import get_hash_str, storage_namespace_seed

from kvkeep.engines.sglang.settings import open_store
from kvkeep.identity.chain import Chain
from kvkeep.identity.sglang_keys import sglang_chain
from kvkeep.inspection import Inspection
from tests.engines.scenarios import HIT, PROMPT, Scenarios, prompt, served
from tests.integration.sglang.inside import parts

PAGE = 16


class Engine:
    """SGLang's controller, which fetches what exists and writes back the rest."""

    def __init__(self):
        self._rig = parts.rig(64, PAGE)
        self.store, self.close = self._rig.backend._store, self._rig.detach

    def hit(self, prompt):
        whole = len(prompt) // PAGE * PAGE
        keys, kv = get_hash_str(prompt[:whole], None, PAGE), self._rig.host.kv_buffer[:, :whole]
        right = torch.tensor(prompt[:whole], dtype=kv.dtype)[:, None, None, None].expand_as(kv)
        kv.zero_()
        pages = self._rig.get(keys[: self._rig.exists(keys)])
        assert kv[:, : pages * PAGE].equal(right[:, : pages * PAGE])
        kv.copy_(right)
        self._rig.set(keys, start=pages)
        return pages * PAGE


class TestSGLang(Scenarios):
    @pytest.fixture
    def start(self):
        return Engine


@pytest.mark.parametrize("salt", [None, "ténant"])
def test_commands_make_the_keys_that_sglang_does(salt):
    keys = get_hash_str(PROMPT[:HIT], storage_namespace_seed(None, salt), PAGE)
    expected = Chain.from_keys(map(str.encode, keys), PAGE)
    assert (sglang_chain(PROMPT, PAGE, salt).hashes == expected.hashes).all()


def test_a_pinned_prefix_stays(monkeypatch):
    monkeypatch.setenv("KVKEEP_TTL", "1ms")
    engine = Engine()
    engine.store.flush()
    with Inspection() as inspection:
        (model,) = inspection.models()
        assert inspection.pin(model, PROMPT[:HIT], None, "head") == (HIT, 0)
    assert served(engine, PROMPT, prompt(1), PROMPT, prompt(1)) == [0, 0, HIT, 0]


@pytest.mark.parametrize("mode", ["null", "decode"])
def test_only_a_decoder_waits_for_every_load(monkeypatch, mode):
    monkeypatch.delenv("KVKEEP_WAIT")
    parts.launch(disaggregation_mode=mode)
    with open_store({"memory": 0}) as store:
        assert store.settings.wait == (mode == "decode")
