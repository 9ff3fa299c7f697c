"""Transformers: `generate` restores the longest stored prefix, and saves what it computes."""

from kvkeep.extras import needing

with needing("kvkeep[transformers]"):
    from kvkeep.engines.transformers.attachment import Attachment, attach
    from kvkeep.engines.transformers.reuse import Reuse

__all__ = ["Attachment", "Reuse", "attach"]
