"""Verifies every entry on disk, and the ledger."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from kvkeep.tiers.disk.tier import DiskTier
from kvkeep.tiers.entry import Slot
from kvkeep.tiers.format import files
from kvkeep.tiers.format.seal import Seal
from kvkeep.tiers.memory.staging import Staging

_BUFFER_BYTES = 16 << 20


@dataclass
class Findings:
    entries: int = 0
    bytes: int = 0
    unverified: int = 0
    """Further entries, which need another key or a later release."""
    damaged: list[Path] = field(default_factory=list)
    missing: list[Path] = field(default_factory=list)
    """In the ledger, but not on disk."""
    unlisted: list[Path] = field(default_factory=list)
    """On disk, but not in the ledger."""
    ledger: str | None = None
    """What is wrong with the ledger itself."""

    @property
    def problems(self) -> int:
        return len(self.damaged) + len(self.missing) + len(self.unlisted) + bool(self.ledger)


def check(disk: DiskTier, *, fix: bool, advance: Callable[[int], object]) -> Findings:
    """Safe beside running engines. `advance` is told the size of each entry that was read."""
    findings = Findings(ledger=disk.ledger_problem())
    if findings.ledger:
        if not fix:
            return findings
        disk.rebuild(from_scratch=True)

    for id_, name in disk.folder.scan():
        # An engine may evict the file between these steps, or have named it a moment ago.
        path = Path(name)
        if not disk.surviving([id_]) and files.is_later_format(path) is False:
            findings.unlisted.append(path)
    if fix and findings.unlisted:
        disk.rebuild(from_scratch=False)

    staging = Staging(_BUFFER_BYTES)
    for slot in disk.slots():
        path = Path(disk.folder.file(slot.id))
        advance(slot.size)
        if (sound := _is_sound(path, slot, staging, disk.seal)) is None:
            findings.unverified += 1
            continue
        findings.entries += 1
        findings.bytes += slot.size
        if not sound and disk.surviving([slot.id], settled=True):
            (findings.damaged if path.exists() else findings.missing).append(path)
            if fix:
                disk.discard(slot)
    if fix and findings.problems and disk.ledger_problem():  # the damage was in its rows
        disk.rebuild(from_scratch=True)
    return findings


def _is_sound(path: Path, slot: Slot, staging: Staging, own: Seal) -> bool | None:
    """None where nothing here can tell."""
    data, give_back = staging.take(slot.entry.size, timeout=0)
    try:
        trailer = files.read_file(path, data[: slot.size])
        _, flags, _ = files.decode_trailer(trailer)
        seal = own if flags & files.ENCRYPTED else Seal()
        return bool(seal.open(slot.entry, data, seal.proof(slot.entry, trailer), slot.size).all())
    except (OSError, ValueError) as error:
        is_foreign = isinstance(error, files.ForeignFileError) or files.is_later_format(path)
        return None if is_foreign else False
    finally:
        give_back()
