"""Settings: arguments first, then `KVKEEP_*` variables, then a TOML file."""

import difflib
import functools
import json
import logging
import os
import re
import tomllib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import humanfriendly
import platformdirs

from kvkeep.units import parse_age, parse_size

log = logging.getLogger("kvkeep")

_SHORTEST_KEY = 32
_PREFIX = "KVKEEP_"
_OTHER_VARIABLES = ("config", "api_key")
# Kubernetes sets these in every pod, for each Service whose name begins with kvkeep.
_SERVICE_LINK = re.compile(r"_(SERVICE_HOST|PORT)(_|$)")
# Each would be one odd name in the current folder.
_NOT_PATHS = {
    r"\w\w+://": "is a URL: give that as remote, and a folder of this machine here",
    r"[A-Za-z]:[\\/\b\t\n\f\r]|[~.\\]\\": "is a Windows path: write one like '/mnt/c/kvkeep'",
    r"\$": "begins with a variable, which is not expanded: write one like '~/kv'",
    r"['\"]": "has quotes as part of it: remove them",
}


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
        values: dict[str, Any] = {"dir": default_dir()}
        given = _from_file() | _from_variables()
        for name, value in arguments.items():
            _check_name(name, name)
            if value is not None:
                given[name] = name, value
        for name, (source, value) in given.items():
            try:
                values[name] = _PARSERS[name](value)
            except ValueError as error:
                raise ValueError(f"{source}: {error}") from None
        return cls(**values)


def default_dir() -> Path:
    return platformdirs.user_cache_path("kvkeep")


def as_typed(table: Mapping[str, Any]) -> dict[str, Any]:
    """A number in a file or in an engine's options is text that may lack its unit."""
    return {name: str(v) if type(v) in (int, float) else v for name, v in table.items()}


def refuse_slips(names: Iterable[str]) -> None:
    """For a table that kvkeep's settings share with another program's."""
    for name in names:
        if _slipped(name, _PARSERS):
            _check_name(name, name)


def _from_file() -> dict[str, tuple[str, object]]:
    """Each setting, with the words for its source."""
    named = os.environ.get("KVKEEP_CONFIG", "").strip()
    try:
        path = _folder(named) if named else platformdirs.user_config_path("kvkeep") / "config.toml"
    except ValueError as error:
        raise ValueError(f"KVKEEP_CONFIG: {error}") from None
    if not named and not os.path.isfile(path):
        return {}
    try:
        data = path.read_bytes()
        table = tomllib.loads(data.decode(json.detect_encoding(data)))  # PowerShell writes UTF-16
    except OSError as error:
        raise ValueError(f"cannot read the settings file {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"cannot read the settings file {path}: {error}. It is TOML in UTF-8, with lines like "
            'dir = "/data/kvkeep": quote text, and write paths with forward slashes'
        ) from None
    for name, value in table.items():
        if isinstance(value, dict):
            raise ValueError(f"[{name}] in {path}: settings go under no heading")
        _check_name(name.lower(), f"{name} in {path}")
    return {name.lower(): (f"{name} in {path}", value) for name, value in as_typed(table).items()}


def _from_variables() -> dict[str, tuple[str, object]]:
    given: dict[str, tuple[str, object]] = {}
    for variable in [name for name in os.environ if name.upper().startswith(_PREFIX)]:
        name, text = variable[len(_PREFIX) :].lower(), os.environ.get(variable, "").strip()
        if not text or _SERVICE_LINK.search(variable):
            continue
        if not variable.isupper() or name not in (*_PARSERS, *_OTHER_VARIABLES):
            _refuse_variable(variable, name)
        elif name in _PARSERS:
            given[name] = variable, text
    return given


@functools.cache  # so as to warn once
def _refuse_variable(variable: str, name: str) -> None:
    """One that resembles no setting may be the user's own, such as KVKEEP_VERSION."""
    if meant := _meant(name, (*_PARSERS, *_OTHER_VARIABLES)):
        raise ValueError(f"{variable} is not a setting: did you mean {_PREFIX}{meant.upper()}?")
    log.warning("kvkeep: %s is not a setting, and has no effect", variable)


def _check_name(name: str, source: str) -> None:
    if name not in _PARSERS:
        meant = _meant(name, _PARSERS)
        hint = f"did you mean {meant}?" if meant else f"there are {', '.join(_PARSERS)}"
        raise ValueError(f"{source} is not a setting: {hint}")


def _meant(typed: str, names: Collection[str]) -> str | None:
    """For a slip such as memroy, and for a guess such as mem, directory or max_disk_size."""
    words = [word for word in re.split(r"[\W_]", typed.lower()) if len(word) > 2]
    guessed = (n for word in words for n in names if n.startswith(word) or word.startswith(n))
    return _slipped(typed, names) or next(guessed, None)


def _slipped(typed: str, names: Collection[str]) -> str | None:
    return next(iter(difflib.get_close_matches(typed.lower(), names, cutoff=0.65)), None)


def _folder(value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or value == "":
        raise ValueError(f"{value!r} is not a path")
    for start, problem in _NOT_PATHS.items():
        if re.match(start, os.fsdecode(value)):
            raise ValueError(f"it {problem}")  # not quoted, as a URL may hold a password
    return Path(os.path.realpath(os.path.expanduser(value)))


def _policy(value: object) -> str:
    if (name := str(value).strip().lower()) not in ("default", "lru"):
        raise ValueError(f"{value!r} is not a policy: write default or lru")
    return name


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
    "memory": parse_size,
    "disk": parse_size,
    "remote": _remote,
    "key": _key,
    "policy": _policy,
    "write_limit": parse_size,
    "ttl": lambda value: parse_age(value) or None,
    "wait": _switch,
    "compress": _when,
    "disable": _switch,
}
