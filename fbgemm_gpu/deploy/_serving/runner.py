"""One plan in the native runner."""

import ctypes
import os
import struct
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fbgemm_gpu import _native
from fbgemm_gpu._weak import when_collected
from fbgemm_gpu.ops._checks import INDEX_DTYPES, InputError, require

_TYPES = {torch.float32: 0, torch.int32: 1, torch.int64: 2}
_WARNED = 2


class Result(NamedTuple):
    """How one of a plan's outputs, [items, width], becomes the model's tensor."""

    shape: list[int]  # -n stands for n times the number of items
    outer: int  # the tensor is [outer, items, width / outer]
    dtype: str
    drops_single: bool = False  # whether the dimension of the items goes where there is one


@cache
def _library() -> Any:
    require(_native.IS_LOADED, "a plan runs in the native library, which is not loaded")
    library, pointer, text = _native._library, ctypes.c_void_p, ctypes.c_char_p
    library.fbgemm_model_message.restype = text
    library.fbgemm_model_description.restype = pointer
    library.fbgemm_model_close.restype = None
    return library


def _check(status: int) -> None:
    if status:
        message = _library().fbgemm_model_message().decode(errors="replace")
        if status != _WARNED:
            raise InputError(message)
        warnings.warn_explicit(message, UserWarning, "fbgemm_gpu", 0, "fbgemm_gpu")


def _c_text(path: str | os.PathLike[str]) -> bytes:
    name = os.fsencode(path)
    require(b"\0" not in name, f"{path!r} holds a null character")
    return name


class NativeModel:
    """An fbgemm_cpu::Model, of a file or of parts in memory."""

    def __init__(self, source: Sequence[Tensor] | str | os.PathLike[str]) -> None:
        self.handle, self._source = ctypes.c_void_p(), source
        if isinstance(source, str | os.PathLike):
            _check(_library().fbgemm_model_open(_c_text(source), ctypes.byref(self.handle)))
        else:
            words = [word for part in source for word in (part.data_ptr(), part.nbytes)]
            parts = struct.pack(f"{len(words)}Q", *words)
            _check(_library().fbgemm_model_view(parts, len(source), ctypes.byref(self.handle)))
        # At exit, other threads may still be serving.
        when_collected(self, _library().fbgemm_model_close, self.handle)

    def description(self) -> bytes:
        size = ctypes.c_size_t()
        first = _library().fbgemm_model_description(self.handle, ctypes.byref(size))
        return ctypes.string_at(first, size.value)

    def has_tables_of(self, module: str) -> bool:
        return bool(_library().fbgemm_model_has_tables_of(self.handle, _c_text(module)))

    def apply(self, module: str, delta: bytes) -> None:
        size = ctypes.c_size_t(len(delta))
        _check(_library().fbgemm_model_apply(self.handle, _c_text(module), delta, size))

    def save(self, path: str | os.PathLike[str]) -> None:
        _check(_library().fbgemm_model_save(self.handle, _c_text(path)))


class Runner:
    """Calls a plan on tensors."""

    def __init__(
        self, model: NativeModel, ports: Sequence[Sequence[int]], results: Sequence[Result]
    ) -> None:
        """ports: for each input, whether it holds integers, its width and its extra elements."""
        self.model, self.ports, self.results = model, ports, results
        self._head = model.handle.value, len(ports), len(results)
        self._pack = struct.Struct(f"{5 + 3 * (len(ports) + len(results))}q").pack
        self._run = _library().fbgemm_model_run
        self._sizing = next((i, *port[1:]) for i, port in enumerate(ports) if port[1])
        self._outputs = []
        for result in results:
            dtype = getattr(torch, result.dtype)
            native = torch.int64 if dtype in INDEX_DTYPES else torch.float32
            is_plain = dtype == native and result.outer == 1 and not result.drops_single
            self._outputs.append((result.shape, native, None if is_plain else result))

    def __call__(self, *tensors: Tensor, seconds: Tensor | None = None) -> list[Tensor]:
        """`seconds` is FP64, with an entry for each step, to which that step's time is added."""
        words: list[Any] = [
            *self._head,
            *((0, 0) if seconds is None else (seconds.data_ptr(), len(seconds))),
        ]
        held = []
        for tensor in tensors:
            code = _TYPES.get(tensor.dtype)
            if code is None or not (tensor.is_cpu and tensor.is_contiguous()):
                tensor = _readable(tensor)
                code = _TYPES[tensor.dtype]
                held.append(tensor)
            address, size = tensor.data_ptr(), tensor.numel()
            if size and not address:
                raise InputError("a tensor of the request has no memory")
            words += address, size, code
        port, width, extra = self._sizing
        items = max(words[6 + 3 * port] - extra, 0) // width
        outputs = []
        for shape, dtype, _ in self._outputs:
            sizes = [size if size >= 0 else -size * items for size in shape]
            outputs.append(output := torch.empty(sizes, dtype=dtype, device="cpu"))
            words += output.data_ptr(), output.numel(), _TYPES[dtype]
        if status := self._run(self._pack(*words)):
            _check(status)
        for number, (_, _, result) in enumerate(self._outputs):
            if result:
                outputs[number] = _finished(outputs[number], result, items)
        return outputs


def _readable(tensor: Tensor) -> Tensor:
    require(tensor.is_cpu, f"a tensor of the request is on {tensor.device}, but must be on the CPU")
    return tensor.contiguous() if tensor.dtype in _TYPES else tensor.float().contiguous()


def _finished(output: Tensor, result: Result, items: int) -> Tensor:
    if result.outer > 1 and items:
        output = output.view(items, result.outer, -1).transpose(0, 1).reshape(output.shape)
    if result.drops_single:
        output = output.squeeze(result.shape.index(-1))
    return output.to(getattr(torch, result.dtype))
