from pathlib import Path

import pytest

import kvkeep
from kvkeep.settings import Settings, refuse_slips


@pytest.fixture
def settings_file(tmp_path, monkeypatch):
    monkeypatch.setenv("KVKEEP_CONFIG", str(tmp_path / "kvkeep.toml"))
    monkeypatch.delenv("KVKEEP_DIR")
    return tmp_path / "kvkeep.toml"


@pytest.fixture(autouse=True)
def _defaults(_isolated_settings, monkeypatch):
    monkeypatch.delenv("KVKEEP_WAIT")


def test_arguments_beat_variables_which_beat_the_file(settings_file, monkeypatch):
    settings_file.write_text('memory = "1MB"\ndisk = "1MB"\ndisable = true')
    monkeypatch.setenv("KVKEEP_MEMORY", "2MB")
    monkeypatch.setenv("KVKEEP_DISK", "2MB")
    settings = Settings.resolve(memory=0, dir="~/cache")
    assert settings == Settings((Path.home() / "cache").resolve(), 0, 2_000_000, disable=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_file_from_windows_is_read(settings_file, encoding):
    settings_file.write_bytes('\ufeff\r\nDisk = "1GiB"\r\ndir = "/café"\r\n'.encode(encoding))
    assert Settings.resolve() == Settings(Path("/café"), disk=1 << 30)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (r'dir = "C:\Users\me"', "forward slashes"),
        (r'dir = "D:\temp"', "is a Windows path"),
        (r"dir = 'C:\cache'", "is a Windows path"),
        (r"dir = '~\cache'", "is a Windows path"),
        ('dir = "$HOME/kv"', "is not expanded"),
        ('dir = "s3://bucket/kv"', "is a URL"),
        ("dir = '\"/data/kv\"'", "has quotes"),
        ("disk = 20GB", "quote text"),
        ('[kvkeep]\ndisk = "20GB"', "under no heading"),
        ('ttl = "1e99"', "like '30s'"),
        ('ttl = "300 years"', "up to '100y'"),
        ('ttl = "1M"', "like '30m'"),
        ("ttl = 30", "like '30m'"),
        ("disk = 5000", "has no unit"),
        ('colour = "red"', "there are dir, memory"),
    ],
)
def test_a_line_that_cannot_work_is_refused_with_the_remedy(settings_file, line, cause):
    settings_file.write_text(line)
    with pytest.raises(ValueError, match=rf"kvkeep\.toml.*{cause}"):
        Settings.resolve()


def test_a_misspelt_setting_suggests_the_right_one(settings_file):
    settings_file.write_text('memroy = "1GiB"')
    with pytest.raises(ValueError, match=r"memroy in .* did you mean memory"):
        Settings.resolve()


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("KVKEEP_MEMROY", "MEMORY"),
        ("KVKEEP_MEM", "MEMORY"),
        ("KVKEEP_MAX_DISK_SIZE", "DISK"),
        ("KVKEEP_CACHE_DIR", "DIR"),
        ("KVKEEP_DIRECTORY", "DIR"),
        ("KVKEEP_DISABLED", "DISABLE"),
        ("KVKEEP_REMOTE_URL", "REMOTE"),
        ("KVKEEP_CONFG", "CONFIG"),
        ("kvkeep_disk", "DISK"),
    ],
)
def test_a_misspelt_variable_suggests_the_right_one(monkeypatch, typed, meant):
    monkeypatch.setenv(typed, "1GiB")
    with pytest.raises(ValueError, match=rf"^{typed} is not .* did you mean KVKEEP_{meant}\?"):
        Settings.resolve()


def test_a_misspelt_argument_suggests_the_right_one():
    with pytest.raises(ValueError, match="memroy is not a setting: did you mean memory"):
        kvkeep.Store(memroy="1GiB")


def test_among_another_programs_settings_only_a_slip_is_refused():
    refuse_slips(["backend_name", "hicache_storage_pass_prefix_keys", "max_size", "disk"])
    with pytest.raises(ValueError, match="did you mean remote"):
        refuse_slips(["remtoe"])


def test_what_kubernetes_sets_for_a_service_is_passed_over(monkeypatch, caplog):
    for service in ("KVKEEP", "KVKEEP_REMOTE"):
        for end in (
            "SERVICE_HOST",
            "SERVICE_PORT",
            "SERVICE_PORT_HTTP",
            "PORT",
            "PORT_80_TCP_ADDR",
        ):
            monkeypatch.setenv(f"{service}_{end}", "80")
    assert Settings.resolve().remote is None
    assert not caplog.records


def test_a_variable_like_no_setting_is_one_warning(monkeypatch, caplog):
    monkeypatch.setenv("KVKEEP_VERSION", "1")
    assert Settings.resolve() == Settings.resolve()
    assert caplog.text.count("KVKEEP_VERSION is not a setting") == 1


def test_a_named_file_must_exist(settings_file):
    with pytest.raises(ValueError, match=r"cannot read the settings file .*: No such file.*y$"):
        Settings.resolve()


@pytest.mark.parametrize("variable", ["KVKEEP_DIR", "KVKEEP_CONFIG"])
def test_a_url_in_place_of_a_path_is_not_repeated(monkeypatch, variable):
    monkeypatch.setenv(variable, "redis://:hunter2@127.0.0.1:1")
    with pytest.raises(ValueError, match=f"{variable}: it is a URL") as raised:
        Settings.resolve()
    assert "hunter2" not in str(raised.value)
