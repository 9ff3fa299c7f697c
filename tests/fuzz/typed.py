"""What people type and save."""

import json
import os
import threading
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from kvkeep.settings import Settings
from kvkeep.simulator.logs import read_log
from kvkeep.simulator.replay import hit_rates
from kvkeep.tiers.remote import shared_folder, valkey  # noqa: F401 - loaded, so as to be covered
from kvkeep.tiers.remote.address import Address
from kvkeep.tiers.remote.backend import backend_for
from tests.fuzz.target import target

SETTINGS = """dir = "~/cache"
memory = "1.5 GiB"
disk = 20_000_000
remote = "redis://127.0.0.1"
ttl = "12h"
write_limit = "2T"
policy = "lru"
wait = true
"""
NUMBERS = ["nan", "inf", "1e999", "-1", "0", ".5", "²", "٣", "true", "null", "[" * 2000]
SECRET = "hunter2"


@target(
    "settings",
    "units",
    seeds=[SETTINGS.encode(), SETTINGS.replace("\n", "\r\n").encode("utf-16")],
    words=[*NUMBERS, "[kvkeep]\n", "key", "\\u0000", "\\", "'", "{a=1}", "2027-01-01", "~x/"],
)
def settings_file(data):
    Path("kvkeep.toml").write_bytes(data)
    with patch.dict(os.environ, KVKEEP_CONFIG="kvkeep.toml"):
        try:
            settings = Settings.resolve()
        except ValueError as error:
            assert "kvkeep.toml" in str(error)
        else:
            _assert_usable(settings)


@target(
    "settings", "units", seeds=[b"20GB", b"1.5 tib", b"12h", b"yes", b"~/x", b"lru"], words=NUMBERS
)
def setting(data):
    for name in Settings.__dataclass_fields__:
        try:
            settings = Settings.resolve(**{name: os.fsdecode(data)})
        except ValueError as error:
            assert str(error).startswith(f"{name}: ")
        else:
            _assert_usable(settings)


@target(
    "settings",
    "units",
    "tiers.remote",
    seeds=[b"127.0.0.1:6379/1?timeout=1.5s&expire=2h", b"[::1]", b"/folder?budget=1GiB"],
    words=[*NUMBERS, "%00", "%ff", "&ssl_ca_certs=", "years"],
)
def remote_url(data):
    """A back end does no I/O until it is told to connect, and none is."""
    for start in (f"redis://:{SECRET}@", f"rediss://user:{SECRET}@", "file://"):
        try:
            address = Address(start + os.fsdecode(data))
            timeout = address.seconds("timeout", "2s")
            backend = backend_for(address, timeout)
        except ValueError as error:
            assert SECRET not in str(error)
        else:
            assert SECRET not in repr(address)
            assert "\0" not in f"{address.host}{address.path}"
            assert 0 < timeout < threading.TIMEOUT_MAX
            assert backend.budget is None or 4096 <= backend.budget < 2**63


@target(
    "simulator.logs",
    seeds=[
        b'{"hash_ids": [1, "b"], "input_length": 1024}\r\n{"hash_ids": [1], "input_length": 5}',
        b'\xef\xbb\xbf{"body": {"prompt": "some words", "cache_salt": "a"}}\n\n{"prompt": "some"}',
    ],
    words=[*NUMBERS, "NaN", "Infinity", "{}"],
)
def request_log(data):
    with suppress(_RefusedError):
        trace = _read(data.splitlines())
        assert sum(map(len, trace.requests)) * trace.block_tokens <= trace.prompt_tokens
        assert 0 <= hit_rates(trace, "lru", [1024], lambda *_: None)[0] <= 1


class _RefusedError(Exception):
    pass


def _read(lines):
    try:
        return read_log(lines, lambda request: json.dumps(request.get("prompt")).encode() * 4)
    except ValueError as error:
        assert str(error).startswith(("line ", "it holds no"))
        raise _RefusedError from None


def _assert_usable(settings):
    for size in (settings.memory, settings.disk, settings.write_limit):
        assert size in (None, 0) or 4096 <= size < 2**63
    assert settings.ttl is None or 0 < settings.ttl < threading.TIMEOUT_MAX
    assert settings.dir.is_absolute()
