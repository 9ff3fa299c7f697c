"""Removes a model's or a tenant's entries from every tier."""

import time

from kvkeep.cache.runtime import Runtime
from kvkeep.identity.chain import Salt, tenant_of
from kvkeep.tiers.entry import Selection


def clear(
    runtime: Runtime, model: str | None = None, salt: Salt = None, unused_for: float | None = None
) -> dict[str, int]:
    """Removes the entries that meet every condition given. Returns the bytes freed by tier."""
    namespaces = None
    if model is not None:
        runtime.report()
        namespaces = [id_ for id_, known in runtime.journal.models().items() if known.name == model]
    tenant = None if salt is None else tenant_of(salt)
    before = None if unused_for is None else max(time.time_ns() - int(unused_for * 1e9), 0)
    return runtime.clear(Selection(namespaces, tenant, before), model)
