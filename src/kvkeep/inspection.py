"""A look at a store from outside: what the commands are built on."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import NamedTuple, Self

from kvkeep.arrays import FAMILY_BYTES, Mask
from kvkeep.cache import pinning
from kvkeep.cache.clearing import clear
from kvkeep.cache.diagnosis import diagnose
from kvkeep.cache.job import Lane
from kvkeep.cache.namespaces import Namespaces
from kvkeep.cache.runtime import Runtime
from kvkeep.faults import Faults
from kvkeep.identity.chain import Chain, Salt
from kvkeep.identity.sglang_keys import sglang_chain
from kvkeep.layout.groups import Kind, longest_hit
from kvkeep.metrics.events import Miss
from kvkeep.metrics.recorder import Recorder
from kvkeep.metrics.series import UNNAMED
from kvkeep.metrics.snapshot import Snapshot, Usage, WriteLimit
from kvkeep.settings import Settings
from kvkeep.tiers.disk.check import Findings, check
from kvkeep.tiers.records.database import DamagedDatabaseError
from kvkeep.tiers.records.folder import Folder
from kvkeep.tiers.records.journal import Request
from kvkeep.tiers.records.pins import Pin
from kvkeep.tiers.remote.names import Shelf
from kvkeep.tiers.remote.tier import RemoteTier


class Explanation(NamedTuple):
    identity: dict[str, object]
    hit_tokens: int | None
    """None where it cannot be known: see `is_sglang`."""
    miss: Miss | None


class Inspection:
    """Creates no store, and changes no budget. Close it soon, as it keeps the memory tier alive.

    Unlike a `Store`, it raises OSError when the store cannot be read or changed.
    """

    def __init__(
        self,
        dir: str | os.PathLike[str] | None = None,  # noqa: A002
        *,
        local: bool = False,
    ) -> None:
        """A `local` one leaves the remote out."""
        settings = Settings.resolve(dir=dir, remote="" if local else None)
        settings = replace(settings, memory=None, disk=None, disable=False)
        self.dir, self._settings = settings.dir, settings
        self._runtime = Runtime(replace(settings, remote=None), visiting=True)

    @property
    def has_remote(self) -> bool:
        return self._settings.remote is not None

    @property
    def has_store(self) -> bool:
        return Folder(self.dir).path.exists()

    def snapshot(self) -> Snapshot:
        self._runtime.settle()  # opening may have found the ledger damaged
        with suppress(DamagedDatabaseError):
            return self._snapshot()
        self._runtime.settle()  # the ledger is being rebuilt
        return self._snapshot()

    def models(self) -> list[str]:
        """Every model that has opened the store, whether or not it holds anything now."""
        return sorted({known.name for known in self._runtime.journal.models().values()})

    def requests(self, most: int) -> list[Request]:
        """The latest first."""
        return self._runtime.journal.requests(most)

    def explain(self, model: str, tokens: Sequence[int], salt: Salt = None) -> list[Explanation]:
        """Where the hit on a prompt ends, under each identity of `model`."""
        explanations, count, but_last = [], len(tokens), max(len(tokens) - 1, 0)
        self._runtime.pacer.refresh()
        for own in self._identities(model):
            if is_sglang(own.identity):
                explanations.append(Explanation(own.identity, None, None))
                continue
            chain = Chain.from_tokens(tokens, own.block_tokens, salt=salt)
            # Engines compute the last token, and only full attention can step back by one.
            if any(group.kind != Kind.full() for group in own.layout):
                chain = chain.head(but_last)
            hit = longest_hit(own.layout, self._stored(model, own, chain))
            miss = diagnose(self._runtime, own, chain, count, hit)
            explanations.append(Explanation(own.identity, min(hit, but_last), miss))
        return explanations

    def pins(self, model: str | None = None) -> list[Pin]:
        return [pin for pin in self._runtime.pins.all() if model in (None, pin.model)]

    def pin(self, model: str, tokens: Sequence[int], salt: Salt, label: str) -> tuple[int, int]:
        """Returns the tokens pinned and stored.

        It pins for every shard of each engine's latest identity, and of any that holds the prefix.
        """
        candidates, holders = [], set()
        latest: dict[str, bytes] = {}
        for own in self._identities(model):
            chain_of = sglang_chain if is_sglang(own.identity) else Chain.from_tokens
            chain = chain_of(tokens, own.block_tokens, salt=salt)
            hit = longest_hit(own.layout, list(map(self._runtime.stored, own.keys(chain))))
            family = own.ids[0][:FAMILY_BYTES]
            candidates.append((family, own, chain))
            latest.setdefault(str(own.identity.get("config.engine")).partition(" ")[0], family)
            if 0 < hit == chain.tokens:
                holders.add(family)
        return max(
            (chain.tokens, pinning.pin(self._runtime, own, chain, label))
            for family, own, chain in candidates
            if family in holders or family in latest.values()
        )

    def unpin(self, id_: str) -> bool:
        return pinning.unpin(self._runtime, id_)

    def clear(
        self, model: str | None = None, salt: Salt = None, unused_for: float | None = None
    ) -> dict[str, int]:
        """Removes the entries that meet every condition given. Returns the bytes freed by tier."""
        try:
            with_the_remote = Runtime(self._settings, visiting=True)
        except ValueError as error:  # a remote that refuses must not keep KV on this machine too
            freed = clear(self._runtime, model, salt, unused_for)
            if unused_for is None:
                raise OSError(f"this machine is cleared, but not the {error}") from None
        else:
            with closing(with_the_remote):
                freed = clear(with_the_remote, model, salt, unused_for)
        self._runtime.disk.require_open()
        return freed

    def without_tenants(self) -> list[str]:
        """The models with entries that no salt selects."""
        return sorted(
            {u.model for u in self.snapshot().usage if u.entries and is_sglang(u.identity)}
        )

    def check(self, *, fix: bool, advance: Callable[[int], object]) -> Findings:
        self._runtime.flush()  # waits for a lost ledger to be rebuilt
        self._runtime.disk.require_open()
        disk = self._runtime.disk
        return check(disk, fix=fix, advance=advance) if disk else Findings()

    def disk_bytes(self) -> int:
        """How much `check` will read, as far as the ledger can tell."""
        with suppress(DamagedDatabaseError):
            return sum(size for _, _, size in self._runtime.disk.usage())
        return 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._runtime.close()

    def _snapshot(self) -> Snapshot:
        known, usage = self._runtime.journal.models(), []
        tiers = [tier for tier in (self._runtime.memory, self._runtime.disk) if tier]
        for tier in tiers:
            for namespace, entries, size in tier.usage():
                name, description = known.get(namespace, (UNNAMED, {"identity": {}}))
                name = name.encode(errors="backslashreplace").decode()  # as counters spell it
                usage.append(Usage(name, description["identity"], tier.name, entries, size))
        budgets = {tier.name: tier.budget for tier in tiers}
        limit = None
        if (left := self._runtime.disk.allowance()) and left.limit:
            limit = WriteLimit(left.limit, round(left.limit - left.spent), left.binding)
        self._runtime.pacer.refresh()
        bypassed = {k.name: self._runtime.pacer.bypassed(k.name) for k in known.values()}
        return Snapshot(self._runtime.journal.counters(), tuple(usage), budgets, limit, bypassed)

    def _stored(self, model: str, own: Namespaces, chain: Chain) -> list[Mask]:
        """For each group, which blocks some tier holds."""
        keys = own.keys(chain)
        bypassed = self._runtime.pacer.bypassed(model)
        masks = [self._runtime.stored(group_keys, bypassed) for group_keys in keys]
        if not self._settings.remote or RemoteTier.name in bypassed:
            return masks
        shelves = (Shelf(model, id_, chain.tenant) for id_ in own.ids)
        lanes = map(Lane.of, own.layout, shelves, keys, [None] * len(keys))
        searches = [lane.search(~mask) for lane, mask in zip(lanes, masks, strict=True)]
        uncounted = Faults(Recorder())  # this is no request
        with closing(RemoteTier(self._settings.remote, self._runtime.seal, uncounted)) as remote:
            remote.find(searches)
        return [mask | search.found for mask, search in zip(masks, searches, strict=True)]

    def _identities(self, model: str) -> list[Namespaces]:
        """The most recently opened first."""
        known = (k for k in self._runtime.journal.models().values() if k.name == model)
        identities = (Namespaces.described(k.description) for k in known)
        return list({own.ids: own for own in identities}.values())


def is_sglang(identity: Mapping[str, object]) -> bool:
    """SGLang makes its own keys, which tell nothing of tokens or tenants."""
    return str(identity.get("config.engine")).startswith("sglang")


def snapshot_of(dir: str | os.PathLike[str] | None = None) -> Snapshot:  # noqa: A002
    with Inspection(dir) as inspection:
        return inspection.snapshot()
