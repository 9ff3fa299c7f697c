import pytest
import torch


@pytest.fixture(scope="session")
def device():
    """The last GPU, which with several is not the one that a new thread starts on."""
    if not torch.cuda.is_available():
        pytest.exit(f"these tests need a GPU, and torch {torch.__version__} sees none", 1)
    return torch.device("cuda", torch.cuda.device_count() - 1)
