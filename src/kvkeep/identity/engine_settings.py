"""Which of an engine's settings are in the key: all that are not known to leave KV alone.

So a setting that a later version adds can cost a hit, but never cause a wrong one.
"""

import fnmatch
import os
import re
from pathlib import Path

from kvkeep.identity.digest import digest

# In every engine and version: where processes run and meet, how long they wait, and credentials.
_WIRING = re.compile(
    r"(^|_)(ports?|host(name)?|addr(ess)?|ip|urls?|endpoints?|timeout|pod|namespace|pid"
    r"|(node|replica|instance|container|deployment|service)_(name|id|uid|index)"
    r"|(api|admin|access|auth|bearer|hf|hub)_(keys?|token)|secrets?|password|credentials?)(_|$)",
    re.IGNORECASE,
)
_LARGEST_NAMED_FILE = 16 << 20


class Incidental:
    """The settings that change KV by no more than rounding, or that the key has in another form."""

    def __init__(self, **sections: str) -> None:
        """For each section of the engine's settings, names with wildcards, and `#` comments."""
        self.patterns = {name: re.sub("#.*", "", text).split() for name, text in sections.items()}

    def has(self, section: str, name: str) -> bool:
        patterns = self.patterns.get(section, ())
        return bool(_WIRING.search(name)) or any(fnmatch.fnmatchcase(name, p) for p in patterns)

    def other_variables(self, *prefixes: str) -> dict[str, object]:
        """The engine's remaining environment variables, as digests: any might be a secret."""
        return {
            name: digest(with_content(value)).hex()
            for name, value in os.environ.items()
            for prefix in prefixes
            if name.startswith(prefix) and not self.has("variables", name.removeprefix(prefix))
        }


def with_content(value: object) -> object:
    """A setting that names a file, such as one of scales, stands for its content, in any folder."""
    if not isinstance(value, str) or value.isdigit():  # `2>1` leaves a log of that name
        return value
    if not (os.path.isfile(value) and os.access(value, os.R_OK)):
        return value
    if (status := (file := Path(value)).stat()).st_size > _LARGEST_NAMED_FILE:
        return [value, status.st_mtime_ns]
    return [file.name, digest(file.read_bytes()).hex()]
