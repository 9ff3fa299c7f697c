"""The simple front: a cache bound to an engine's paged memory, with one block table."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from kvkeep.arrays import Ints
from kvkeep.cache.cache import Cache
from kvkeep.cache.job import Blocks, block_table
from kvkeep.identity.chain import Chain, Salt, Tokens, token_count, token_ids
from kvkeep.layout.groups import Kind, Layout
from kvkeep.layout.pages import Layers, Pages, named_layers
from kvkeep.transfer.choice import mover_for


class BoundCache:
    """`blocks[i]` is the index along the block axis that holds tokens `i * block_tokens` onward.

    Only whole blocks count. Futures resolve only after the last access to the engine's memory.
    """

    def __init__(
        self,
        open_cache: Callable[[Layout], Cache],
        layers: Layers,
        block_tokens: int,
        block_axis: int,
        kinds: Mapping[Any, Kind],
    ) -> None:
        pages = _pages_by_kind(layers, block_axis, kinds)
        self._cache = open_cache([own.group(kind, block_tokens) for kind, own in pages.items()])
        self._movers = [mover_for(own) for own in pages.values()]
        self._last: tuple[object, Chain] | None = None

    def lookup(self, tokens: Tokens, salt: Salt = None) -> int:
        """The leading tokens that are stored."""
        return self._cache.lookup(self._chain(tokens, salt))

    def save(self, tokens: Tokens, blocks: Sequence[int] | Ints, salt: Salt = None) -> Future[int]:
        """Resolves to the tokens kept, at which point the blocks may be reused."""
        chain = self._chain(tokens, salt)
        return self._cache.save(chain, self._blocks(chain, blocks))

    def load(self, tokens: Tokens, blocks: Sequence[int] | Ints, salt: Salt = None) -> Future[int]:
        """Resolves to the leading tokens that were restored, in every layer."""
        chain = self._chain(tokens, salt)
        return self._cache.load(
            chain, self._blocks(chain, blocks), prompt_tokens=token_count(tokens), may_bypass=True
        )

    def prefetch(self, tokens: Tokens, salt: Salt = None) -> Future[int]:
        """Warms this machine for a prompt. Resolves to the leading tokens that it then has."""
        return self._cache.prefetch(self._chain(tokens, salt))

    def pin(self, tokens: Tokens, salt: Salt = None) -> int:
        """Keeps a prefix, now or once it is saved. Returns the leading tokens that are stored."""
        return self._cache.pin(self._chain(tokens, salt))

    def unpin(self, tokens: Tokens, salt: Salt = None) -> bool:
        """Says whether exactly this prefix was pinned."""
        return self._cache.unpin(self._chain(tokens, salt))

    def _chain(self, tokens: Tokens, salt: Salt) -> Chain:
        """Remembers the last, since a load or a save tends to follow its prompt's lookup."""
        ids = token_ids(tokens)
        prompt, last = (salt, ids.tobytes()), self._last
        if last is None or last[0] != prompt:
            last = self._last = prompt, Chain.from_tokens(ids, self._cache.block_tokens, salt=salt)
        return last[1]

    def _blocks(self, chain: Chain, blocks: Sequence[int] | Ints) -> list[Blocks]:
        table = block_table(blocks)[: len(chain)]
        if len(table) < len(chain):
            raise ValueError(
                f"{chain.tokens} tokens need {len(chain)} blocks, but blocks names {len(table)}: "
                "pass more blocks or fewer tokens"
            )
        if table.min(initial=0) < 0:
            raise ValueError(f"block {table.min()} does not exist: blocks count from 0")
        return [Blocks(mover, table) for mover in self._movers]


def _pages_by_kind(layers: Layers, block_axis: int, kinds: Mapping[Any, Kind]) -> dict[Kind, Pages]:
    named = named_layers(layers)
    for name, kind in kinds.items():
        if name not in named or not isinstance(kind, Kind):
            raise ValueError(f"kinds must map layers to a kvkeep.Kind, not {name!r} to {kind!r}")
    Pages(named, block_axis)  # one table addresses them all, so all must have the same blocks
    grouped: dict[Kind, dict[Any, Any]] = {}
    for name, layer in named.items():
        members = layer if isinstance(layer, tuple | list) else [layer]
        if any(member is not None for member in members):
            grouped.setdefault(kinds.get(name, Kind.full()), {})[name] = layer
    return {kind: Pages(own, block_axis) for kind, own in grouped.items()}
