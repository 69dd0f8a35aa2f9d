"""Batches in which each feature, on each rank, has its own number of samples."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from fbgemm_gpu._compat.options.embedding import PoolingMode
from fbgemm_gpu._compat.options.formats import sparse_type_int_to_dtype
from fbgemm_gpu._core.errors import UsageError, ensure
from fbgemm_gpu.ops._checks import InputError
from fbgemm_gpu.ops.tbe.blocks import BatchSizes, check_ranks, check_sizes, packed_starts


class VBEMetadata(NamedTuple):
    B_offsets: Tensor | None
    output_offsets_feature_rank: Tensor | None
    B_offsets_rank_per_feature: Tensor | None
    max_B_feature_rank: int = -1
    max_B: int = -1
    output_size: int = -1
    vbe_output: Tensor | None = None
    vbe_output_offsets: Tensor | None = None


def generate_vbe_metadata(
    offsets: Tensor,
    batch_size_per_feature_per_rank: BatchSizes | None,
    pooling_mode: PoolingMode,
    feature_dims_cpu: Tensor,
    device: torch.device,
    vbe_output: Tensor | None = None,
    vbe_output_offsets: Tensor | None = None,
) -> VBEMetadata:
    """Where each feature's and each rank's bags and output start, in FBGEMM's form."""
    sizes, dims = batch_size_per_feature_per_rank, feature_dims_cpu.tolist()
    if sizes is None:
        return VBEMetadata(None, None, None)
    try:
        check_ranks(sizes, len(dims), pooling_mode)
        check_sizes(sizes, offsets)
    except InputError as error:
        raise UsageError(str(error)) from None
    starts, totals = packed_starts(sizes, dims), [sum(own) for own in sizes]
    by_rank = [list(accumulate(own, initial=0)) for own in sizes]
    return VBEMetadata(
        torch.tensor(list(accumulate(totals, initial=0)), dtype=torch.int32, device=device),
        torch.tensor(starts, device=device),
        torch.tensor(by_rank, dtype=torch.int32, device=device),
        max(map(max, sizes)),
        max(totals),
        starts[-1],
        vbe_output,
        vbe_output_offsets,
    )


def check_allocated_vbe_output(
    output_dtype: int,
    batch_size_per_feature_per_rank: BatchSizes | None,
    vbe_output: Tensor | None = None,
    vbe_output_offsets: Tensor | None = None,
) -> None:
    """Raises unless the two tensors can take the output of a batch of these sizes."""
    sizes, output, starts = batch_size_per_feature_per_rank, vbe_output, vbe_output_offsets
    if not sizes or output is None or starts is None:
        raise UsageError("vbe_output, vbe_output_offsets and the batch sizes need one another")
    dtype, shape = sparse_type_int_to_dtype(output_dtype), [len(sizes[0]), len(sizes)]
    ensure(
        (output.dim(), output.dtype, output.is_contiguous()) == (1, dtype, True),
        f"vbe_output must be 1-D contiguous {dtype}, not {list(output.shape)} {output.dtype}",
    )
    ensure(
        (list(starts.shape), starts.device, starts.is_contiguous()) == (shape, output.device, True),
        f"vbe_output_offsets must be contiguous {shape} on {output.device}, not "
        f"{list(starts.shape)} on {starts.device}",
    )
