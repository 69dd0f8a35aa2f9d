"""Triton kernels for CUDA and ROCm. Private: call them through ``torch.ops.fbgemm``.

A launcher has the name and the arguments of its plain twin. It returns `NotImplemented` for a call
that it does not serve, which the twin then computes or refuses. Triton is imported, and a kernel
compiled, when a GPU tensor first needs it.
"""

import functools
import importlib
import os
import shutil
import sysconfig
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fbgemm_gpu.ops._checks import InputError
from fbgemm_gpu.ops._registry import OPERATORS

# Each module here, a module under `ops`, and the twins there that it has launchers for.
_TWINS = (
    ("tbe.lookup", "tbe.lookup", "lookup lookup_into"),
    ("tbe.bounds_check", "tbe.bounds_check", "bounds_check_indices"),
    ("tbe.update", "tbe.training", "update pending_decay"),
    ("tbe.gradients", "tbe.training", "row_gradients sample_weight_gradient"),
    ("cache", "cache.directory", "find admit"),
    ("cache", "cache.ids", "stacked_ids"),
    ("cache", "cache._spans", "copy_spans"),
    ("segments", "sparse_permute", "permute_1d permute_2d permute_2d_flat"),
    ("segments", "ranges", "offsets_range expand_into_jagged_permute invert_permute"),
    ("segments", "jagged.index_select", "jagged_index_select jagged_index_select_2d_forward"),
    ("segments", "jagged.keyed", "keyed_jagged_index_select_dim1"),
    ("segments", "jagged._ranges", "gather_ranges add_ranges"),
    ("sums", "segment_sums", "inclusive_cumsum exclusive_cumsum complete_cumsum segment_sum_csr"),
    ("bucketize", "bucketize", "block_bucketize block_bucketize_inference"),
    ("bucketize", "bucketize", "block_bucketize_2d_weights"),
    ("padding", "jagged.padding", "jagged_to_padded_dense jagged_1d_to_dense jagged_2d_to_dense"),
    ("padding", "jagged.padding", "jagged_to_padded_dense_backward dense_to_jagged_forward"),
    ("pooled", "pooled_permute", "permute_features restore_features"),
    ("pooled", "pooled_regroup", "move_features regroup_arguments"),
    ("rowwise_quantize", "rowwise_quantize", "quantize_8bit quantize_nbit"),
    ("rowwise_quantize", "rowwise_quantize", "dequantize_8bit dequantize_8bit_to_half"),
    ("rowwise_quantize", "rowwise_quantize", "dequantize_8bit_to_bfloat16"),
    ("rowwise_quantize", "rowwise_quantize", "dequantize_nbit dequantize_nbit_to_half"),
    ("fp8_rowwise", "fp8_rowwise", "quantize_rowwise dequantize_rowwise"),
    ("fp8_rowwise", "fp8_rowwise", "quantize_padded dequantize_padded"),
    ("mx4", "mx4", "_quantize _dequantize"),
    ("fp8_gemm", "fp8_gemm", "f8f8bf16_rowwise f8f8bf16_rowwise_batched"),
    ("attention", "attention", "attend attend_backward"),
    ("retrieval", "retrieval", "top_k top_k_by_id gather_dot to_queries to_rows"),
    ("pruning", "pruning", "pruned_array_lookup pruned_hashmap_lookup"),
    ("float_formats", "float_formats", "quantize_hfp8 dequantize_hfp8"),
    ("index_select", "index_select", "index_select_dim0 group_index_select_dim0 _group_add"),
    ("index_select", "index_select", "batch_index_select_dim0 _batch_add"),
    ("itep", "itep", "_remap"),
    ("unique", "unique", "jagged_unique_indices"),
    ("zch", "zch", "_find _insert"),
    ("rowmap", "rowmap.rows", "find read write look_up"),
    ("devices", "pooled_exchange", "merge"),
)
_OLDEST_TRITON = (3, 6)

_library = torch.library.Library("fbgemm", "IMPL")


@functools.cache
def uses_triton() -> bool:
    """Whether GPU tensors take the kernels. Warns once if they should but cannot."""
    choice = os.environ.get("FBGEMM_GPU_KERNELS") or "triton"
    if choice not in ("triton", "plain"):
        raise ValueError(f"FBGEMM_GPU_KERNELS must be triton or plain, not {choice!r}")
    if choice == "plain":
        return False
    try:
        version = importlib.import_module("triton").__version__
        if tuple(map(int, version.split(".")[:2])) >= _OLDEST_TRITON:
            return True
        reason = f"Triton {version} is too old"
    except ImportError as error:
        reason = f"Triton would not load ({error})"
    package = "triton-rocm from PyTorch's ROCm index" if torch.version.hip else "triton"
    warnings.warn(
        f"fbgemm: {reason}, so GPU tensors take a slow path in plain PyTorch. "
        f"Install {package}, 3.6 or later, in the version that your PyTorch asks for.",
        stacklevel=2,
    )
    return False


def missing_tools() -> str:
    """What to install, if Triton cannot build the C code that starts its kernels."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    needs = []
    if not any(map(shutil.which, compilers)):
        sought = " or ".join(compilers)
        needs.append(f"a C compiler (found no {sought}; `apt install gcc`, or set CC)")
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        package = f"python{sysconfig.get_python_version()}-dev"
        needs.append(f"Python's headers (found no Python.h; `apt install {package}`)")
    return f"Triton needs {' and '.join(needs)}" if needs else ""


def status() -> str:
    """What GPU tensors would run on."""
    with warnings.catch_warnings(record=True) as reasons:
        warnings.simplefilter("always")
        is_used = uses_triton.__wrapped__()
    if not is_used:
        return str(reasons[-1].message).removeprefix("fbgemm: ") if reasons else "plain PyTorch"
    return missing_tools() or f"Triton {importlib.import_module('triton').__version__}"


@functools.cache
def launcher_of(name: str) -> Callable[..., Any]:
    module = importlib.import_module(f"{__name__}.{MODULES[name]}")
    return getattr(module, OPERATORS[name].plain.__name__)


def serve(device: torch.device) -> bool:
    """Whether tensors there take the kernels."""
    return device.type == "cuda" and uses_triton()


def attempt(name: str, *args: Any, **kwargs: Any) -> Any:
    """The result of an operator's launcher, which may be `NotImplemented`."""
    try:
        return launcher_of(name)(*args, **kwargs) if uses_triton() else NotImplemented
    except InputError as error:
        error.name_operator(name)
        raise


def _gpu_kernel(name: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        result = attempt(name, *args, **kwargs)
        return OPERATORS[name].plain(*args, **kwargs) if result is NotImplemented else result

    return call


def _register() -> dict[str, str]:
    homes = {
        (f"fbgemm_gpu.ops.{family}", twin): home
        for home, family, twins in _TWINS
        for twin in twins.split()
    }
    modules = {}
    for name, operator in OPERATORS.items():
        if home := homes.get((operator.plain.__module__, operator.plain.__name__)):
            # PyTorch's ROCm builds dispatch on this key too.
            _library.impl(name, _gpu_kernel(name), "CUDA")
            modules[name] = home
    return modules


# The module of each operator that has a launcher.
MODULES = _register()
