"""Passes numbers between the host and a GPU, without waiting for it."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

from fbgemm_gpu.ops._atomic import makes_lasting_tensors

Made = TypeVar("Made")
_CPU = torch.device("cpu")

# A CUDA graph reads these at every replay, and nothing tells when it is gone.
_read_by_graphs: list[object] = []


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def keep_for_graphs(memory: object) -> None:
    _read_by_graphs.append(memory)


def follow_last_stream(state: Tensor, device: torch.device) -> None:
    """Puts the work to come behind that of the stream which last came here with `state`."""
    if device.type == "cuda":
        notes, stream = vars(state.untyped_storage()), torch.cuda.current_stream(device)
        last, notes["_stream"] = notes.get("_stream", stream), stream
        if last.cuda_stream != stream.cuda_stream:
            stream.wait_stream(last)


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """A copy from pinned memory does not wait for the stream."""
    table = torch.as_tensor(values, dtype=dtype, device="cpu")
    if device.type == "cuda":
        table = table.clone() if table is values else table  # pinned already, it would be shared
        table = table.pin_memory()
        if is_capturing(device):
            keep_for_graphs(table)
    return table.to(device, non_blocking=True)


def once_per_stream(make: Callable[..., Made]) -> Callable[..., Made]:
    """Remembers what `make(device, *key)` uploads, which only its own stream is sure to see done.

    A graph makes its own upload: one that was only captured has not happened.
    """
    remembered = lru_cache(maxsize=1024)(lambda stream, *key: make(*key))

    @wraps(make)
    def made(device: torch.device, *key: Any) -> Made:
        if device == _CPU or device.type != "cuda":  # reading the type makes a string
            return remembered(0, device, *key)
        if torch.cuda.is_current_stream_capturing():
            return make(device, *key)
        return remembered(torch.cuda.current_stream(device).cuda_stream, device, *key)

    made.cache_clear = remembered.cache_clear  # type: ignore[attr-defined]
    return made


@once_per_stream
def constant(device: torch.device, values: tuple[Any, ...]) -> Tensor:
    """Integers that come up again and again, as a tensor that nobody may write."""
    return upload(values, device)


@makes_lasting_tensors
def shared(values: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """A flat copy in the host's memory, and the device's view of it, which does not keep it alive.

    Pinned memory has one address on both sides.
    """
    if device.type != "cuda":
        return (host := values.clone()), host.to(device)
    host = values.clone().pin_memory()
    storage: Any = torch._C._construct_storage_from_data_pointer(
        host.data_ptr(), device, host.nbytes
    )
    return host, torch.empty(0, dtype=host.dtype, device=device).set_(storage)
