"""Transformers: after `attach`, `generate` restores the longest stored prefix and saves the rest."""

from kvkeep.engines.transformers.attachment import Attachment, attach
from kvkeep.engines.transformers.reuse import Reuse

__all__ = ["Attachment", "Reuse", "attach"]
