import numpy as np
import pytest
import torch
import zstandard

from kvkeep.tiers.entry import PAGE
from kvkeep.tiers.format import codec

SIZE = 64 * PAGE


def floats(dtype, size=SIZE):
    values = torch.randn(size // dtype.itemsize, generator=torch.Generator().manual_seed(0))
    return values.to(dtype).view(torch.uint8).numpy()


@pytest.mark.parametrize(
    ("dtype", "ratio"), [(torch.bfloat16, 1.4), (torch.float16, 1.1), (torch.float8_e4m3fn, 1.1)]
)
def test_floats_shrink_and_come_back_in_place(dtype, ratio):
    data, buffer = floats(dtype), np.zeros(SIZE, np.uint8)
    size = len(stored := codec.compress(data, PAGE))
    assert size % PAGE == 0
    assert SIZE / size >= ratio
    buffer[:size] = stored
    assert codec.decompress(buffer[:size], buffer)
    assert np.array_equal(buffer, data)


@pytest.mark.parametrize(
    "data", [np.random.default_rng(0).integers(256, size=SIZE, dtype="u1"), np.zeros(PAGE, "u1")]
)
def test_what_would_not_shrink_is_left_as_it_is(data):
    assert codec.compress(data, PAGE) is data


def test_frames_never_yield_more_or_less_than_was_asked():
    def opens(size, **parameters):
        chosen = zstandard.ZstdCompressionParameters(**{"window_log": 17} | parameters)
        frame = zstandard.ZstdCompressor(compression_params=chosen).compress(b"\1" * size)
        return codec.decompress(np.frombuffer(frame, np.uint8), buffer[:SIZE])

    buffer = np.zeros(2 * SIZE, np.uint8)
    assert not opens(SIZE - 1)
    assert not opens(8 << 20, window_log=23)
    assert opens(8 << 20)  # for the checksums to judge
    assert not buffer[SIZE:].any()
