"""Notices that a running SGLang gets other weights, of which it tells no storage back end.

Every update reaches the scheduler as a request, and every flush of SGLang's own cache resets its
controller. Those two calls are watched.
"""

import functools
import logging
import os
import re
import secrets
import traceback
from collections.abc import Callable
from typing import Any

from sglang.srt.managers.cache_controller import HiCacheController
from sglang.srt.runtime_context import get_exec
from sglang.utils import TypeBasedDispatcher

from kvkeep.engines.hooks import wrap

log = logging.getLogger("kvkeep")

_BRINGS_KV = re.compile(r"(Batch)?Tokenized\w+ReqInput|ContinueGenerationReqInput")
# Any other request counts as an update, so one that SGLang adds cannot cause a wrong hit.
_LEAVES_WEIGHTS = re.compile(
    r"""(Abort | (Pause|Continue)Generation | (Open|Close)Session | FlushCache | SlowDown | Shutdown
    | (Batch)?Tokenized\w+ | Get\w+ | \w*HiCache\w* | \w+ExternalCorp\w+ | Profile | FreezeGC
    | ConfigureLogging | SetInternalState | ExpertDistribution | PdRoleSwitch | Block
    | (Init|Destroy)Weights\w*Group\w* | SendWeights\w+ | ResumeMemoryOccupation
    | UpdateWeightVersion                 # which is in the key
    | (Load|Unload)LoRAAdapter\w*         # each load gets an id of its own, which is in page keys
    | ScaleElasticEP | ElasticScaleUpdate # as is the number of expert ranks
    | EncoderDispatchError | TokenizerWorkerRegistration | PauseContinueBroadcast
    )Req(Input)?""",
    re.VERBOSE,
)


class Updates:
    """Changed by the scheduler's thread alone. Other threads read `epoch`."""

    def __init__(self, *, missed_some: bool) -> None:
        # The ranks of one launch share an id, so that all still read the KV that one of them wrote.
        self.run = os.environ.get("SGLANG_RUN_ID") or secrets.token_hex(16)
        self._count = int(missed_some)
        self._holds_kv = missed_some
        self.epoch: int | None = self._count
        """0 for the weights as loaded. None while SGLang holds KV that earlier weights computed:
        it would write that, and all that it computes on top, under the same keys as the new."""

    def dispatch(self, dispatch: Callable[..., object], dispatcher: object, request: Any) -> object:
        if _BRINGS_KV.fullmatch(type(request).__name__):
            self._holds_kv = True
        if not _changes_weights(request):
            return dispatch(dispatcher, request)
        self._count += 1
        self.epoch = None if self._holds_kv else self._count
        reply = dispatch(dispatcher, request)
        if not getattr(reply, "success", True):
            self.run = secrets.token_hex(16)  # what the weights now are, no other rank knows
        if self.epoch is None:
            log.warning("kvkeep: the weights may have changed: storage rests until /flush_cache")
        return reply

    def flush(self, reset: Callable[[object], None], controller: object) -> None:
        reset(controller)  # which ends SGLang's threads, and empties their queues
        self._holds_kv = False
        self.epoch = self._count


@functools.cache
def watch() -> Updates:
    """SGLang calls this at start-up, as a plugin, so that a later attach has missed nothing."""
    dispatching = TypeBasedDispatcher.__call__.__code__
    serving = any(frame.f_code is dispatching for frame, _ in traceback.walk_stack(None))
    updates = Updates(missed_some=serving)
    wrap(TypeBasedDispatcher, ["__call__"], updates.dispatch)
    wrap(HiCacheController, ["reset"], updates.flush)
    return updates


def _changes_weights(request: Any) -> bool:
    match type(request).__name__:
        case "ReleaseMemoryOccupationReqInput":
            released = not request.tags or "weights" in request.tags
            return released and not get_exec().features.enable_weights_cpu_backup
        case "CheckWeightsReqInput":
            return request.action not in ("checksum", "snapshot", "compare")
        case "RpcReqInput":  # calls any method of the scheduler
            return request.method not in ("save_remote_model", "save_sharded_model")
        case name:  # replies pass through dispatchers too
            return name.endswith(("Req", "ReqInput")) and not _LEAVES_WEIGHTS.fullmatch(name)
