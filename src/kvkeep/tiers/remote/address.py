"""A remote's URL, which may hold secrets and is therefore never shown whole."""

import re
from collections.abc import Callable
from functools import partial
from typing import TypeVar
from urllib.parse import parse_qsl, unquote, urlsplit

from kvkeep.units import LONGEST_TIME, parse_seconds, parse_size

T = TypeVar("T", int, float)

_ESCAPE = "percent-encode any of / ? # @ [ ] in a password"


class Address:
    def __init__(self, url: str) -> None:
        """Raises ValueError."""
        try:
            parts = urlsplit(url)
            self.port = parts.port
        except ValueError:  # its text quotes the URL
            raise ValueError(f"the URL's host or port is malformed: {_ESCAPE}") from None
        if not url.lower().startswith(f"{parts.scheme}://"):
            raise ValueError("write a URL such as redis://host:6379, s3://bucket or file:///folder")
        # The rest of a password would pass for a path or an option, and be shown.
        if "#" in url or (parts.netloc and "@" in parts.path + parts.query):
            raise ValueError(f"the URL is ambiguous: {_ESCAPE}")
        self.scheme, self.host, self.path = parts.scheme, parts.hostname, unquote(parts.path)
        self.user, self.password = unquote(parts.username or ""), unquote(parts.password or "")
        if re.search(r"[\ud800-\udfff]", self.user + self.password):  # an encoder would quote them
            raise ValueError("the user and the password must be UTF-8")
        if "\0" in f"{self.host}{self.path}{unquote(parts.query)}":
            raise ValueError("the URL holds a NUL character")
        self.options = dict(parse_qsl(parts.query, keep_blank_values=True))
        """Each is removed by the code that uses it."""
        self._shown = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    def __repr__(self) -> str:
        return self._shown

    def seconds(self, option: str, default: str, most: str = LONGEST_TIME) -> float:
        return self._take(option, default, partial(parse_seconds, most=most))

    def size(self, option: str, default: str) -> int:
        return self._take(option, default, parse_size)

    def refuse_other_options(self, known: str) -> None:
        if self.options:
            raise ValueError(f"{min(self.options)} is not an option: {self.scheme} takes {known}")

    def _take(self, option: str, default: str, parse: Callable[[str], T]) -> T:
        try:
            value = parse(self.options.pop(option, default))
        except ValueError as error:
            raise ValueError(f"{option}: {error}") from None
        if not value:
            raise ValueError(f"{option} must be above zero, such as {option}={default}")
        return value
