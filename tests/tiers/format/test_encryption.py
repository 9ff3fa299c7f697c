import pytest

import kvkeep
from kvkeep import forks
from kvkeep.inspection import Inspection
from kvkeep.testing.contract import KEY, OTHER_KEY, saved
from kvkeep.tiers.format import encryption, files
from tests.engine import Engine, entry_files, kv_of, prompt

TOKENS = prompt(1, 5)


@pytest.fixture
def file(folder):
    with kvkeep.Store(folder, 0, "64MiB", key=KEY) as store:
        saved(store, TOKENS)
    [path] = entry_files(folder)
    return path


def hit(folder):
    with kvkeep.Store(folder, 0, key=KEY) as store:
        return Engine(store).load(TOKENS)


def test_neither_the_disk_nor_the_remote_sees_kv_or_the_key(folder, tmp_path):
    with kvkeep.Store(folder, "8MiB", "64MiB", (tmp_path / "remote").as_uri(), KEY) as store:
        saved(store, TOKENS)
    assert len(entry_files(tmp_path)) == 2
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        assert bytes(kv_of(TOKENS)[0, 0, :32].tolist()) not in path.read_bytes()
        assert KEY.encode() not in path.read_bytes()


def test_a_changed_bit_is_a_miss(folder, file):
    assert hit(folder) == 5
    content = bytearray(file.read_bytes())
    content[50_000] ^= 1
    file.write_bytes(content)
    assert hit(folder) == 0


def test_a_plain_file_cannot_stand_in_for_an_encrypted_one(folder, file):
    entry = files.read_entry(file)
    proof = files.checksum(bytes(entry.block_bytes)) * entry.blocks
    file.write_bytes(bytes(entry.size) + files.encode_trailer(entry, 0, proof))
    assert hit(folder) == 0


@pytest.mark.parametrize(("key", "problems"), [(KEY, 1), (OTHER_KEY, 0), ("", 0)])
def test_check_judges_only_what_its_key_opens(folder, file, monkeypatch, key, problems):
    file.write_bytes(bytes(16) + file.read_bytes()[16:])
    monkeypatch.setenv("KVKEEP_KEY", key)
    with Inspection(folder) as inspection:
        assert inspection.check(fix=True, advance=int).problems == problems
    assert file.exists() == (not problems)


def test_a_short_key_is_refused_and_not_shown():
    with pytest.raises(ValueError, match="openssl rand") as raised:
        kvkeep.Store(key="hunter2")
    assert "hunter2" not in str(raised.value)


def test_no_fork_falls_in_the_middle_of_a_cipher(folder, monkeypatch):
    guarded, cipher = [], encryption.Cipher
    monkeypatch.setattr(
        encryption, "Cipher", lambda *a: guarded.append(forks._inside) or cipher(*a)
    )
    with kvkeep.Store(folder, memory=0, key="k" * 32) as store:
        engine = Engine(store)
        assert engine.save(prompt(1, 1)) == engine.load(prompt(1, 1)) == 1
    assert guarded == [1, 1]
