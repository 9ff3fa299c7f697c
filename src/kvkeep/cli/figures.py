"""A snapshot as `stats` and `top` give it: plain data first, then the same for people."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.console import Group, RenderableType

from kvkeep.cli.display import count, indented, line, nothing_stored, span, table
from kvkeep.metrics.series import REMOTE, Counter
from kvkeep.metrics.snapshot import Snapshot
from kvkeep.units import format_size

Figures = dict[str, Any]

_BY_MODEL = {
    "requests": Counter.PREFILLS,
    "prompt_tokens": Counter.PROMPT_TOKENS,
    "restored_tokens": Counter.RESTORED_TOKENS,
    "dropped_saves": Counter.DROPPED_SAVES,
}
_BY_REASON = {"requests": Counter.MISSES, "tokens": Counter.MISSED_TOKENS}
_BY_TIER = {
    "hit_tokens": Counter.HIT_TOKENS,
    "read_bytes": Counter.READ_BYTES,
    "written_bytes": Counter.WRITTEN_BYTES,
    "read_back_bytes": Counter.READ_BACK_BYTES,
    "evictions": Counter.EVICTIONS,
}


def figures(folder: Path, snapshot: Snapshot) -> Figures:
    faults = snapshot.values("kind")
    return {
        "dir": folder,
        "tiers": {
            tier: {"used_bytes": snapshot.used(tier=tier), "budget_bytes": budget}
            for tier, budget in snapshot.budgets.items()
        },
        "write_limit": snapshot.write_limit and snapshot.write_limit._asdict(),
        "models": {model: _model(snapshot, model) for model in snapshot.models},
        "faults": {kind: round(snapshot.total(Counter.FAULTS, kind=kind)) for kind in faults},
    }


def throughput(change: Snapshot, seconds: float, model: str) -> Figures:
    """What each of a model's counts gained a second."""

    def rates(counters: dict[str, Counter], **labels: str) -> Figures:
        return {n: change.total(c, model=model, **labels) / seconds for n, c in counters.items()}

    tiers = {tier: rates(_BY_TIER, tier=tier) for tier in change.tiers}
    return rates(_BY_MODEL) | {"tiers": tiers}


def view(store: Figures) -> RenderableType:
    if not (store["models"] or store["faults"]):
        return nothing_stored(store["dir"])
    fills = (
        f"{name} {format_size(tier['used_bytes'])} of {format_size(tier['budget_bytes'])}"
        for name, tier in store["tiers"].items()
    )
    parts: list[RenderableType] = [line(store["dir"], "bold"), line(", ".join(fills))]
    if limit := store["write_limit"]:
        parts.append(_limit_view(limit))
    for name, model in sorted(store["models"].items(), key=_busiest_first):
        parts += [line(), line(name, "bold"), indented(*_model_view(model))]
    if faults := store["faults"]:
        parts += [line(), table(["Fault", ">Times"], ((k, f"{n:,}") for k, n in faults.items()))]
    return Group(*parts)


def _limit_view(limit: Figures) -> RenderableType:
    text = f"write limit {format_size(limit['bytes_a_day'])} a day"
    if limit["binding"]:
        remedy = "only the entries likeliest to return reach the disk (KVKEEP_WRITE_LIMIT)"
        return line(f"{text}, binding: {remedy}", "yellow")
    return line(f"{text}, {limit['bytes_left'] / limit['bytes_a_day']:.0%} left")


def _model(snapshot: Snapshot, model: str) -> Figures:
    def totals(counters: dict[str, Counter], **labels: str) -> Figures:
        return {n: round(snapshot.total(c, model=model, **labels)) for n, c in counters.items()}

    is_timed = snapshot.total(Counter.COMPUTED_TOKENS, model=model) > 0
    misses = {reason: totals(_BY_REASON, reason=reason) for reason in snapshot.values("reason")}
    result: Figures = totals(_BY_MODEL) | {
        "hit_rate": snapshot.hit_rate(model),
        "saved_seconds": snapshot.total(Counter.SAVED_SECONDS, model=model) if is_timed else None,
        "bypassed": snapshot.bypassed.get(model, []),
        "misses": {reason: miss for reason, miss in misses.items() if miss["requests"]},
        "tiers": {
            tier: {"used_bytes": snapshot.used(model, tier)} | totals(_BY_TIER, tier=tier)
            for tier in snapshot.tiers
        },
    }
    if REMOTE in result["tiers"]:
        result["tiers"][REMOTE] |= {"used_bytes": None, "evictions": None}
    if length := snapshot.accept_length(model):
        result |= {"spec_accept_length": length, "spec_accept_rate": snapshot.accept_rate(model)}
    return result


def _busiest_first(item: tuple[str, Figures]) -> tuple[bool, int]:
    """Since `top` cuts off what does not fit on the screen."""
    _, model = item
    return not model.get("per_second", {}).get("requests"), -model["requests"]


def _model_view(model: Figures) -> Iterator[RenderableType]:
    for label, text in _headlines(model):
        yield line(f"{label:<13}", "dim") + line(text, "not dim")
    yield from (line(), _tier_table(model))
    if misses := sorted(model["misses"].items(), key=lambda item: -item[1]["tokens"]):
        rows = ((why, f"{miss['requests']:,}", f"{miss['tokens']:,}") for why, miss in misses)
        yield from (line(), table(["Miss reason", ">Requests", ">Tokens"], rows))


def _headlines(model: Figures) -> Iterator[tuple[str, str]]:
    if now := model.get("per_second"):
        restored = f"{now['restored_tokens']:,.0f} of {now['prompt_tokens']:,.0f}"
        yield "Now", f"{now['requests']:,.1f} requests/s, {restored} prompt tokens/s restored"
    if (rate := model["hit_rate"]) is None:
        yield "Hit rate", "no requests yet"
    else:
        tokens = f"{model['restored_tokens']:,} of {model['prompt_tokens']:,} prompt tokens"
        yield "Hit rate", f"{rate:.1%} ({tokens}, {count(model['requests'], 'request')})"
    saved = model["saved_seconds"]
    yield "Time saved", "unknown until a prefill is timed" if saved is None else span(saved)
    if length := model.get("spec_accept_length"):
        accepted = f"{model['spec_accept_rate'] or 0:.1%} of draft tokens accepted"
        yield "Speculation", f"{length:.2f} tokens a step, {accepted}"
    if (disk := model["tiers"].get("disk")) and (written := disk["written_bytes"]):
        share = min(disk["read_back_bytes"] / written, 1)
        yield "Read back", f"{share:.1%} of the {format_size(written)} written to disk"
    if bypassed := model["bypassed"]:
        yield "Bypassed", f"{' and '.join(bypassed)}, for now: slower than recomputing"
    if dropped := model["dropped_saves"]:
        yield "Dropped", count(dropped, "save")


def _tier_table(model: Figures) -> RenderableType:
    now, rows = model.get("per_second"), []
    for name, tier in model["tiers"].items():
        moved, unit = (now["tiers"][name], "/s") if now else (tier, "")
        traffic = (format_size(round(moved[key])) + unit for key in ("read_bytes", "written_bytes"))
        used = "-" if name == REMOTE else format_size(tier["used_bytes"])
        evictions = "-" if name == REMOTE else f"{tier['evictions']:,}"
        rows.append((name, used, f"{tier['hit_tokens']:,}", *traffic, evictions))
    return table(["Tier", ">Stored", ">Hit tokens", ">Read", ">Written", ">Evictions"], rows)
