import torch

from kvkeep.identity import row_sums
from kvkeep.identity.live_weights import tensors_digest
from tests.transfer.layouts import noise


def test_the_kernel_sums_as_the_host_does(device):
    data = torch.from_numpy(noise(3 << 20))
    spans = [slice(None), slice(4, None), slice(1, 99_999), slice(4), slice(0)]
    there = row_sums.row_sums((data.to(device)[span] for span in spans), device)
    here = row_sums.row_sums((data[span] for span in spans), data.device)
    assert row_sums._quickest(device) is not row_sums._by_torch
    assert all(map(torch.equal, there, here))


def test_a_write_more_than_8_gib_into_a_tensor_shows(device):
    weights = {"large": torch.zeros(9 << 30, dtype=torch.uint8, device=device)}
    weights |= {"on the host": torch.ones(3), "scalar": torch.tensor(1, device=device)}
    before = tensors_digest(weights)
    assert tensors_digest(weights) == before
    weights["large"][-1] = 1
    assert tensors_digest(weights) != before
