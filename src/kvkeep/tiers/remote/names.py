"""The names of what a remote holds. They begin with what `clear` selects by."""

import hashlib
import re
from collections.abc import Collection
from dataclasses import dataclass

from kvkeep.arrays import KEY_BYTES, Keys
from kvkeep.tiers.entry import Slot
from kvkeep.tiers.format.files import VERSION

ROOT = f"kvkeep-v{VERSION}"
_NAME = re.compile(ROOT + r"/(\w{16})/(\w{16})/(\w{16})/\w\w/\w+\.(kv(:\d+)?|post|\w+\.tmp)")


@dataclass(frozen=True)
class Shelf:
    """Where one tenant's entries of one namespace lie."""

    model: str
    namespace: bytes
    tenant: bytes

    def signposts(self, keys: Keys) -> list[str]:
        folder, text, step = self._folder(), keys.tobytes().hex(), 2 * KEY_BYTES
        starts = range(0, len(text), step)
        return [f"{folder}/{text[i : i + 2]}/{text[i + 2 : i + step]}.post" for i in starts]

    def entry(self, slot: Slot) -> str:
        return f"{self._folder()}/{slot.id & 0xFF:02x}/{slot.id:016x}.kv"

    def _folder(self) -> str:
        return f"{folder_of(self.model)}/{_short(self.namespace)}/{_short(self.tenant)}"


def folder_of(model: str) -> str:
    return f"{ROOT}/{_short(hashlib.sha256(model.encode(errors='replace')).digest())}"


def selects(name: str, namespaces: Collection[bytes] | None, tenant: bytes | None) -> bool:
    """Whether kvkeep wrote `name`, in one of the `namespaces` and for the `tenant`, if given."""
    found = _NAME.fullmatch(name)
    return bool(
        found
        and (namespaces is None or found[2] in map(_short, namespaces))
        and (tenant is None or found[3] == _short(tenant))
    )


def _short(digest: bytes) -> str:
    return digest[:8].hex()
