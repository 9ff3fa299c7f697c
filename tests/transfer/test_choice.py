import sys

import pytest
import torch

from kvkeep.layout.pages import Pages
from kvkeep.transfer import choice
from kvkeep.transfer.choice import mover_for
from kvkeep.transfer.cpu import CpuMover
from kvkeep.transfer.portable import PortableMover
from tests.transfer.layouts import paged


@pytest.fixture(autouse=True)
def _nothing_proven(monkeypatch):
    monkeypatch.setattr(choice, "_proven", {})


def corrupt(monkeypatch, path):
    scatter = path.scatter

    def flip_a_bit(self, pieces, after):
        wrong = [piece._replace(rows=piece.rows ^ 1) for piece in pieces]
        scatter(self, wrong, after)

    monkeypatch.setattr(path, "scatter", flip_a_bit)


def test_the_proof_leaves_the_engines_memory_alone(caplog):
    layers, memory = paged(2, 3, 16, 8)
    before = memory.clone()
    assert type(mover_for(Pages(layers))) is CpuMover
    assert torch.equal(memory, before)
    assert not caplog.records


def test_scattered_elements_go_through_torch():
    dense = torch.zeros(4, 64)
    assert type(mover_for(Pages([dense[:, :32]]))) is CpuMover
    assert type(mover_for(Pages([dense[:, ::2]]))) is PortableMover


def test_a_kernel_that_changes_bits_is_replaced_with_one_warning(monkeypatch, caplog):
    corrupt(monkeypatch, CpuMover)
    for blocks in (3, 5):
        assert type(mover_for(Pages(paged(2, blocks, 64)[0]))) is PortableMover
    assert caplog.text.count("do not keep every bit") == 1


def test_a_kernel_that_cannot_be_built_is_replaced(monkeypatch, caplog):
    def forbidden(*_):
        raise PermissionError("no executable memory")

    monkeypatch.setattr(CpuMover, "__init__", forbidden)
    assert type(mover_for(Pages(paged(2, 3, 64)[0]))) is PortableMover
    assert "no executable memory" in caplog.text


def test_cuda_without_triton_goes_through_torch(monkeypatch, caplog):
    kernel_path = choice._kernel_path
    monkeypatch.setattr(choice, "_kernel_path", lambda _: kernel_path(torch.device("cuda")))
    monkeypatch.setitem(sys.modules, "triton", None)
    for module in ("cuda", "kernels"):
        monkeypatch.delitem(sys.modules, f"kvkeep.transfer.{module}", raising=False)
    assert type(mover_for(Pages(paged(2, 3, 64)[0]))) is PortableMover
    assert "import of triton" in caplog.text


def test_a_device_on_which_no_path_works_is_an_error(monkeypatch):
    corrupt(monkeypatch, CpuMover)
    corrupt(monkeypatch, PortableMover)
    with pytest.raises(RuntimeError, match="copies on cpu do not keep every bit"):
        mover_for(Pages(paged(2, 3, 64)[0]))
