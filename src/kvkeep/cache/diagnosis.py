"""Works out why a hit ended where it did, from keys alone."""

import numpy as np

from kvkeep.arrays import as_keys, leading
from kvkeep.cache.namespaces import Namespaces
from kvkeep.cache.runtime import Runtime
from kvkeep.identity.chain import Chain
from kvkeep.layout.groups import Kind, hit_step, longest_hit
from kvkeep.metrics.differences import differences
from kvkeep.metrics.events import Miss, Reason
from kvkeep.tiers.remote.tier import RemoteTier

_OTHERS_TRIED = 256  # the most recently opened namespaces
_BYPASSED = "is bypassed for now: loading from it was slower than recomputing"
_LOSSES = {
    Reason.EVICTED: "was stored, then evicted",
    Reason.EXPIRED: "was stored, but went unused for its time to live",
    Reason.WRITE_LIMIT: "was computed before, but the daily write limit kept it off the disk",
    Reason.DAMAGED: "was stored, but its file was damaged or deleted",
    Reason.TOO_SLOW: "may be stored, but a tier was too slow to serve it",
    Reason.DROPPED: "was computed before, but its save was dropped",
}


def diagnose(runtime: Runtime, own: Namespaces, chain: Chain, tokens: int, hit: int) -> Miss | None:
    """For a prompt of `tokens` whose first `hit` needed no computing. None if no more could hit."""
    step = hit_step(own.layout)
    chain = chain.head(max(tokens - 1, 0) // step * step)  # engines compute the last token
    if hit >= chain.tokens:
        return None
    runtime.report()
    with runtime.faults.tolerated("cannot read metrics"):
        return Miss(*_cause(runtime, own, chain, hit // step * step), start=hit)
    return Miss(Reason.NEVER_SEEN, "is not stored", hit)


def _cause(runtime: Runtime, own: Namespaces, chain: Chain, hit: int) -> tuple[Reason, str]:
    keys = own.keys(chain)
    present = [runtime.stored(group_keys) for group_keys in keys]
    firsts = [hit // group.block_tokens for group in own.layout]
    bypassed = runtime.pacer.bypassed(own.model)

    if longest_hit(own.layout, present, hit) > hit:
        if runtime.disk.name in bypassed:
            return Reason.TOO_SLOW, f"is stored, but the disk tier {_BYPASSED}"
        waiting = np.concatenate([k[first:] for k, first in zip(keys, firsts, strict=True)])
        if Reason.TOO_SLOW in runtime.journal.losses(waiting).values():
            return Reason.TOO_SLOW, _LOSSES[Reason.TOO_SLOW]
        return Reason.NOT_LOADED, "is stored, but arrived too late or was declined by the engine"

    if RemoteTier.name in bypassed:
        return Reason.TOO_SLOW, f"is not on this machine, and the remote {_BYPASSED}"

    # Snapshots have gaps by design, so it is the group that reaches furthest back that tells.
    lead = max(range(len(keys)), key=lambda index: own.layout[index].kind.reach or np.inf)
    size = own.layout[lead].block_tokens
    gap = firsts[lead] + leading(present[lead][firsts[lead] :])
    end = (gap + 1) * size if own.layout[lead].kind == Kind.full() else chain.tokens
    for group, group_keys, mask, first in zip(own.layout, keys, present, firsts, strict=True):
        span = slice(first, end // group.block_tokens)
        if losses := runtime.journal.losses(group_keys[span][~mask[span]]):
            reason = losses[min(losses)]
            return reason, _LOSSES[reason]
    if gap * size >= hit + hit_step(own.layout):
        detail = f"is stored to token {gap * size}, but with no window or state to go on from"
        return Reason.NO_SNAPSHOT, detail
    if unlike := _nearest_other(runtime, own, chain, (gap + 1) * size):
        return Reason.OTHER_IDENTITY, f"is stored under {unlike}"
    if runtime.remote and not runtime.remote.link.up:
        return Reason.TOO_SLOW, _LOSSES[Reason.TOO_SLOW]
    if gap and runtime.is_continued(keys[lead][gap - 1]):
        tokens = f"{gap * size} to {(gap + 1) * size - 1}"
        return Reason.DIVERGED, f"leaves a stored prompt in the block of tokens {tokens}"
    return Reason.NEVER_SEEN, "was never seen"


def _nearest_other(runtime: Runtime, own: Namespaces, chain: Chain, end: int) -> str:
    """How the likest identity that holds the block before token `end` differs from ours."""
    known = runtime.journal.models(_OTHERS_TRIED)
    others = [namespace for namespace in known if namespace not in own.ids]
    keys = chain.head(end).hashes[-1] ^ as_keys(b"".join(others))
    candidates: list[list[str]] = []
    for index in np.flatnonzero(runtime.stored(keys)):
        theirs = known[others[index]].description["identity"]
        names = differences(own.identity, theirs)
        if {"name", "weights"} <= set(names):
            continue  # simply another model, such as this one's draft
        candidates.append([f"{n} {theirs.get(n)!r} (here {own.identity.get(n)!r})" for n in names])
    nearest = min(candidates, key=len) if candidates else []
    return ", ".join(nearest)
