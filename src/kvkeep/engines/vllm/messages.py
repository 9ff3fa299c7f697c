"""What the scheduler and the workers tell each other, inside vLLM's own messages.

Steps are numbered, and the numbers are the clock on which both sides date changes of weights.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from kvkeep.arrays import Ints, Mask
from kvkeep.identity.chain import Chain
from kvkeep.identity.model import Model
from kvkeep.layout.groups import Kind, Layout


class LayerGroup(NamedTuple):
    """One of vLLM's KV cache groups. Both sides derive it from vLLM's configuration."""

    index_in_vllm: int
    kind: Kind
    block_tokens: int
    layers: tuple[str, ...]
    """Those of this pipeline stage, which may be none."""
    replicated: bool


class Adapter(NamedTuple):
    """A LoRA adapter, and the content that the scheduler took it to have."""

    id: int
    name: str
    path: str
    reloaded: bool
    """vLLM reads it from `path` at every use."""
    digest: str


@dataclass
class Job:
    request: str
    chain: Chain
    tables: list[Ints]
    """One for each group."""
    adapter: Adapter | None
    since: int
    """The chain names the right KV only if no weights have changed after this step."""


@dataclass
class Load(Job):
    start: int


@dataclass
class Step:
    """From the scheduler to every worker."""

    number: int
    introduce: bool = False
    """Asks for each rank's `Shard`."""
    was_exposed: bool = False
    """The weights may have been written in place since the last introduction."""
    idle: bool = False
    """No request is running, so a worker delays nobody if it waits for a transfer."""
    lookups: dict[int, Chain] = field(default_factory=dict)
    remote_ranks: frozenset[int] = frozenset()
    """Those that answer `lookups`, because the scheduler cannot see their store."""
    loads: list[Load] = field(default_factory=list)
    saves: dict[int, Job] = field(default_factory=dict)
    following_ranks: frozenset[int] = frozenset()
    """Those that leave replicated groups to another rank of the same store."""


@dataclass(frozen=True)
class Shard:
    """What one rank holds, and where it keeps it."""

    model: Model
    layout: Layout
    place: tuple[str, str]
    weights: str
    """Stands for the weights now, as `model.weights` does for those at start-up."""


@dataclass
class Report:
    """From the workers to the scheduler."""

    shards: dict[int, Shard] = field(default_factory=dict)
    stored: list[tuple[int, int, list[Mask]]] = field(default_factory=list)
    """Answers to lookups: the lookup's number, the rank, and a mask for each group."""
    saved: list[int] = field(default_factory=list)
    """A save's number, once from each rank that no longer reads its blocks."""
    failed: list[str] = field(default_factory=list)
    """Requests whose load fell short."""
    weights_changed: bool = False

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def aggregate(self, other: "Report") -> "Report":
        return Report(
            self.shards | other.shards,
            self.stored + other.stored,
            self.saved + other.saved,
            self.failed + other.failed,
            self.weights_changed or other.weights_changed,
        )
