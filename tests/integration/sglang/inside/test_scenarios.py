import pytest
import torch
from sglang.srt.mem_cache.utils import get_hash_str

from tests.engines.scenarios import Scenarios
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
