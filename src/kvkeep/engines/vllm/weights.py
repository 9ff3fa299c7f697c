"""Keeps track of which weights a worker computes with.

vLLM tells a connector nothing when weights or adapters are replaced, and a reset of the caches is
up to the user. So the methods that replace them are wrapped.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from kvkeep.engines.hooks import wrap
from kvkeep.engines.vllm.messages import Adapter
from kvkeep.identity.checkpoint import checkpoint_digest
from kvkeep.identity.digest import digest
from kvkeep.identity.live_weights import tensors_digest
from kvkeep.identity.model import private_weights

_UPDATES = ("update_weights", "finish_weight_update", "reset_weights", "update_config")


class Weights:
    def __init__(
        self,
        worker: Any,
        at_start: str,
        files_digest: Callable[[float], str | None],
        next_step: Callable[[], int],
    ) -> None:
        """`files_digest` stands for the model's files, if they are older than the given time."""
        self._models = [m for m in (worker.get_model(), worker.get_draft_model()) if m is not None]
        self._files_digest, self._next_step = files_digest, next_step
        self._at_start = self._digest = at_start
        self._checksum_at_start = self._checksum = _digest_of(self._models)
        self._updated = False
        self.changed_at = 0
        """The first step that ran with the present weights."""
        wrap(worker, ["reload_weights"], self._reload)
        wrap(worker, _UPDATES, self._update)
        for model in self._models:  # trainers call this one directly
            wrap(model, ["load_weights"], self._update)

    def fingerprint(self, step: int, *, was_exposed: bool) -> str:
        """Stands for the present weights. Those that no files stand for get a name of their own.

        `was_exposed` says that they may have been written in place, so every byte is read.
        """
        if self._updated or was_exposed:
            checksum = _digest_of(self._models)
            if not self._updated and (checksum is None or checksum != self._checksum):
                self._digest, self.changed_at = private_weights(), step
            if self._digest == self._at_start and checksum != self._checksum_at_start:
                self._digest = private_weights()
            self._checksum, self._updated = checksum, False
        return self._digest

    def _update(self, method: Callable[..., object], *args: object, **kwargs: object) -> object:
        self._digest, self.changed_at, self._updated = private_weights(), self._next_step(), True
        return method(*args, **kwargs)

    def _reload(
        self,
        method: Callable[..., object],
        weights_iterator: object = None,
        *args: object,
        **kwargs: object,
    ) -> object:
        before, started = self._digest, time.time()
        result = self._update(method, weights_iterator, *args, **kwargs)
        if weights_iterator is None and (files := self._files_digest(started)):
            # Other files may hold only some of the tensors, and leave the rest as they were.
            self._digest = files if files == self._at_start else digest(before, files).hex()
        return result


class Adapters:
    """The content of LoRA adapters as they were loaded, whatever their files hold by now."""

    def __init__(self, manager: Any, memo_dir: Path, next_step: Callable[[], int]) -> None:
        self._manager, self._memo_dir, self._next_step = manager, memo_dir, next_step
        self._digests: dict[object, str] = {}
        self._changed_at: dict[object, int] = {}
        wrap(manager, ["_load_adapter"], self._load)

    def unchanged(self, adapter: Adapter, since: int, *, computed: bool) -> bool:
        """Whether KV that was `computed` since that step, or is about to be, is this content's."""
        resident = adapter.id in self._manager.list_adapters() and not adapter.reloaded
        actual = self._digests.get(adapter.id) if computed or resident else adapter.digest
        names = self._note(adapter.id, adapter.name, adapter.path, actual)
        return actual == adapter.digest and all(self._changed_at[name] <= since for name in names)

    def _load(self, method: Callable[[Any], object], request: Any) -> object:
        started = time.time()
        loaded = method(request)
        content = checkpoint_digest(request.path, None, self._memo_dir, unchanged_since=started)
        self._note(request.lora_int_id, request.lora_name, request.path, content)
        return loaded

    def _note(self, id_: int, name: str, path: str, content: str | None) -> list[object]:
        # A worker knows an adapter by its id, and vLLM's prefix cache by its name and path.
        names: list[object] = [id_, (name, path)]
        for known_as in names:
            if known_as not in self._digests:
                self._changed_at[known_as] = 0
            elif self._digests[known_as] != content:
                self._changed_at[known_as] = self._next_step()
            self._digests[known_as] = content or private_weights()
        return names


def _digest_of(models: list[torch.nn.Module]) -> str | None:
    """Of every byte of the parameters. None if one hides its bytes."""
    tensors = [parameter.data for model in models for parameter in model.parameters()]
    if any(type(tensor) is not torch.Tensor or tensor.is_meta for tensor in tensors):
        return None
    # In the order of their memory, which takes no copy.
    flat = (t.permute(sorted(range(t.ndim), key=t.stride, reverse=True)) for t in tensors)
    return tensors_digest({str(index): tensor for index, tensor in enumerate(flat)})
