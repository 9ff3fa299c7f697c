import pytest
import torch

from kvkeep.engines.vllm.weights import Weights

STEP = 7


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.ragged = torch.nn.Parameter(torch.ones(24, dtype=torch.bfloat16)[1:-1])
        self.transposed = torch.nn.Parameter(torch.ones(3, 5).t())
        self.scale = torch.nn.Parameter(torch.tensor(1.0))
        self.removed = torch.nn.Parameter(torch.empty(0))

    def load_weights(self, weights):
        """Changes what no parameter shows, as in a kernel that keeps its own copy."""


class Worker:
    def __init__(self):
        self.model, self.files = Model(), "start"

    def get_model(self):
        return self.model

    def get_draft_model(self):
        return None

    def reload_weights(self, weights_iterator=None, weights_path=None):
        self.files = weights_path or self.files
        self.model.load_weights(weights_iterator)


def watched():
    worker = Worker()
    return worker, Weights(worker, "start", lambda _: worker.files, lambda: STEP)


def test_a_reset_alone_changes_nothing():
    _, weights = watched()
    assert weights.fingerprint(STEP, was_exposed=True) == "start"
    assert weights.changed_at == 0


@pytest.mark.parametrize(
    ("name", "index"),
    [("ragged", 0), ("ragged", 10), ("ragged", -1), ("transposed", (4, 2)), ("scale", ())],
)
def test_one_element_written_in_place_is_seen_after_a_reset(name, index):
    worker, weights = watched()
    getattr(worker.model, name).data[index] += 0.01
    updated = weights.fingerprint(STEP, was_exposed=True)
    assert updated != "start"
    assert weights.fingerprint(STEP + 1, was_exposed=True) == updated
    assert weights.changed_at == STEP


@pytest.mark.parametrize(
    "update", [lambda w: w.model.load_weights([]), lambda w: w.reload_weights(weights_iterator=[])]
)
def test_weights_from_a_trainer_are_shared_with_no_other_process(update):
    digests = {"start"}
    for worker, weights in (watched(), watched()):
        update(worker)
        assert weights.changed_at == STEP
        digests.add(weights.fingerprint(STEP, was_exposed=False))
    assert len(digests) == 3


def test_replicas_that_reload_the_same_files_agree():
    replicas = watched(), watched()
    for worker, _ in replicas:
        worker.reload_weights(weights_path="other")
    first, second = (weights.fingerprint(STEP, was_exposed=False) for _, weights in replicas)
    assert first == second != "start"


def test_reloading_the_first_files_restores_the_first_name():
    worker, weights = watched()
    worker.model.load_weights([])
    worker.reload_weights()
    assert weights.fingerprint(STEP, was_exposed=True) == "start"


def test_a_reload_that_leaves_other_weights_behind_does_not():
    worker, weights = watched()
    worker.model.scale.data += 1
    worker.reload_weights()
    assert weights.fingerprint(STEP, was_exposed=True) != "start"
