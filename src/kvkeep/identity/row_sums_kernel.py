"""The row sums in one pass over a GPU's memory, where torch moves five times the bytes."""

import torch
import triton
import triton.language as tl


def by_triton(words: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    rows = -(-len(words) // len(factors))
    sums = factors.new_empty(rows)
    with torch.cuda.device_of(words):  # type: ignore[no-untyped-call]
        _sum_rows[(rows,)](words, len(words), factors, sums, len(factors), num_warps=8)
    return sums


@triton.jit  # type: ignore[untyped-decorator]
def _sum_rows(
    words: tl.tensor, count: tl.int64, factors: tl.tensor, sums: tl.tensor, width: tl.constexpr
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, width)
    at = row * width + column
    products = tl.load(words + at, at < count, 0).to(tl.int64) * tl.load(factors + column)
    tl.store(sums + row, tl.sum(products))
