from pathlib import Path

import pytest

from kvkeep.settings import Settings


@pytest.fixture
def settings_file(tmp_path, monkeypatch):
    monkeypatch.setenv("KVKEEP_CONFIG", str(tmp_path / "kvkeep.toml"))
    return tmp_path / "kvkeep.toml"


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


def test_arguments_beat_variables_which_beat_the_file(settings_file, monkeypatch):
    settings_file.write_text('memory = "1MB"\ndisk = "1MB"\ndisable = true')
    monkeypatch.setenv("KVKEEP_MEMORY", "2MB")
    monkeypatch.setenv("KVKEEP_DISK", "2MB")
    settings = Settings.resolve(memory=0, dir="~/cache")
    assert settings == Settings((Path.home() / "cache").resolve(), 0, 2_000_000, disable=True)


def test_a_file_from_windows_is_read(settings_file):
    settings_file.write_bytes(b'\xef\xbb\xbf\r\nDisk = "1GiB"\r\n\r\n')
    assert Settings.resolve().disk == 1 << 30


def test_a_misspelt_setting_suggests_the_right_one(settings_file):
    settings_file.write_text('memroy = "1GiB"')
    with pytest.raises(ValueError, match=r"memroy in .* did you mean memory"):
        Settings.resolve()


def test_a_named_file_must_exist(settings_file):
    with pytest.raises(ValueError, match="cannot read the settings file"):
        Settings.resolve()
