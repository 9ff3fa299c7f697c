"""Reports one call's prefill and speculative decoding to the store, each as an event of its own."""

import time

import torch

from kvkeep.cache.cache import Cache
from kvkeep.engines.transformers.arguments import Arguments
from kvkeep.engines.transformers.keeper import Keeper
from kvkeep.engines.transformers.prompts import Inputs, Prompts
from kvkeep.engines.transformers.speculation import Speculation
from kvkeep.metrics.events import Compute, Event, Miss, Prefill, Reason


class Meter:
    def __init__(self, keeper: Keeper, arguments: Arguments, silent: bool) -> None:
        self._keeper, self._arguments, self._silent = keeper, arguments, silent
        self._computing: tuple[int, float] | None = None
        """The prompt tokens that are being computed, and since when."""
        self._speculation: Speculation | None = None
        if arguments.verifies and (tokens := arguments.tokens) is not None:
            self._speculation = Speculation(tokens.shape[-1])

    def uncacheable(self, why: str) -> None:
        for tokens in self._arguments.prompt_lengths():
            self._record(Prefill(tokens, 0, Miss(Reason.UNCACHEABLE, why)))

    def restored(self, kept: Cache, prompts: Prompts, columns: int) -> None:
        for row in () if self._silent else prompts.distinct_rows():
            chain, pad = prompts.chain(row, prompts.tokens[row]), prompts.pads[row]
            kept.record_prefill(chain, prompts.columns - pad, max(columns - pad, 0))
        tokens = prompts.count(prompts.columns) - prompts.count(columns)
        self._computing = tokens, time.perf_counter()

    def before_pass(self, inputs: Inputs) -> None:
        if inputs.get("input_ids") is None:  # embeddings or a decoder's ids, of another length
            self._speculation = None
        if self._speculation:
            self._speculation.count(inputs)

    def after_pass(self) -> None:
        if self._computing:
            (tokens, since), self._computing = self._computing, None
            if (device := self._keeper.model.device).type != "cpu":
                # For this stream's work alone: other threads may be using the device.
                torch.accelerator.current_stream(device).record_event().synchronize()
            self._record(Compute(tokens, time.perf_counter() - since))

    def finish(self, sequences: torch.Tensor) -> None:
        if self._speculation:
            self._record(self._speculation.result(sequences.shape[-1]))

    def _record(self, event: Event) -> None:
        if not self._silent:
            self._keeper.record(event)
