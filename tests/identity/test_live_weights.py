import pytest
import torch

from kvkeep.identity import live_weights
from kvkeep.identity.live_weights import LiveWeights, tensors_digest


def weights():
    generator = torch.Generator().manual_seed(0)
    return {
        "matrix": torch.randn(40, 24, generator=generator).bfloat16(),
        "vector": torch.randn(24, generator=generator),
        "scalar": torch.tensor(3),
        "empty": torch.empty(0, 4),
    }


def test_equal_values_have_one_digest_however_they_lie_in_memory():
    moved = weights()
    moved["matrix"] = moved["matrix"].T.contiguous().T
    moved["vector"] = moved["vector"].repeat_interleave(2)[::2]
    assert LiveWeights().digest(moved) == LiveWeights().digest(weights())


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w["matrix"][7, 9].add_(1),
        lambda w: w["vector"][5].add_(1),
        lambda w: w["scalar"].add_(1),
        lambda w: w.update(matrix=w["matrix"].view(torch.float16)),
        lambda w: w.update(matrix=w["matrix"].view(24, 40)),
        lambda w: w.update(renamed=w.pop("vector")),
    ],
)
def test_a_change_is_noticed(change):
    live, tensors = LiveWeights(), weights()
    before = live.digest(tensors)
    change(tensors)
    assert before != live.digest(tensors) == LiveWeights().digest(tensors)


def test_a_thorough_digest_finds_a_silent_write():
    live, tensors = LiveWeights(), weights()
    before = live.digest(tensors)
    tensors["matrix"].data[7, 9] += 1
    assert live.digest(tensors) == before
    assert before != live.digest(tensors, thorough=True) == tensors_digest(tensors)
    assert live.digest(tensors) != before


@pytest.mark.parametrize(
    "write",
    [
        lambda t: t[-1:].add_(1e-6),
        lambda t: t[1::2].neg_(),  # which plain 64-bit sums would not see
        lambda t: t[:2].copy_(t[:2].flip(0)),
        lambda t: t[:-3].copy_(t[:-3].roll(live_weights._ROW_WORDS)),
    ],
)
def test_what_a_device_sends_the_host_shows_any_write(write, monkeypatch):
    monkeypatch.setattr(live_weights, "_PIECE_WORDS", 2 * live_weights._ROW_WORDS)
    tensor = torch.rand(3 * live_weights._ROW_WORDS + 3, generator=torch.Generator().manual_seed(0))
    data = tensor.view(torch.uint8)
    before = live_weights._condensed(data)
    unaligned = torch.cat([data[:1], data])[1:]
    assert len(before) == 4
    assert before.equal(live_weights._condensed(unaligned))
    write(tensor)
    assert not before.equal(live_weights._condensed(data))


def test_only_changed_tensors_are_read_again(monkeypatch):
    live, tensors = LiveWeights(), weights()
    live.digest(tensors)
    read, whole = [], live_weights._hash
    monkeypatch.setattr(live_weights, "_hash", lambda t: read.append(t.shape) or whole(t))
    live.digest(tensors)
    tensors["vector"].add_(1)
    live.digest(tensors)
    assert read == [(24,)]
