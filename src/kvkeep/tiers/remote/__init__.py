"""The remote tier: storage that many machines share. docs/remotes.md describes its layout.

These names are what another package needs to add a kind of storage: see docs/extending.md.
"""

from kvkeep.tiers.remote.address import Address
from kvkeep.tiers.remote.backend import Backend, Listed, RefusedError

__all__ = ["Address", "Backend", "Listed", "RefusedError"]
