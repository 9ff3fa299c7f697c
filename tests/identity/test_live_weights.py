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


def test_only_changed_tensors_are_read_again(monkeypatch):
    live, tensors = LiveWeights(), weights()
    live.digest(tensors)
    read, whole = [], live_weights._hash
    monkeypatch.setattr(live_weights, "_hash", lambda t: read.append(t.shape) or whole(t))
    live.digest(tensors)
    tensors["vector"].add_(1)
    live.digest(tensors)
    assert read == [(24,)]
