"""Makes Triton's interpreter stricter: a load or store outside the launch's tensors fails."""

import os
import sys
from collections import deque

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from fbgemm_gpu.ops._rowwise_codec import fused_multiply_add


def _extent(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def install():
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    run, load, store = executor.__call__, builder.create_masked_load, builder.create_masked_store
    extents, addressed, patch_language, patched = [], deque(maxlen=512), interpreter._patch_lang, {}

    def patch_once(function):
        """The interpreter repeats this for every call of a helper, which takes most of its time."""
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    def check(pointers, mask):
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max()) + size
            assert any(a <= low and high <= b for a, b in extents), "access outside the tensors"
            assert not (addresses % size).any(), "misaligned access"

    def checked_run(self, *args, **kwargs):
        tensors = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor) and x.numel()]
        extents[:] = [*map(_extent, tensors), *addressed]
        patched.clear()
        # A GPU computes infinities and NaNs in silence, also in lanes that it then drops.
        with np.errstate(all="ignore"):
            run(self, *args, **kwargs)

    def noted_address(tensor):
        """A launcher may pass a table of addresses."""
        if (
            sys._getframe(1).f_globals["__name__"].endswith("kernels.index_select")
            and tensor.numel()
        ):
            addressed.append(_extent(tensor))
        return torch._C.TensorBase.data_ptr(tensor)

    def checked_load(self, pointers, mask, *rest):
        check(pointers, mask)
        return load(self, pointers, mask, *rest)

    def checked_store(self, pointers, value, mask, *rest):
        check(pointers, mask)
        return store(self, pointers, value, mask, *rest)

    def fused(self, *handles):
        """The interpreter's own rounds twice."""
        result = fused_multiply_add(*(torch.tensor(handle.data) for handle in handles))
        return interpreter.TensorHandle(result.numpy(), handles[2].dtype.scalar)

    interpreter._patch_lang, torch.Tensor.data_ptr = patch_once, noted_address
    executor.__call__, builder.create_fma = checked_run, fused
    builder.create_masked_load, builder.create_masked_store = checked_load, checked_store
