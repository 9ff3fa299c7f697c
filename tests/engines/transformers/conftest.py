import pytest
import torch

import kvkeep


@pytest.fixture(autouse=True)
def _one_thread():
    """Tiny models spend more on waking threads than on arithmetic."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def store(tmp_path):
    with kvkeep.Store(dir=tmp_path / "store", memory="32MiB", disk="64MiB") as store:
        yield store
