import pytest

from kvkeep.settings import Settings


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        ("20GB", 20 * 10**9),
        ("20 gib", 20 << 30),
        ("1.5T", 15 * 10**11),
        (2e9, 2 * 10**9),
        ("0", 0),
        ("2Gi", 2 << 30),
    ],
)
def test_sizes_as_people_type_them(typed, size):
    assert Settings.resolve(disk=typed).disk == size


@pytest.mark.parametrize(
    "typed", ["lots", 0.5, "8 mice", "-1GB", -1, "20", "1,5GB", True, float("nan")]
)
def test_a_bad_size_names_its_source(typed, monkeypatch):
    monkeypatch.setenv("KVKEEP_DISK", str(typed))
    with pytest.raises(ValueError, match=r"KVKEEP_DISK: .* like '20GiB'"):
        Settings.resolve()
