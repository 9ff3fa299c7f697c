import pytest
import torch

from kvkeep.identity import row_sums
from kvkeep.identity.row_sums import ROW_WORDS


def sums_of(*tensors):
    return row_sums.row_sums(tensors, torch.device("cpu"))


@pytest.mark.parametrize(
    "write",
    [
        lambda t: t[-1:].add_(1e-6),
        lambda t: t[1::2].neg_(),  # which plain 64-bit sums would not see
        lambda t: t[:2].copy_(t[:2].flip(0)),
        lambda t: t[:-3].copy_(t[:-3].roll(ROW_WORDS)),
    ],
)
def test_any_write_shows(write, monkeypatch):
    monkeypatch.setattr(row_sums, "_PIECE_WORDS", 2 * ROW_WORDS)
    tensor = torch.rand(3 * ROW_WORDS + 3, generator=torch.Generator().manual_seed(0))
    data = tensor.view(torch.uint8)
    before, unaligned, ragged, empty = sums_of(
        data, torch.cat([data[:1], data])[1:], data[:-1], data[:0]
    )
    assert (len(before), len(ragged), len(empty)) == (4, 4, 0)
    assert before.equal(unaligned)
    write(tensor)
    assert not before.equal(*sums_of(data))


@pytest.mark.parametrize("count", [0, 1, ROW_WORDS, 2 * ROW_WORDS + 5])
def test_the_kernel_agrees_with_torch(count, monkeypatch):
    triton = pytest.importorskip("triton", reason="Triton exists for Linux only")
    from kvkeep.identity import row_sums_kernel as kernel  # noqa: PLC0415

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(kernel, "_sum_rows", triton.jit(kernel._sum_rows.fn))
    tl = triton.language  # its `sum` is itself a kernel, which was made for a GPU at import
    monkeypatch.setattr(tl, "sum", lambda row: tl.reduce(row, 0, tl.standard._sum_combine))
    generator = torch.Generator().manual_seed(0)
    words = torch.randint(-(2**31), 2**31, (count,), dtype=torch.int32, generator=generator)
    assert kernel.by_triton(words, row_sums._factors()).equal(*sums_of(words.view(torch.uint8)))
