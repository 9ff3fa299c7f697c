"""Sizes and times, as people type and read them."""

import re

import humanfriendly

LONGEST_TIME = "100y"
"""In nanoseconds, as the kernel and the indexes count, it still fits in 64 bits."""

_NUMBER = r"[0-9]{1,20}(?:\.[0-9]{1,20})?"
_SIZE = re.compile(rf"({_NUMBER})\s*([kmgtp]i?)?(?:b|bytes?)?")
_TIME = re.compile(rf"{_NUMBER}\s*[a-z]*")
_SIZES, _LEAST_BARE_SIZE = range(4096, 2**62), 1_000_000


def parse_size(value: object) -> int:
    """Bytes: none, or enough to hold something. Raises ValueError."""
    # The library would take any word for the unit of its first letter, and "Gi" for "GB".
    typed = _SIZE.fullmatch(str(value).strip().lower())
    size: int = humanfriendly.parse_size(f"{typed[1]} {typed[2] or ''}b") if typed else -1
    if not (typed and float(typed[1]) == 0) and size not in _SIZES:
        raise ValueError(f"{value!r} is not a usable size: write one like '20GiB'")
    # Other caches count in GB, and a budget that is too small by mistake evicts everything.
    if isinstance(value, str) and value.strip()[-1].isdigit() and 0 < size < _LEAST_BARE_SIZE:
        raise ValueError(f"{value!r} has no unit, so it would be bytes: write one like '20GiB'")
    return size


def format_size(size: int) -> str:
    return str(humanfriendly.format_size(size, binary=True))


def parse_age(value: object) -> float:
    """Seconds after which entries go, where one who meant days or a month would lose them all."""
    seconds = parse_seconds(value)
    if isinstance(value, str) and seconds and value.strip()[-1] in "0123456789M":
        raise ValueError(f"{value!r} is not clear as an age: write one like '30m', '12h' or '7d'")
    return seconds


def parse_seconds(value: object, most: str = LONGEST_TIME) -> float:
    """Raises ValueError."""
    problem = ValueError(f"{value!r} is not a usable time: write one like '30s', up to '{most}'")
    if not _TIME.fullmatch(text := str(value).strip().lower()):
        raise problem
    try:
        seconds: float = humanfriendly.parse_timespan(text)
    except humanfriendly.InvalidTimespan:
        raise problem from None
    if seconds > humanfriendly.parse_timespan(most):
        raise problem
    return seconds
