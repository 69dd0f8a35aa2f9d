"""A CUDA device for a PyTorch that has none: host memory behind the CUDA dispatch key.

PyTorch's operators run as their CPU kernels, and Triton's in the interpreter. As on a GPU, devices
may not be mixed, new memory holds garbage, and a graph runs only when it is replayed.
"""

import ctypes
import mmap
import subprocess
import tempfile
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fbgemm_gpu.ops import _gpu_runtime

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
aten = torch.ops.aten
_KEYS = {key: torch.DispatchKeySet(getattr(torch.DispatchKey, key)) for key in ("CPU", "SparseCPU")}
_storage_at, _set = torch._C._construct_storage_from_data_pointer, aten.set_
# These only describe memory, so the CPU's kernels serve any device.
_DESCRIBING = {
    "CPU": "as_strided view _reshape_alias unfold set_ is_set_to",
    "SparseCPU": "_sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors _indices "
    "_values indices values _nnz is_coalesced _coalesced_ sparse_dim dense_dim",
}
_READING = "_local_scalar_dense nonzero _unique2 unique_consecutive masked_select equal _coalesce"
_GARBAGE = 0xA5


def _load_hooks():
    root, source = Path(torch.__file__).parent, Path(__file__).with_suffix(".cpp")
    flags = "-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib", "-ltorch_cpu"
    with tempfile.NamedTemporaryFile(suffix=".so") as library:
        subprocess.run(["g++", source, *flags, "-lc10", "-o", library.name], check=True)
        ctypes.CDLL(library.name)


@cache
def _first_tensor():
    """Only DLPack makes a tensor of a device without asking that device."""
    _load_hooks()
    capsule = torch.utils.dlpack.to_dlpack(torch.zeros(16, dtype=torch.uint8))
    address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = address_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    ctypes.c_int32.from_address(address + 8).value = 2  # the device type, kDLCUDA
    return torch.utils.dlpack.from_dlpack(capsule)


def _packet_and_overload(name):
    packet, overload, *_ = *name.removeprefix("aten::").split("."), "default"
    return getattr(aten, packet), overload


def _rebind(target, storage, like):
    shape = like.storage_offset(), like.shape, like.stride()
    _set.source_Storage_storage_offset.redispatch(_KEYS["CPU"], target, storage, *shape)
    return target


def _sparse(convert, tensor):
    parts = convert(tensor._indices()), convert(tensor._values()), tensor.shape
    is_coalesced = tensor.is_coalesced()
    return torch.sparse_coo_tensor(*parts, is_coalesced=is_coalesced, check_invariants=False)


def _on_host(tensor):
    if not tensor.is_cuda:
        return tensor
    if tensor.is_sparse:
        return _sparse(_on_host, tensor)
    if not (storage := tensor.untyped_storage()).nbytes():
        return torch.empty(tensor.shape, dtype=tensor.dtype)  # which an operator may resize
    alias = _storage_at(storage.data_ptr(), CPU, storage.nbytes())
    alias.owner = storage
    return _rebind(torch.empty(0, dtype=tensor.dtype), alias, tensor)


def _bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8).set_(
        _storage_at(storage.data_ptr(), CPU, storage.nbytes())
    )


class _Scope(nullcontext):
    def __init__(self, *_):
        self.enter_result = None


class Graph:
    def __init__(self):
        self.calls, self.before = [], {}

    def replay(self):
        with torch.no_grad():
            for call in self.calls:
                call()


class Simulator:
    """`counts` has the launches and the waits, and `used` the bytes that are allocated."""

    def __init__(self):
        self.counts, self.used, self.capacity = Counter(), 0, 2**30
        self._graph, self._forbids_waits, self._mapped = None, False, []

    def _free(self, size):
        self.used -= size

    def _on_gpu(self, tensor):
        if tensor.is_sparse:
            return _sparse(self._on_gpu, tensor)
        memory = tensor.untyped_storage()
        storage = _storage_at(memory.data_ptr(), GPU, memory.nbytes())
        storage.owner = memory
        self.used += memory.nbytes()
        weakref.finalize(storage, self._free, memory.nbytes())
        if self._graph:
            garbage = _bytes_of(memory).clone().fill_(_GARBAGE)
            self._graph.before.setdefault(memory.data_ptr(), (storage, garbage))
        return _rebind(aten.view.dtype(_first_tensor(), tensor.dtype), storage, tensor)

    def wait(self, *_):
        self.counts["waits"] += 1
        if self._graph or self._forbids_waits:
            raise RuntimeError("called a synchronizing CUDA operation")

    def _launch(self, call, arguments):
        """A capture runs the call too, for its shapes, and undoes it at its end."""
        self.counts["launches"] += 1
        if not self._graph:
            return call()
        for storage in (x.untyped_storage() for x in tree_leaves(arguments) if torch.is_tensor(x)):
            self._graph.before.setdefault(storage.data_ptr(), (storage, _bytes_of(storage).clone()))
        found = call()

        def repeat():
            for target, value in zip(tree_leaves(found), tree_leaves(call()), strict=True):
                if torch.is_tensor(target) and target is not value:
                    target.data.copy_(value)

        self._graph.calls.append(repeat)
        return found

    def _check(self, name, args, kwargs):
        hosts = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x) and x.is_cpu]
        if name == "copy_":
            is_queued = args[1].is_cpu and len(args) > 2 and args[2]
            waits = hosts and not is_queued and args[0].numel()
        elif name in ("index", "_index_put_impl_") and args[0].is_cuda:
            waits = any(x is not None and (x.is_cpu or x.dtype == torch.bool) for x in args[1])
            assert name == "index" or args[2].is_cuda or not args[2].dim(), "values on the CPU"
        else:
            assert not any(x.dim() for x in hosts), f"{name} got tensors of two devices"
            is_unsized = name == "repeat_interleave" and kwargs.get("output_size") is None
            waits = is_unsized or name in _READING.split()
        if waits:
            self.wait()

    def _operator(self, op, *args, **kwargs):
        name = op._schema.name.removeprefix("aten::")
        with torch._C._AutoDispatchBelowADInplaceOrView():
            for key, names in _DESCRIBING.items():
                if name in names.split():
                    return op.redispatch(_KEYS[key], *args, **kwargs)
            return self._compute(op, name, args, kwargs)

    def _compute(self, op, name, args, kwargs):
        self._check(name, args, kwargs)
        given = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        hosts = {id(x): _on_host(x) for x in given}
        if name == "resize_":
            hosts[id(args[0])] = hosts[id(args[0])].clone()
        own, named = tree_map_only(Tensor, lambda x: hosts[id(x)], (args, kwargs))
        slots = zip(op._schema.arguments, args, strict=False)
        if any(str(slot.type) == "Tensor" and not torch.is_tensor(x) for slot, x in slots):
            op = op.overloadpacket  # a number has come in the place of a tensor
        call = partial(op, *own, **named | ({"device": CPU} if "device" in named else {}))
        if name in ("empty", "empty_strided", "resize_"):
            found = call()
            if name != "resize_" and not found.is_sparse:
                _bytes_of(found.untyped_storage()).fill_(_GARBAGE)
        else:
            found = self._launch(call, (own, named))

        def result(host):
            target = next((x for x in given if hosts[id(x)] is host), None)
            if target is None:
                return self._on_gpu(host)
            if target.is_sparse:
                target.data = self._on_gpu(host.clone())
            elif target.data_ptr() != host.data_ptr() or target.shape != host.shape:
                _rebind(target, self._on_gpu(host).untyped_storage(), host)
            return target

        return tree_map_only(Tensor, result, found)

    def _kernel(self, run, executor, *args, **kwargs):
        tensors = [x for x in tree_leaves(args) if torch.is_tensor(x) and x.numel()]
        assert all(x.is_cuda for x in tensors), "a kernel got a tensor of the CPU"
        with torch._C._AutoDispatchBelowADInplaceOrView():
            args = tree_map_only(Tensor, _on_host, args)
        self._launch(partial(run, executor, *args, **kwargs), args)

    @contextmanager
    def _capture(self, graph):
        self._graph = graph
        try:
            yield
        finally:
            self._graph = None
            for storage, values in graph.before.values():
                _bytes_of(storage).copy_(values)

    def _call_runtime(self, name, *arguments):
        if name in ("MallocManaged", "HostAlloc"):
            self._mapped.append(memory := mmap.mmap(-1, arguments[1].value))
            arguments[0]._obj.value = ctypes.addressof(ctypes.c_char.from_buffer(memory))

    def _cuda_functions(self):
        def nothing(*_):
            return 0

        class Stream:
            cuda_stream, wait_stream, synchronize, __init__ = 0, nothing, self.wait, _Scope.__init__

        idle = "_lazy_init init empty_cache current_device memory_reserved memory_allocated"
        return {
            **dict.fromkeys(idle.split(), nothing),
            **dict.fromkeys(("device", "stream"), _Scope),
            **dict.fromkeys(("Stream", "current_stream"), Stream),
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "mem_get_info": lambda *_: (self.capacity - self.used, self.capacity),
            "synchronize": self.wait,
            "set_sync_debug_mode": lambda mode: vars(self).update(_forbids_waits=mode == "error"),
            "is_current_stream_capturing": lambda: self._graph is not None,
            "CUDAGraph": Graph,
            "graph": self._capture,
        }

    @contextmanager
    def running(self):
        from triton.runtime.interpreter import GridExecutor

        def clone(storage):
            return self._on_gpu(_bytes_of(storage).clone()).untyped_storage()

        run, copy = GridExecutor.__call__, torch.UntypedStorage.clone
        ignore = lambda *_: None  # noqa: E731
        runtime = SimpleNamespace(call=self._call_runtime, advise=ignore, prefetch=ignore)
        with ExitStack() as stack:
            for change in (
                patch.multiple(torch.cuda, **self._cuda_functions()),
                patch.multiple(Tensor, pin_memory=Tensor.clone, record_stream=ignore),
                patch("torch.UntypedStorage.clone", lambda s: clone(s) if s.is_cuda else copy(s)),
                patch.object(GridExecutor, "__call__", lambda *a, **k: self._kernel(run, *a, **k)),
                patch.multiple(_gpu_runtime, runtime=lambda: runtime, _release=ignore),
                torch.autograd.set_multithreading_enabled(False),
            ):
                stack.enter_context(change)
            _first_tensor()
            library = stack.enter_context(torch.library._scoped_library("_", "IMPL"))
            library.fallback(self._operator, "CUDA")
            library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
            library.impl("copy_", partial(self._operator, aten.copy_.default), "CUDA")
            for name in torch._C._dispatch_get_registrations_for_dispatch_key("SparseCPU"):
                if name.startswith("aten::"):
                    op = getattr(*_packet_and_overload(name))
                    library.impl(op, partial(self._operator, op), "SparseCUDA")
            yield self
