"""What lies in a store's folder."""

from pathlib import Path

import numpy as np

from kvkeep.arrays import as_keys
from kvkeep.tiers.entry import Entry, whole_pages
from kvkeep.tiers.format import codec, files
from kvkeep.tiers.format.encryption import Encryption
from kvkeep.tiers.format.seal import Seal
from kvkeep.tiers.records.folder import Folder
from kvkeep.tiers.records.pins import Pins
from tests.fuzz.target import target

KEYS = as_keys(bytes(range(64)))
ENTRY = Entry(b"n" * 16, b"t" * 16, b"p" * 16, 32, 4000, KEYS[:3].tobytes())
DATA = np.random.default_rng(0).integers(4, size=ENTRY.size, dtype=np.uint8)
SEALS = (Seal(), Encryption("k" * 32))
_SEALED = [(bytes(data), end) for data, end in (seal.prepare(ENTRY, DATA)() for seal in SEALS)]


def assert_usable(entry):
    """An index can record it."""
    assert Entry.from_label(entry.label()) == entry
    assert 0 < entry.size < 2**62
    assert 0 <= entry.depth < 2**62


@target(
    "tiers.entry",
    "tiers.format.files",
    "tiers.format.seal",
    "tiers.format.encryption",
    seeds=[end[:-8].rstrip(b"\0") for _, end in _SEALED],
)
def trailer(body):
    """Each gets a right checksum, or none would reach the parser. Blocks that pass are ours."""
    body = body.ljust(files.TRAILER_BYTES, b"\0")[: files.TRAILER_BYTES - 8]
    end = body + files.checksum(body)
    try:
        assert_usable(files.decode_trailer(end)[0])
    except ValueError:
        return
    for seal, (stored, _) in zip(SEALS, _SEALED, strict=True):
        data = np.frombuffer(stored, np.uint8).copy()
        try:
            proof = seal.proof(ENTRY, end)
        except ValueError:
            continue
        sound = seal.open(ENTRY, data, proof)
        assert np.array_equal(ENTRY.rows(data)[sound], ENTRY.rows(DATA)[sound])


@target(
    "tiers.format.codec",
    "tiers.format.seal",
    "tiers.format.encryption",
    seeds=[codec.compress(DATA, 1).tobytes()],
)
def compressed(stored):
    """Whatever the frames claim, nothing is written past the entry, and what passes is ours."""
    for seal, (_, end) in zip(SEALS, _SEALED, strict=True):
        size = min(whole_pages(len(stored) or 1), ENTRY.size)
        memory = np.frombuffer(bytearray(stored[:size].ljust(ENTRY.size + 64, b"\0")), np.uint8)
        data = memory[: ENTRY.size]
        sound = seal.open(ENTRY, data, seal.proof(ENTRY, end), size)
        assert np.array_equal(ENTRY.rows(data)[sound], ENTRY.rows(DATA)[sound])
        assert not memory[ENTRY.size :].any()


@target(
    "tiers.records.pins",
    seeds=[b'["org/model", 32, "a label", [[1, 4096], [-2, 4096]]]'],
    words=["NaN", "Infinity", "1e999", "null", "{}", "[" * 2000],
)
def pin_file(data):
    folder = Folder(Path.cwd())
    (folder.path / "pins").mkdir(parents=True, exist_ok=True)
    (folder.path / "pins/00.json").write_bytes(data)
    assert len(Pins(folder).all()) <= 1
    blocks = Pins(folder).blocks(1 << 20)
    assert sum(blocks.values()) <= 1 << 20
