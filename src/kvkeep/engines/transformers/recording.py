"""Follows which tokens a call's cache holds, and saves its KV before Transformers discards it."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any

import numpy as np
import torch

from kvkeep.arrays import Ints, leading
from kvkeep.cache.job import Blocks
from kvkeep.engines.transformers.layers import Layers, Tensors
from kvkeep.engines.transformers.prompts import BLOCK_TOKENS, Prompts
from kvkeep.identity.chain import Chain

_WINDOW_INTERVAL = 128  # generated tokens between saves of what has left the window

Save = tuple[Chain, list[Blocks | None]]
Submit = Callable[[list[Save]], list[Future[int]]]


class Recording:
    """Attention layers replace their tensors at every step, so saves read them where they lie.

    Full layers are saved when the call ends: an earlier save would keep a second copy alive.
    Recurrent layers update in place, so their states are copied.
    """

    def __init__(
        self, groups: Sequence[Layers], prompts: Prompts, cache: Any, submit: Submit, drafts: bool
    ) -> None:
        """With `drafts`, all that the call generates may yet be rejected."""
        self._groups, self._prompts, self._cache, self._submit = groups, prompts, cache, submit
        self._drafts = drafts
        self._fed = torch.empty((len(prompts.pads), 0), dtype=torch.long, device="cpu")
        self._saves: list[Future[int]] = []
        self._windows_saved = 0
        self._states: dict[int, tuple[Ints, Tensors]] = {}
        """For each row, its tokens and recurrent state at the last end of a block."""

        # Assisted decoding records the past and trims it by itself.
        sliding = [layer for layer in cache.layers if getattr(layer, "is_sliding", False)]
        self._recorded = [layer for layer in sliding if not layer.record_past]
        for layer in self._recorded:
            layer.record_past = True
        cache.crop, cache.reorder_cache = self._crop, self._reorder

    @property
    def columns(self) -> int:
        return self._fed.shape[1]

    def feed(self, tokens: torch.Tensor) -> None:
        """Notes tokens that the cache holds, or will after the coming forward pass."""
        self._fed = torch.cat([self._fed.to(tokens.device), tokens], dim=1)

    def snapshot(self) -> None:
        """Saves the recurrent state during prefill, at the end of a block."""
        wait(self._saves)  # so that one copy is alive at a time
        self._states = {}
        self._copy_states(pad=None)
        self._save_states(list(self._states))

    def step(self, pad: int | None) -> None:
        """Called between forward passes."""
        if self._recorded and (
            not self._windows_saved or self.columns >= self._windows_saved + _WINDOW_INTERVAL
        ):
            self._save_windows(self.columns)
            for layer in self._recorded:
                keep = layer.sliding_window + BLOCK_TOKENS
                layer.keys, layer.values = layer.keys[:, :, -keep:], layer.values[:, :, -keep:]
        self._copy_states(pad)

    def finish(self, sequences: Ints | None, pad: int | None) -> list[Future[int]]:
        """Saves the prompts and what the cache holds of the returned `sequences`."""
        fed, prompt = self._tokens(), self._prompts.columns
        ends = dict.fromkeys(range(len(fed)), prompt)
        if sequences is not None and not self._drafts:
            self._copy_states(pad)
            for sequence in sequences:
                # Finished rows go on with padding, and the best beam may have left the cache.
                padding = leading(sequence[prompt:][::-1] == pad)
                answer = sequence[: min(len(sequence) - padding, self.columns)]
                shared = [leading(tokens[: len(answer)] == answer) for tokens in fed]
                row = int(np.argmax(shared))
                ends[row] = max(ends[row], shared[row])
            self._save_states(
                [
                    row
                    for row, (tokens, _) in self._states.items()
                    if (sequences[:, : len(tokens)] == tokens).all(axis=1).any()
                ]
            )
        attention = [layers for layers in self._groups if not layers.recurrent]
        if sequences is None:  # a pass may have stopped anywhere, but full layers only ever grow
            attention = [g for g in attention if not g.window and g.begun(self._cache)]
        self._save_attention(attention, ends)
        return self._saves

    def release(self) -> None:
        """Leaves the cache as Transformers would have."""
        del self._cache.crop, self._cache.reorder_cache
        for layer in self._recorded:
            if layer.is_initialized and layer.record_past:  # on MPS, `generate` has done all this
                layer.crop(0)
            layer.record_past = False

    def _crop(self, tokens: int) -> None:
        """Drops rejected drafts, and with them all that has left the windows."""
        columns = min(tokens, self.columns) if tokens > 0 else self.columns + int(tokens)
        if columns // BLOCK_TOKENS > self._windows_saved // BLOCK_TOKENS:
            self._save_windows(columns)
        type(self._cache).crop(self._cache, tokens)
        self._fed = self._fed[:, :columns]

    def _reorder(self, beams: torch.Tensor) -> None:
        type(self._cache).reorder_cache(self._cache, beams)
        self._fed = self._fed[beams.to(self._fed.device)]

    def _tokens(self) -> Ints:
        return self._fed.cpu().numpy()

    def _save_windows(self, columns: int) -> None:
        self._windows_saved = columns
        if windows := [layers for layers in self._groups if layers.window]:
            end = min(columns, self._prompts.columns) if self._drafts else columns
            self._save_attention(windows, dict.fromkeys(range(len(self._fed)), end))

    def _save_attention(self, chosen: list[Layers], ends: dict[int, int]) -> None:
        fed, pads, saves = self._tokens(), self._prompts.pads, []
        tensors = {layers: layers.read(self._cache) for layers in chosen}
        offsets = {layers: layers.first_column(self._cache) for layers in chosen}
        distinct = {(pads[row], fed[row, :end].tobytes()): row for row, end in ends.items()}
        for row in distinct.values():
            chain = self._prompts.chain(row, fed[row, : ends[row]])
            blocks = [
                layers.blocks(tensors[layers], row, offsets[layers] - pads[row], chain.tokens)
                if layers in tensors
                else None
                for layers in self._groups
            ]
            if any(blocks):
                saves.append((chain, blocks))
        self._saves += self._submit(saves)

    def _copy_states(self, pad: int | None) -> None:
        recurrent = next((layers for layers in self._groups if layers.recurrent), None)
        if not recurrent or self.columns % BLOCK_TOKENS:
            return
        fed, states = self._tokens(), recurrent.read(self._cache)
        for row in {tokens.tobytes(): row for row, tokens in enumerate(fed)}.values():
            if self.columns <= self._prompts.columns or fed[row, -1] != pad:
                self._states[row] = (
                    fed[row],
                    {
                        place: state[row : row + 1].clone(memory_format=torch.contiguous_format)
                        for place, state in states.items()
                    },
                )

    def _save_states(self, rows: list[int]) -> None:
        saves = []
        for row in rows:
            tokens, state = self._states.pop(row)
            blocks = [
                layers.blocks(state, 0, 0, len(tokens)) if layers.recurrent else None
                for layers in self._groups
            ]
            saves.append((self._prompts.chain(row, tokens), blocks))
        self._saves += self._submit(saves)
