import pytest

from tests.engines.transformers.models import byte_tokenizer, tiny


@pytest.fixture
def model(tmp_path):
    """The folder of a tiny model."""
    tiny(max_position_embeddings=300).save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def manual(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/.hidden").write_bytes(b"\xff")
    (tmp_path / "docs/manual.txt").write_bytes(b"\xef\xbb\xbf" + b"A line of text.\r\n" * 8)
    return tmp_path / "docs/manual.txt"
