"""An engine's paged tensors, reduced to blocks of bytes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from kvkeep.arrays import Ints
from kvkeep.identity.digest import digest
from kvkeep.layout.groups import Group, Kind

_ADDRESSABLE = ("cpu", "cuda")  # lazy devices (TPU, HPU) have no addresses

Layer = torch.Tensor | Sequence[torch.Tensor | None] | None
Layers = Sequence[Layer] | Mapping[Any, Layer]


class Pages:
    """The tensors behind one block table.

    A block's bytes are those of each of `parts` in turn. A part is a view with the block axis
    first and the other axes in the order in which they lie in memory, so that runs are long.
    """

    def __init__(self, layers: Layers, block_axis: int = 0) -> None:
        views: dict[object, tuple[int, torch.Tensor]] = {}
        members = []
        self._addresses: list[tuple[object, torch.Tensor, int]] = []
        for name, place, tensor in _tensors(layers):
            view, axes = _block_first(name, tensor, block_axis)
            if not views:
                self.blocks, first = len(view), name
            elif len(view) != self.blocks:
                raise ValueError(
                    f"layer {name!r} has {len(view)} blocks along axis {block_axis} "
                    f"(shape {tuple(tensor.shape)}), but layer {first!r} has {self.blocks}: "
                    "check block_axis"
                )
            if tensor.device.type in _ADDRESSABLE:
                self._addresses.append((name, tensor, tensor.data_ptr()))
            # Layers that share a tensor store it once.
            shared_with, _ = views.setdefault(_alias(view), (len(views), view))
            members.append((str(name), place, shared_with, str(view.dtype), view.shape[1:], axes))
        if not views:
            raise ValueError("layers holds no tensor: pass the engine's KV memory")
        # Parts of one shape lie together, so that one call copies them all.
        parts = (view for _, view in views.values())
        self.parts = sorted(parts, key=lambda part: (str(part.dtype), part.shape[1:]))
        self.block_bytes = sum(map(block_bytes_of, self.parts))
        self.signature = digest("pages", members).hex()

    def runs(self) -> Ints:
        """Rows of (start, stride, length): a block is those bytes at `start + block * stride`."""
        return np.concatenate([_runs_of(part) for part in self.parts])

    def check_unmoved(self) -> None:
        """Kernels copy by address, so they would read or write freed memory."""
        for name, tensor, address in self._addresses:
            if tensor.data_ptr() != address:
                raise ValueError(f"the memory of layer {name!r} has moved: bind the layers again")

    def group(self, kind: Kind, block_tokens: int, *, replicated: bool = False) -> Group:
        dtype = ", ".join(sorted({str(part.dtype).removeprefix("torch.") for part in self.parts}))
        return Group(kind, block_tokens, self.block_bytes, self.signature, replicated, dtype)


def named_layers(layers: Layers) -> dict[Any, Layer]:
    if isinstance(layers, Mapping):
        return {name: layers[name] for name in sorted(layers, key=str)}
    if not isinstance(layers, Sequence):
        raise TypeError(f"layers must be a list or a dict, not {type(layers).__name__}")
    return {index: layers[index] for index in sorted(range(len(layers)), key=str)}


def block_bytes_of(part: torch.Tensor) -> int:
    return math.prod(part.shape[1:]) * part.element_size()


def run_length(part: torch.Tensor) -> int:
    """The bytes in each contiguous piece of one block."""
    return math.prod(part.shape[_first_contiguous_axis(part) :]) * part.element_size()


def _runs_of(part: torch.Tensor) -> Ints:
    starts = np.array([part.data_ptr()], np.int64)
    for axis in range(1, _first_contiguous_axis(part)):
        steps = np.arange(part.shape[axis]) * part.stride(axis) * part.element_size()
        starts = (starts[:, None] + steps).ravel()
    stride = part.stride(0) * part.element_size()
    return np.column_stack(np.broadcast_arrays(starts, stride, run_length(part)))


def _first_contiguous_axis(part: torch.Tensor) -> int:
    axis, elements = part.ndim, 1
    while axis > 1 and part.stride(axis - 1) == elements:
        axis -= 1
        elements *= part.shape[axis]
    return axis


def _tensors(layers: Layers) -> Iterator[tuple[object, int, torch.Tensor]]:
    for name, layer in named_layers(layers).items():
        for place, member in enumerate(layer if isinstance(layer, tuple | list) else [layer]):
            if isinstance(member, torch.Tensor):
                yield name, place, member
            elif member is not None:
                raise TypeError(
                    f"layer {name!r} holds a {type(member).__name__}: "
                    "a layer is a tensor, a tuple or list of tensors, or None"
                )


def _block_first(
    name: object, tensor: torch.Tensor, block_axis: int
) -> tuple[torch.Tensor, tuple[object, ...]]:
    """The tensor as a part, and its block shape and axis order before that."""
    about = f"layer {name!r} (shape {tuple(tensor.shape)})"
    if tensor.is_meta or tensor.layout != torch.strided or tensor.is_quantized:
        raise ValueError(f"{about} is not a plain tensor with memory of its own")
    if block_axis not in range(-tensor.ndim, tensor.ndim):
        raise ValueError(f"{about} has no axis {block_axis!r}: check block_axis")
    if tensor.numel() == 0:
        raise ValueError(f"{about} is empty: pass None in its place")
    view = tensor.detach().movedim(int(block_axis), 0)
    if len(view) > 1 and view.stride(0) == 0:
        raise ValueError(f"{about} is expanded along axis {block_axis}: its blocks are all one")
    # An axis of one element has an arbitrary stride, and says nothing of the byte order.
    single = [axis for axis in range(1, view.ndim) if view.shape[axis] == 1]
    order = sorted(set(range(1, view.ndim)) - set(single), key=lambda a: (-view.stride()[a], a))
    part = view.permute(0, *order, *single).squeeze(tuple(range(1 + len(order), view.ndim)))
    return part, (view.shape[1:], order)


def _alias(view: torch.Tensor) -> object:
    """Equal for views of the very same bytes."""
    address = view.data_ptr() if view.device.type in _ADDRESSABLE else id(view)
    return view.device, address, view.dtype, view.shape, view.stride()
