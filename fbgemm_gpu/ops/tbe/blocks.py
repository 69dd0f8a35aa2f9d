"""The `blocks` of a batch in which each feature, on each rank, has its own number of samples."""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from fbgemm_gpu.ops._checks import INDEX_DTYPES, InputError, require, require_dims
from fbgemm_gpu.ops._registry import operator, shape_of, without_gradient
from fbgemm_gpu.ops.tbe._layout import records_of
from fbgemm_gpu.ops.tbe._plan import UNPOOLED

BatchSizes = list[list[int]]
_NAME = "batch_size_per_feature_per_rank"


def check_ranks(sizes: BatchSizes, features: int, pooling_mode: int) -> None:
    """The checks that read no size, and so tie no compiled program to one."""
    require(pooling_mode != UNPOOLED, f"{_NAME} needs a pooling_mode, not NONE")
    if len(sizes) != features:
        raise InputError(f"{_NAME} has {len(sizes)} features, but the module has {features}")
    for feature, own in enumerate(sizes):
        if len(own) != len(sizes[0]) or not own:
            raise _bad_sizes(feature, own)


def _bad_sizes(feature: int, own: list[int]) -> InputError:
    return InputError(f"{_NAME}[{feature}] is {own}, but needs a size of 0 or more for each rank")


def check_sizes(sizes: BatchSizes, offsets: Tensor) -> None:
    for feature, own in enumerate(sizes):
        if min(own) < 0:
            raise _bad_sizes(feature, own)
    bags = sum(map(sum, sizes))
    if offsets.numel() != bags + 1:
        raise InputError(
            f"{_NAME} adds up to {bags}, but offsets has {offsets.numel()} entries, not {bags + 1}"
        )


def flat_sizes(sizes: list[list[int]] | None, features: int) -> list[int] | None:
    """The sizes as an operator takes them, feature by feature. TorchScript compiles this."""
    if sizes is None:
        return None
    flat: list[int] = []
    for own in sizes:
        if len(sizes) != features or len(own) != len(sizes[0]):
            raise AssertionError(
                f"batch_size_per_feature_per_rank needs {features} lists of one length"
            )
        flat.extend(own)
    return flat


def nested_sizes(sizes: list[int], features: int) -> BatchSizes:
    if not 0 < features <= len(sizes) or len(sizes) % features:
        raise InputError(f"{len(sizes)} batch sizes cannot be shared among {features} features")
    ranks = len(sizes) // features
    return [sizes[start : start + ranks] for start in range(0, len(sizes), ranks)]


def packed_size(sizes: BatchSizes, dims: list[int]) -> int:
    return sum([sum(own) * dim for own, dim in zip(sizes, dims, strict=True)])


def packed_starts(sizes: BatchSizes, dims: list[int]) -> list[int]:
    """Where each block starts, by rank and then feature, followed by the output's size."""
    ranks = range(len(sizes[0]))
    blocks = [own[rank] * dim for rank in ranks for own, dim in zip(sizes, dims, strict=True)]
    return list(accumulate(blocks, initial=0))


def _given_starts(lengths: np.ndarray, offsets: Tensor, room: int) -> np.ndarray:
    shape = list(lengths.shape)
    require(
        offsets.dtype in INDEX_DTYPES and list(offsets.shape) == shape,
        f"vbe_output_offsets must be integers of shape {shape}, not {offsets.dtype} "
        f"of shape {list(offsets.shape)}",
    )
    starts = offsets.cpu().long().numpy()
    order = starts[lengths > 0].argsort(kind="stable")
    used, sizes = starts[lengths > 0][order], lengths[lengths > 0][order]
    ends, nexts = np.append(0, used.clip(max=2**62) + sizes), np.append(used, room)
    for i in np.flatnonzero(ends > nexts)[:1]:
        raise InputError(
            f"vbe_output_offsets makes blocks overlap, or leave the {room} elements of "
            f"vbe_output: one reaches {ends[i]}, past {nexts[i]}"
        )
    return starts


def blocks_of(
    offsets: Tensor, sizes: BatchSizes, dims: list[int], given: Tensor | None, room: int
) -> Tensor:
    """The blocks are packed, or start where `given` says in an output of `room` elements."""
    check_sizes(sizes, offsets)
    # There are thousands of blocks at scale, too many for a loop.
    blocks = np.empty((len(sizes), len(sizes[0]), 4), np.int64)
    features, bags, starts, strides = blocks.T
    features[:], bags.T[:], strides[:] = range(len(sizes)), sizes, dims
    lengths = bags * strides
    if given is None:
        starts[:] = lengths.cumsum().reshape(lengths.shape) - lengths
    else:
        starts[:] = _given_starts(lengths, given, room)
    return torch.from_numpy(blocks.reshape(-1, 4))


@without_gradient
@operator(
    "_tbe_blocks(Tensor offsets, SymInt[] sizes, int[] dims, Tensor? starts, SymInt room) -> Tensor"
)
def blocks(
    offsets: Tensor, sizes: list[int], dims: list[int], starts: Tensor | None, room: int
) -> Tensor:
    """`blocks_of` as one step, so that a compiled program does not depend on the sizes."""
    return blocks_of(offsets, nested_sizes(sizes, len(dims)), dims, starts, room)


@shape_of(blocks)
def _(offsets: Tensor, sizes: list[int], *others: object) -> Tensor:
    return torch.empty(len(sizes), 4, dtype=torch.int64, device="cpu")


@without_gradient
@operator("_tbe_only_features(Tensor gradient, Tensor blocks, Tensor wanted) -> Tensor")
def only_features(gradient: Tensor, blocks: Tensor, wanted: Tensor) -> Tensor:
    """A copy of a flat gradient, with zeros in the blocks of features that are not `wanted`."""
    require_dims(gradient, "gradient", 1)
    masked, flags = gradient.detach().clone(), wanted.flatten().tolist()
    for feature, bags, start, dim in records_of(blocks, "blocks", 4):
        require(0 <= feature < len(flags), f"blocks has feature {feature} of {len(flags)}")
        if not flags[feature]:
            masked[start : start + bags * dim] = 0
    return masked


@shape_of(only_features)
def _(gradient: Tensor, *others: object) -> Tensor:
    return gradient.new_empty(gradient.shape)
