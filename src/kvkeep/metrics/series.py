"""Every counter that a store keeps."""

import math
from enum import Enum


class Counter(Enum):
    """Its meaning, then its labels. It is exported as `kvkeep_<name>_total`."""

    PREFILLS = "Requests seen", "model"
    PROMPT_TOKENS = "Tokens in those requests' prompts", "model"
    RESTORED_TOKENS = "Prompt tokens that were restored instead of computed", "model"
    MISSES = "Requests whose hit ended early", "model", "reason"
    MISSED_TOKENS = "Prompt tokens past the end of such hits", "model", "reason"
    COMPUTED_TOKENS = "Prompt tokens whose computation was timed", "model"
    COMPUTE_SECONDS = "Time spent computing those tokens", "model"
    SAVED_SECONDS = "Restored tokens times the mean time to compute one", "model"
    SPEC_STEPS = "Verification steps of speculative decoding", "model"
    SPEC_PROPOSED_TOKENS = "Draft tokens proposed", "model"
    SPEC_ACCEPTED_TOKENS = "Draft tokens accepted, without bonus tokens", "model"
    HIT_TOKENS = "Tokens loaded, by the tier that served them", "model", "tier"
    READ_BYTES = "Bytes loaded from a tier", "model", "tier"
    WRITTEN_BYTES = "Bytes stored in a tier", "model", "tier"
    READ_BACK_BYTES = "Bytes written to the disk that were read at least once", "model", "tier"
    EVICTIONS = "Entries evicted", "model", "tier"
    DROPPED_SAVES = "Saves that did not reach every tier", "model"
    FAULTS = "Faults that were turned into misses", "kind"
    # Together these are the histogram `kvkeep_transfer_seconds`.
    TRANSFERS = "Transfers, by the bound of their time", "model", "operation", "tier", "le"
    TRANSFER_SECONDS = "Time from a transfer's start to its end", "model", "operation", "tier"

    def __init__(self, meaning: str, *labels: str) -> None:
        self.meaning, self.labels = meaning, labels


TRANSFER_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, math.inf)
UNNAMED = "unnamed"
REMOTE = "remote"
"""The tier that machines share, so that no store knows what it holds or evicts."""
