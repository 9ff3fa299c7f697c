"""Pins a prefix in each local tier that has room for it."""

import numpy as np

from kvkeep.arrays import as_keys
from kvkeep.cache.namespaces import Namespaces
from kvkeep.cache.runtime import Runtime
from kvkeep.identity.chain import Chain
from kvkeep.layout.groups import longest_hit
from kvkeep.tiers.records.pins import MOST_PINNED, Pin, Sizes
from kvkeep.units import format_size

_ID_BYTES = 6


def pin(runtime: Runtime, own: Namespaces, chain: Chain, label: str = "") -> int:
    """Returns the leading tokens that are held already. Raises OSError and ValueError."""
    if not len(chain):
        raise ValueError(f"a pin needs a whole block: give at least {chain.block_tokens} tokens")
    keys, blocks = own.keys(chain), Sizes()
    for group, group_keys in zip(own.layout, keys, strict=True):
        # A window's or a state's earlier blocks are held if they are there, but they seldom are.
        needed = np.arange(len(group_keys)) >= group.needed(chain.tokens).start
        sizes = needed * group.block_bytes
        blocks.update(zip(group_keys[:, 0].tolist(), sizes.tolist(), strict=True))
    if tier := max(filter(None, runtime.tiers), key=lambda tier: tier.budget, default=None):
        total = sum((runtime.pins.blocks(tier.budget) | blocks).values())
        if total > tier.budget * MOST_PINNED:
            raise ValueError(
                f"another {format_size(sum(blocks.values()))} would pin over {MOST_PINNED:.0%} of "
                f"the {tier.name} tier: unpin something, or raise KVKEEP_{tier.name.upper()}"
            )
    runtime.pins.add(Pin(pin_id(own, chain), own.model, chain.tokens, label), blocks)
    _apply(runtime)
    return longest_hit(own.layout, list(map(runtime.stored, keys)))


def unpin(runtime: Runtime, id_: str) -> bool:
    """Says whether there was such a pin. Raises OSError."""
    found = runtime.pins.remove(id_)
    _apply(runtime)
    return found


def _apply(runtime: Runtime) -> None:
    runtime.settle()
    for tier in runtime.tiers:
        tier.repin(runtime.pins)


def pin_id(own: Namespaces, chain: Chain) -> str:
    return (chain.hashes[-1:] ^ as_keys(own.ids[0])).tobytes()[:_ID_BYTES].hex()
