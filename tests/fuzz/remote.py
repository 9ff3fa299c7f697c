"""What comes from a remote. No target connects to one."""

import io
from pathlib import PurePosixPath

import numpy as np
import xxhash

from kvkeep.arrays import KEY_BYTES
from kvkeep.tiers.entry import PAGE, Slot
from kvkeep.tiers.remote import names, signposts, valkey
from kvkeep.tiers.remote.search import Search
from tests.fuzz.stored import ENTRY, KEYS, assert_usable
from tests.fuzz.target import target

SHELF = names.Shelf("org/model", ENTRY.namespace, ENTRY.tenant)
SLOT = Slot(7, 0, ENTRY)
VALUE = b"a value"


@target(
    "tiers.entry",
    "tiers.remote.signposts",
    "tiers.remote.search",
    seeds=[signposts._encode([SLOT, Slot(8, 0, ENTRY, PAGE)])[8:]],
)
def signpost(body):
    """Whatever it says, each hit names the blocks that were asked for, once."""
    assert not signposts.decode(bytes(8) + body, set())
    for keys in (KEYS, KEYS[1:], KEYS[:2], KEYS[:0]):
        search = Search(SHELF, keys, ENTRY.block_bytes, np.ones(len(keys), bool), None)
        for slot in signposts.decode(xxhash.xxh3_64_digest(body) + body, set()):
            assert_usable(slot.entry)
            assert slot.size in range(PAGE, slot.entry.size + 1, PAGE)
            assert names.selects(SHELF.entry(slot), None, None)
            search.learn(slot)
        for slot, row, at, length in search.hits:
            assert length > 0
            assert slot.entry.block_bytes == ENTRY.block_bytes
            held = slot.entry.keys[row * KEY_BYTES : (row + length) * KEY_BYTES]
            assert held == keys[at : at + length].tobytes()
        assert sum(hit.length for hit in search.hits) == search.found.sum()


@target(
    "tiers.remote.names",
    "tiers.remote.valkey",
    seeds=[name.encode() for name in (SHELF.entry(SLOT), *SHELF.signposts(KEYS[:1]))],
    words=["/../", ".tmp", ":0", "}", "\n", "é"],
)
def listed_name(data):
    """What `clear` and the budget would delete is kvkeep's own, under that very name."""
    name = data.decode(errors="replace")
    if names.selects(name, None, None):
        path = PurePosixPath(name)
        assert (path.parts[0], len(path.parts), str(path)) == (names.ROOT, 6, name)
        assert ".." not in path.parts
        assert valkey._key(name)[1:].replace("}", "") == name


@target(
    "tiers.remote.valkey",
    seeds=[b"$7\r\n%s\r\n" % VALUE, b"$-1\r\n", b"-MOVED 1 127.0.0.1:1\r\n"],
)
def redis_reply(data):
    value = np.zeros(len(VALUE), np.uint8)
    try:
        is_whole = valkey._receive(io.BufferedReader(io.BytesIO(data)), value)
    except ConnectionError as error:
        assert str(error).isprintable()  # it goes to the log
    else:
        assert is_whole == data.startswith(b"$7\r\n%s\r\n" % value.tobytes())
