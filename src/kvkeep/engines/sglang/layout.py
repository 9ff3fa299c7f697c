"""SGLang's host pools as pages of bytes."""

import math
from typing import Any

import torch

from kvkeep.layout.pages import Pages

_LAYOUTS = ("layer_first", "page_first", "page_first_direct", "page_first_kv_split", "page_head")


def page_views(pool: Any) -> dict[str, torch.Tensor]:
    """The pool's memory as bytes with the page axis first, in the order of its flat pages.

    Empty for a pool that only numbers the pages of others. The names are part of the signature.
    """
    about = f"{type(pool).__name__} {pool.layout} from layer {getattr(pool, 'start_layer', 0)}"
    return {
        f"{about}, buffer {index} of {buffer.dtype}": _paged(buffer, pool, axis)
        for index, (buffer, axis) in enumerate(_buffers(pool))
        if buffer is not None and buffer.numel()
    }


def flat_pages(views: dict[str, torch.Tensor], rows: torch.Tensor) -> Pages:
    """Pages laid out like `views`, over the bytes `rows`, which hold one flat page each."""
    shapes = [view.shape[1:] for view in views.values()]
    columns = torch.split(rows, [math.prod(shape) for shape in shapes], dim=1)
    members = (torch.unflatten(c, 1, shape) for c, shape in zip(columns, shapes, strict=True))
    return Pages(dict(zip(views, members, strict=True)))


def _buffers(pool: Any) -> list[tuple[torch.Tensor | None, int]]:
    """Each buffer, and its axis that counts slots or pages."""
    axis = int(pool.layout == "layer_first")
    # By name, since a subclass may add buffers: MXFP8's has scales, and refuses every back end.
    match type(pool).__name__ if pool.layout in _LAYOUTS else None:
        case "LogicalHostPool":
            return []
        case "MHATokenToKVPoolHost" | "AsymmetricMHATokenToKVPoolHost":
            return [(pool.k_buffer, axis), (pool.v_buffer, axis)]
        case "MLATokenToKVPoolHost" if pool.layout == "page_first_kv_split":
            keys = (pool.k_buffer, pool.v_buffer, pool.index_k_buffer, pool.index_k_scale_buffer)
            return [(buffer, 0) for buffer in keys]
        case "MLATokenToKVPoolHost":
            return [(pool.kv_buffer, axis)]
        case "DeepSeekV4PagedHostPool" | "DeepSeekV4StateHostPool" | "QSAIndexerPoolHost":
            return [(buffer, 0) for buffer in pool.get_hybrid_pool_buffer()]  # one for each layer
        case (
            "DSAIndexerPoolHost"
            | "MambaPoolHost"
            | "MHATokenToKOnlyPoolHost"
            | "MiniMaxM3Nvfp4IndexKPoolHost"
            | "MiniMaxM3Nvfp4MainKVPoolHost"
        ):
            return [(buffer, axis) for buffer in pool.get_hybrid_pool_buffer()]
    raise ValueError(
        f"kvkeep cannot store a {type(pool).__name__} in the layout {pool.layout}: "
        "choose another --kv-cache-dtype or --hicache-mem-layout, or run without kvkeep"
    )


def _paged(buffer: torch.Tensor, pool: Any, axis: int) -> torch.Tensor:
    pages, data = pool.size // pool.page_size, buffer.unsqueeze(-1).view(torch.uint8)
    if buffer.shape[axis] == pool.size:
        data = torch.unflatten(data, axis, (pages, pool.page_size))
    return data.movedim(axis, 0)[:pages]
