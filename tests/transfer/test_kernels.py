"""What Triton makes of the kernel for an H100, which it can compile without one."""

import re

import pytest
import torch

triton = pytest.importorskip("triton", reason="Triton exists for Linux only")

from triton.backends.compiler import GPUTarget  # noqa: E402

from kvkeep.layout.pages import Pages  # noqa: E402
from kvkeep.transfer import kernels  # noqa: E402


class CompileOnly:
    """Stands in for the kernel and for Triton's driver, so that a launch only compiles."""

    def __init__(self):
        self.kernel = triton.jit(
            kernels._move.fn, do_not_specialize=kernels._move.do_not_specialize
        )
        self.compiled = []

    def __getitem__(self, grid):
        return lambda *arguments: self.compiled.append(self.kernel.warmup(*arguments, grid=grid))

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    get_current_device = get_current_stream = staticmethod(lambda *_: 0)


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    stand_in = CompileOnly()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", stand_in)
    monkeypatch.setattr(kernels, "_move", stand_in)
    return stand_in.compiled


def launch(layers, blocks=1, first=0, gather=True):
    pages = Pages(layers)
    flat = torch.empty(blocks * pages.block_bytes, dtype=torch.uint8)
    kernels.BlockMap(pages).move(torch.arange(blocks), first, flat, gather=gather)


@pytest.mark.parametrize("gather", [True, False])
def test_aligned_blocks_move_128_bits_at_a_time(compiled, gather):
    launch([torch.empty(4, 16, 8, dtype=torch.bfloat16)], gather=gather)
    ptx = compiled[0].asm["ptx"]
    assert set(re.findall(r"st\.global\S*", ptx)) == {"st.global.v4.b32"}
    assert ptx.count("ld.global.v4.b32") == ptx.count("st.global.v4.b32")


def test_one_compilation_serves_every_size(compiled):
    launch([torch.empty(4, 4)])
    launch([torch.empty(99, 8) for _ in range(16)], blocks=16, first=1 << 33)
    launch([torch.empty(7, 3, 12, dtype=torch.float64)[..., :2]], blocks=7, first=16)
    assert compiled[0] is compiled[1] is compiled[2]


@pytest.mark.parametrize(
    ("columns", "width"),
    [(slice(0, 32), 16), (slice(8, 40), 8), (slice(0, 20), 4), (slice(1, 33), 1)],
)
def test_accesses_are_as_wide_as_alignment_allows(columns, width):
    layer = torch.empty(4, 64, dtype=torch.uint8)[:, columns]
    assert kernels.BlockMap(Pages([layer])).width == width
