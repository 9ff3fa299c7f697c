"""A few tokens through the model, to learn its KV layout and prove that it can resume from it."""

import inspect
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers
from packaging.version import Version
from transformers import DynamicCache

from kvkeep.engines.transformers.layers import Layers, Place, check_cache, groups_of
from kvkeep.engines.transformers.prompts import CACHE_ARGUMENTS
from kvkeep.engines.transformers.reuse import UncacheableError

_HEAD, _WHOLE = 6, 8  # tokens
_WINDOW_MASKS = {"create_sliding_window_causal_mask", "create_chunked_causal_mask"}


class Limit(NamedTuple):
    """From this length on, KV depends on more than the tokens before it."""

    tokens: float
    cause: str


@dataclass(frozen=True)
class Traits:
    groups: list[Layers]
    limit: Limit
    takes_padding: bool

    @property
    def recurrent(self) -> bool:
        return any(layers.recurrent for layers in self.groups)


@torch.no_grad()
def probe(model: Any) -> Traits:
    """Compares one pass with a pass that resumes from the tensors that kvkeep would store."""
    config = model.config.get_text_config(decoder=True)
    _check_config(model, config)
    vocabulary = model.get_input_embeddings().weight.shape[0]
    tokens = torch.arange(1, _WHOLE + 1, device=model.device)[None] * (vocabulary // (2 * _WHOLE))
    head, whole = DynamicCache(config=config), DynamicCache(config=config)
    check_cache(head)

    _run(model, tokens, head, 0, _HEAD)
    # In between, so that state which the model keeps outside its cache is of no help.
    _run(model, tokens, whole, 0, _WHOLE)
    groups = groups_of(head, _HEAD)
    # Earlier ones attend to all that a window has recorded, and fail on the mask.
    if any(g.window for g in groups) and Version(transformers.__version__) < Version("5.19"):
        raise UncacheableError("sliding windows need Transformers 5.19 or later: upgrade it")
    places = [place for layers in groups for place in layers.samples]
    resumed = _resume(model, tokens, groups, head)
    if not _alike(model, places, whole, resumed):
        raise UncacheableError("the model computes other KV when it resumes from a prefix")
    if _counters(whole) != _counters(resumed):
        raise UncacheableError("this version of Transformers keeps more in a cache than its KV")

    # A state that is ignored can pass for rounding, so see that another one makes a difference.
    if states := [place for place in places if place.attribute == "recurrent_states"]:
        for place in states:
            place.read(head).add_(1)
        misled = _resume(model, tokens, groups, head)
        if any(torch.equal(place.read(misled), place.read(resumed)) for place in states):
            raise UncacheableError("the model ignores its recurrent state when it resumes")

    chunked = getattr(config, "attention_chunk_size", None)
    padding = not chunked and not any(layers.recurrent for layers in groups)
    return Traits(groups, min(_rope_limit(config), _window_limit(model, groups)), padding)


def _resume(model: Any, tokens: torch.Tensor, groups: list[Layers], head: Any) -> DynamicCache:
    cache = DynamicCache(config=model.config.get_text_config(decoder=True))
    for layers in groups:
        tensors = layers.read(head)
        if not layers.recurrent:
            room = (0, 0, 0, _WHOLE - _HEAD)
            tensors = {place: torch.nn.functional.pad(t, room) for place, t in tensors.items()}
        layers.install(cache, tensors, layers.first_column(head), _HEAD)
    _run(model, tokens, cache, _HEAD, _WHOLE)
    return cache


def _alike(model: Any, places: list[Place], expected: Any, actual: Any) -> bool:
    """Equal but for rounding in the coarsest dtype."""
    dtypes = {model.dtype, *(place.read(expected).dtype for place in places)}
    if torch.is_autocast_enabled(model.device.type):
        dtypes.add(torch.get_autocast_dtype(model.device.type))
    coarsest = max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)
    tolerance = max(2 * coarsest**0.5, 0.01)
    pairs = ((place.read(expected).float(), place.read(actual).float()) for place in places)
    return all(a.shape == b.shape and (a - b).norm() <= tolerance * a.norm() for a, b in pairs)


def _counters(cache: Any) -> list[int]:
    held = (value for layer in cache.layers for _, value in sorted(vars(layer).items()))
    return [int(value) for value in held if isinstance(value, int) or _is_scalar(value)]


def _is_scalar(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim == 0


def _check_config(model: Any, config: Any) -> None:
    if model.config.is_encoder_decoder or model.main_input_name != "input_ids":
        raise UncacheableError("the model is not a decoder of tokens alone")
    if (
        getattr(config, "is_causal", True) is False
        or getattr(config, "use_bidirectional_attention", None) in (True, "all")
        or getattr(config, "prefix_lm", False)
    ):
        raise UncacheableError("the model's attention is not causal")
    if not model._supports_default_dynamic_cache():
        raise UncacheableError("the model has a cache of its own")


def _run(model: Any, tokens: torch.Tensor, cache: DynamicCache, start: int, stop: int) -> None:
    offered = {
        "input_ids": tokens[:, start:stop],
        "position_ids": torch.arange(start, stop, device=tokens.device)[None],
        "use_cache": True,
        "logits_to_keep": 1,
        **dict.fromkeys(CACHE_ARGUMENTS, cache),
    }
    accepted = inspect.signature(model.forward).parameters
    try:
        model.forward(**{name: value for name, value in offered.items() if name in accepted})
    # A model that needs more than tokens, or another cache, has no one way of saying so.
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise UncacheableError(
            f"the model fails on tokens and a dynamic cache alone ({error})"
        ) from error


def _window_limit(model: Any, groups: list[Layers]) -> Limit:
    """A config can give windows to a model that masks none: a pass then sees all its own tokens."""
    forwards = (inspect.unwrap(kind.forward) for kind in {type(m) for m in model.modules()})
    masks = any(_WINDOW_MASKS & getattr(forward, "__globals__", {}).keys() for forward in forwards)
    windows = [layers.window for layers in groups if layers.window and not masks]
    return Limit(min(windows, default=math.inf), "the cache has a window that the model ignores")


def _rope_limit(config: Any) -> Limit:
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [math.inf]
    for own in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if own.get("rope_type") == "longrope":
            limits.append(own["original_max_position_embeddings"])
        elif "dynamic" in own.get("rope_type", ""):
            limits.append(config.max_position_embeddings)
    return Limit(min(limits), "RoPE depends on the prompt's length")
