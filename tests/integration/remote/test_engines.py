"""Two Transformers engines with separate folders, which share only a server."""

import copy
import random

import pytest
import torch

import kvkeep
from benchmarks.servers import Process, wait_for
from tests.tiers.remote.machines import link_of
from tests.tiny import tiny_model

TOKENS, WHOLE_BLOCKS = 300, 288


@pytest.fixture(scope="module")
def plain():
    return tiny_model(hidden_size=64, num_attention_heads=2)


def answer(model, seed):
    ids = torch.tensor([random.Random(seed).choices(range(3, 256), k=TOKENS)])
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    return model.generate(ids, output_logits=True, return_dict_in_generate=True, **options)


class Machine:
    def __init__(self, plain, store):
        self.plain, self.store, self.model = plain, store, copy.deepcopy(plain)
        self.handle = kvkeep.attach(self.model, store=store)

    def hit(self, seed):
        """The tokens that were not computed, for an answer that must be the right one."""
        got, right = answer(self.model, seed), answer(self.plain, seed)
        assert torch.equal(got.sequences, right.sequences)
        torch.testing.assert_close(got.logits, right.logits, atol=1e-3, rtol=0)
        self.store.flush()
        return self.handle.last.cached_tokens


def test_engines_share_prefixes_through_faults(open_, server, plain):
    url, seeds = server.with_options("timeout=3s"), iter(range(100))
    one, other = (Machine(plain, open_(remote=url, key="k" * 32)) for _ in range(2))

    def share():
        wait_for(lambda: link_of(one.store).up and link_of(other.store).up)
        for first, second in ((one, other), (other, one)):
            seed = next(seeds)
            assert first.hit(seed) == 0
            assert second.hit(seed) >= WHOLE_BLOCKS

    share()
    for harm, heal in ((Process.pause, Process.resume), (Process.kill, Process.start)):
        server.each(harm)
        try:
            seed = next(seeds)
            assert one.hit(seed) == other.hit(seed) == 0
            assert one.hit(seed) >= WHOLE_BLOCKS
        finally:
            server.each(heal)
            server.wait()
        share()
    one.hit(seed := next(seeds))
    server.flush()
    assert other.hit(seed) == 0
    share()
