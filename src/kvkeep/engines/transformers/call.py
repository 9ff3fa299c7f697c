"""One call of `generate`. Its first forward pass is cut down to what the store lacks."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

from kvkeep.engines.transformers.arguments import Arguments
from kvkeep.engines.transformers.identity.model import name_of
from kvkeep.engines.transformers.keeper import Binding, Keeper
from kvkeep.engines.transformers.layers import check_cache
from kvkeep.engines.transformers.meter import Meter
from kvkeep.engines.transformers.prompts import (
    BLOCK_TOKENS,
    CACHE_ARGUMENTS,
    Inputs,
    Prompts,
    cache_of,
    cut,
)
from kvkeep.engines.transformers.recording import Recording, Save
from kvkeep.engines.transformers.restoring import restore
from kvkeep.engines.transformers.reuse import Reuse, UncacheableError

# Recurrent state cannot be rewound, so a hit ends at a snapshot: these, then every interval.
_FIRST_SNAPSHOTS = (64, 128, 256)
_SNAPSHOT_INTERVAL = 512

# The model's hooks also see other threads' calls, and those that this one makes for its drafts.
_running: ContextVar["Call | None"] = ContextVar("kvkeep_call", default=None)


class Call:
    def __init__(
        self, keeper: Keeper, report: Callable[[Reuse], None], arguments: Arguments
    ) -> None:
        self._keeper, self._report, self._arguments = keeper, report, arguments
        self._drafts, self._pad = arguments.drafts, arguments.pad
        # Figures go by name, and a draft's must not pass for its target's.
        target = _running.get() if self._drafts else None
        silent = target is not None and name_of(target._keeper.model) == name_of(keeper.model)
        self._meter = Meter(keeper, arguments, silent)
        self._started = self._weights_read = False
        self._cache: Any = None
        self._recording: Recording | None = None

    def run(self, generate: Callable[..., Any]) -> Any:
        model, running, output = self._keeper.model, _running.set(self), None
        try:
            with (
                model.register_forward_pre_hook(self._before_forward, with_kwargs=True),
                model.register_forward_hook(self._after_forward),
            ):
                output = generate(*self._arguments.args, **self._arguments.kwargs)
            if self._started:
                self._meter.finish(getattr(output, "sequences", output))
            else:
                self._run_uncached("the call runs its own decoding loop")
        finally:
            _running.reset(running)
            self._finish(output)
        return output

    # torch leaves out `inputs` when another thread's hook is removed while it calls them.
    def _before_forward(
        self, _: object, args: tuple[Any, ...], inputs: Inputs | None = None
    ) -> Any:
        if _running.get() is not self or inputs is None:
            return None
        self._meter.before_pass(inputs)
        cache = cache_of(inputs)
        if not self._started:
            self._started = True
            return args, self._first_pass(inputs, cache)
        if self._recording and cache is self._cache:
            self._recording.step(self._pad)
            self._recording.feed(inputs["input_ids"])
        return None

    def _after_forward(self, *_: object) -> None:
        if _running.get() is self:
            self._meter.after_pass()
            self._weights_read = False  # the caller's code runs between passes

    def _run_uncached(self, reason: str) -> None:
        self._report(Reuse(reason=reason))
        self._meter.uncacheable(reason)

    def _first_pass(self, inputs: Inputs, cache: Any) -> Inputs:
        if self._drafts and getattr(cache, "_is_user_defined", False):
            return inputs  # a later round of drafts, which goes on from the first round's cache
        try:
            prompts = self._read_prompts(inputs, cache)
            binding, done = self._restore(prompts, cache, inputs["input_ids"].shape[1])
        except UncacheableError as reason:
            self._run_uncached(str(reason))
            return inputs

        tokens, traits = inputs["input_ids"], binding.traits
        self._report(Reuse(prompts.count(prompts.columns), prompts.count(done)))
        self._meter.restored(binding.kept, prompts, done)
        self._cache = cache
        self._recording = Recording(
            traits.groups,
            prompts,
            cache,
            partial(self._save, binding),
            self._drafts,
        )
        self._recording.feed(tokens[:, :done])
        for stop in _snapshots(done, prompts.columns) if traits.recurrent else ():
            self._keeper.model.forward(**cut(inputs, done, stop))
            self._recording.feed(tokens[:, done:stop])
            self._recording.snapshot()
            done = stop
        self._recording.feed(tokens[:, done:])
        return cut(inputs, done, tokens.shape[1]) if done else inputs

    def _restore(self, prompts: Prompts, cache: Any, room: int) -> tuple[Binding, int]:
        """Weights can be written silently, so a hit is used only once all have been read."""
        while True:
            binding = self._keeper.bind()
            binding.check(prompts, cache)
            self._keeper.await_saves(prompts)
            confirm = partial(self._keeper.confirm, binding)
            done = restore(binding.kept, binding.traits.groups, prompts, cache, room, confirm)
            if done is not None:
                return binding, done

    def _save(self, binding: Binding, saves: list[Save]) -> list[Future[int]]:
        """Nor is KV published before that."""
        if not saves:
            return []
        thorough, self._weights_read = not self._weights_read, True
        return self._keeper.save(binding, saves, thorough=thorough)

    def _read_prompts(self, inputs: Inputs, cache: Any) -> Prompts:
        if self._keeper.model.config.is_encoder_decoder:
            raise UncacheableError("the model is not a decoder of tokens alone")
        for name in (*CACHE_ARGUMENTS, "custom_generate"):
            if self._arguments.kwargs.get(name) is not None:
                raise UncacheableError(f"the call brings its own {name}")
        for name in ("prefill_chunk_size", "output_attentions", "output_hidden_states"):
            if self._arguments.setting(name):
                raise UncacheableError(f"the call has {name}")
        check_cache(cache)
        if any(getattr(layer, "keys", None) is not None for layer in cache.layers):
            raise UncacheableError("the call starts from a learned prefix")
        given = self._arguments.tokens
        if given is None or inputs.get("input_ids") is None:
            raise UncacheableError("the call has no input_ids, or has inputs_embeds")
        return Prompts.read(inputs, given.shape[-1])

    def _finish(self, output: Any) -> None:
        """`output` is None after an exception, and the prompts are saved if they were computed."""
        recording, self._recording, self._cache = self._recording, None, None
        if not recording:
            return
        sequences = getattr(output, "sequences", output)
        try:
            returned = sequences.cpu().numpy() if isinstance(sequences, torch.Tensor) else None
            saves = recording.finish(returned, self._pad)
        finally:
            recording.release()
        if sequences is not output:  # the caller gets the cache, and may write to it
            wait(saves)


def _snapshots(start: int, columns: int) -> list[int]:
    last = (columns - 1) // BLOCK_TOKENS * BLOCK_TOKENS
    stops = {*_FIRST_SNAPSHOTS, *range(0, last, _SNAPSHOT_INTERVAL), last}
    return sorted(stop for stop in stops if start < stop <= last)
