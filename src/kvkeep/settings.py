"""Settings: arguments first, then `KVKEEP_*` variables, then a TOML file."""

import difflib
import os
import re
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import humanfriendly
import platformdirs

_SMALLEST_BUDGET = 4096
_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?)\s*([kmgtp]i?)?(?:b|bytes?)?")
_SHORTEST_KEY = 32


@dataclass(frozen=True)
class Settings:
    dir: Path
    memory: int | None = None
    """Bytes. None leaves the budget to the tier, and 0 turns the tier off."""
    disk: int | None = None
    remote: str | None = field(default=None, repr=False)
    """A URL, which may hold a password."""
    key: str | None = field(default=None, repr=False)
    policy: str = "default"
    write_limit: int | None = None
    """Bytes a day. None stands for the size of the drive, and 0 for no limit."""
    ttl: float | None = None
    """Seconds after its last use at which an entry goes."""
    wait: bool = False
    """Whether to load even when recomputing would be quicker."""
    compress: bool | None = None
    """None leaves it to each tier, which does where that makes it faster."""
    disable: bool = False

    @classmethod
    def resolve(cls, **arguments: object) -> "Settings":
        """Raises ValueError, naming the source, for a setting that cannot be used."""
        values: dict[str, Any] = {"dir": platformdirs.user_cache_path("kvkeep")}
        path, from_file = _read_file()
        given = {name: (f"{name} in {path}", value) for name, value in from_file.items()}
        for name in _PARSERS:
            variable = f"KVKEEP_{name.upper()}"
            if text := os.environ.get(variable, "").strip():
                given[name] = (variable, text)
        given |= {name: (name, value) for name, value in arguments.items() if value is not None}
        for name, (source, value) in given.items():
            if name not in _PARSERS:
                nearest = difflib.get_close_matches(name, _PARSERS, n=1, cutoff=0)[0]
                raise ValueError(f"{source} is not a setting: did you mean {nearest}?")
            try:
                values[name] = _PARSERS[name](value)
            except ValueError as error:
                raise ValueError(f"{source}: {error}") from None
        return cls(**values)


def format_size(size: int) -> str:
    return str(humanfriendly.format_size(size, binary=True))


def _read_file() -> tuple[Path, dict[str, object]]:
    named = os.environ.get("KVKEEP_CONFIG", "").strip()
    path = _folder(named) if named else platformdirs.user_config_path("kvkeep") / "config.toml"
    if not named and not os.path.isfile(path):
        return path, {}
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read the settings file {path} as UTF-8 TOML: {error}") from None
    return path, {name.lower(): value for name, value in table.items()}


def _folder(value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or value == "":
        raise ValueError(f"{value!r} is not a path")
    return Path(os.path.expanduser(value)).resolve()


def _size(value: object) -> int:
    # The library would take any word for the unit of its first letter, and "Gi" for "GB".
    typed = _SIZE.fullmatch(str(value).strip().lower())
    size: int = humanfriendly.parse_size(f"{typed[1]} {typed[2] or ''}b") if typed else -1
    if not (typed and float(typed[1]) == 0) and not _SMALLEST_BUDGET <= size < 2**62:
        raise ValueError(f"{value!r} is not a usable size: write one like '20GiB', or 0 for off")
    return size


def _policy(value: object) -> str:
    if (name := str(value).strip().lower()) not in ("default", "lru"):
        raise ValueError(f"{value!r} is not a policy: write default or lru")
    return name


def _span(value: object) -> float | None:
    try:
        seconds: float = humanfriendly.parse_timespan(str(value))
    except humanfriendly.InvalidTimespan:
        raise ValueError(f"{value!r} is not a time: write one like '12h', or 0 for off") from None
    return seconds or None


def _switch(value: object) -> bool:
    try:
        return bool(humanfriendly.coerce_boolean(str(value)))
    except ValueError:
        raise ValueError(f"{value!r} is neither on nor off: write 1 or 0") from None


def _when(value: object) -> bool | None:
    words, word = {"auto": None, "always": True, "never": False}, str(value).strip().lower()
    try:
        return words[word] if word in words else _switch(value)
    except ValueError:
        raise ValueError(f"{value!r} is not a choice: write auto, always or never") from None


def _remote(value: object) -> str | None:
    if not isinstance(value, str):
        raise ValueError(f"a URL must be a string, not {type(value).__name__}")
    return value.strip() or None


def _key(value: object) -> str:
    if not isinstance(value, str) or len(value.strip()) < _SHORTEST_KEY:
        raise ValueError(
            f"a key is text of at least {_SHORTEST_KEY} random characters: "
            "make one with `openssl rand -hex 32`"
        )
    return value.strip()


_PARSERS: dict[str, Callable[[object], object]] = {
    "dir": _folder,
    "memory": _size,
    "disk": _size,
    "remote": _remote,
    "key": _key,
    "policy": _policy,
    "write_limit": _size,
    "ttl": _span,
    "wait": _switch,
    "compress": _when,
    "disable": _switch,
}
