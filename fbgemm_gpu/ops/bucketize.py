"""Splits each bag of indices between W buckets, the shards of row-wise sharded tables.

With S bags and N indices, the results are lengths [W·S], bucket after bucket; the new indices [N]
in that order; their weights; and, if ``bucketize_pos``, the place that each had in its bag.

With G = ``total_num_blocks[t]`` (W by default), k = G / W and s = ``block_sizes[t]``, an index x of
feature t goes as follows. Indices and sizes count as unsigned. W is at most 2²⁴, and G below 2³¹.

    Boundaries p   Case                 Bucket                             New index
    none           x < s·G              x // (s·k)                         x % (s·k)
    none           any other x          (x % G) // k                       x // G
    given          s is not 0           the w with p[w] ≤ x < p[w + 1]     x − p[w]
    given          s is 0               the same, for (x % G)·p[-1] // G   x // G
    given          no bucket holds it   x % W                              x // W
"""

from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu.ops._bucket_rule import BucketRule
from fbgemm_gpu.ops._checks import INDEX_DTYPES, InputError, require, require_dtype
from fbgemm_gpu.ops._registry import operator, shape_of, without_derivative
from fbgemm_gpu.ops._segments import (
    check_indices,
    check_lengths,
    check_weights,
    offsets_of,
    segment_ids_and_positions,
)

Results = tuple[Tensor | None, ...]

_MOST_BUCKETS = 2**24
_HEAD = (
    "Tensor lengths, Tensor indices, bool bucketize_pos, bool sequence, Tensor block_sizes, "
    "SymInt my_size"
)
_LAYOUT = "Tensor? batch_size_per_feature=None, SymInt max_B=-1, Tensor[]? block_bucketize_pos=None"
_TAIL = (
    "bool keep_orig_idx=False, Tensor? total_num_blocks=None, "
    "Tensor? keep_orig_idx_per_feature=None"
)


def _check_sum(lengths: Tensor, name: str, size: int, of: str) -> None:
    total = check_lengths(lengths, name)
    require(total == size, f"the sum of {name} is {total}, but {of} holds {size}")


def _check_multiple(size: int, name: str, unit: int, of: str) -> None:
    require(
        size % unit == 0 if unit else size == 0,
        f"{name} holds {size} entries, which is no multiple of the {unit} of {of}",
    )


def _per_feature(given: Any, name: str, default: list[Any], *dtypes: torch.dtype) -> list[Any]:
    if given is None:
        return default
    if isinstance(given, Tensor):
        require_dtype(given, name, *(dtypes or INDEX_DTYPES))
        given = given.flatten().tolist()
    size, features = len(given), len(default)
    require(size >= features, f"{name} holds {size} entries, but block_sizes holds {features}")
    return given[:features]


def _inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


@without_derivative
@operator(
    f"block_bucketize_sparse_features_inference({_HEAD}, Tensor? weights=None, {_LAYOUT}, "
    f"bool return_bucket_mapping=False, {_TAIL}) "
    "-> (Tensor, Tensor, Tensor?, Tensor?, Tensor?, Tensor?)"
)
def block_bucketize_inference(
    lengths: Tensor,
    indices: Tensor,
    bucketize_pos: bool,
    sequence: bool,
    block_sizes: Tensor,
    my_size: int,
    weights: Tensor | None = None,
    batch_size_per_feature: Tensor | None = None,
    max_B: int = -1,
    block_bucketize_pos: list[Tensor] | None = None,
    return_bucket_mapping: bool = False,
    keep_orig_idx: bool = False,
    total_num_blocks: Tensor | None = None,
    keep_orig_idx_per_feature: Tensor | None = None,
) -> Results:
    """As ``block_bucketize_sparse_features``, with a sixth result: each index's bucket [N].

    >>> lengths, indices, blocks = torch.tensor([3]), torch.tensor([7, 1, 5]), torch.tensor([4])
    >>> ops.block_bucketize_sparse_features_inference(
    ...     lengths, indices, False, True, blocks, 2, return_bucket_mapping=True)[5]
    tensor([1, 0, 1])
    """
    require_dtype(indices, "indices", *INDEX_DTYPES)
    require(0 < my_size <= _MOST_BUCKETS, f"my_size is {my_size}, outside [1, {_MOST_BUCKETS}]")
    _check_sum(lengths, "lengths", indices.numel(), "indices")
    check_weights(weights, indices.numel(), "indices")
    bags, features = lengths.numel(), block_sizes.numel()
    if batch_size_per_feature is None:
        _check_multiple(bags, "lengths", features, "block_sizes")
    else:
        batches = batch_size_per_feature.flatten()[:features]
        _check_sum(batches, "batch_size_per_feature", bags, "lengths")
    settings = zip(
        _per_feature(
            batch_size_per_feature, "batch_size_per_feature", [bags // max(features, 1)] * features
        ),
        _per_feature(block_sizes, "block_sizes", [0] * features),
        _per_feature(total_num_blocks, "total_num_blocks", [my_size] * features),
        _per_feature(block_bucketize_pos or None, "block_bucketize_pos", [None] * features),
        _per_feature(
            keep_orig_idx_per_feature,
            "keep_orig_idx_per_feature",
            [keep_orig_idx] * features,
            torch.bool,
        ),
        strict=True,
    )
    indices, starts, first_bag = indices.flatten(), offsets_of(lengths), 0
    buckets, locals_ = torch.empty_like(indices), indices.clone()
    for feature, (batch, block_size, blocks, boundaries, keep) in enumerate(settings):
        rule = BucketRule(my_size, block_size, blocks, boundaries)
        rule.check(feature, indices.dtype)
        own = slice(int(starts[first_bag]), int(starts[first_bag + batch]))
        buckets[own], local = rule.locate(indices[own])
        if not keep:
            locals_[own] = local
        first_bag += batch
    bag_ids, positions = segment_ids_and_positions(lengths)
    order = buckets.argsort(stable=True)
    return (
        torch.bincount(buckets.long() * bags + bag_ids, minlength=my_size * bags).to(lengths.dtype),
        locals_[order],
        None if weights is None else weights.index_select(0, order),
        positions[order].to(indices.dtype) if bucketize_pos else None,
        _inverse(order).to(indices.dtype) if sequence else None,
        buckets if return_bucket_mapping else None,
    )


@shape_of(block_bucketize_inference)
def _shape(
    lengths: Tensor,
    indices: Tensor,
    bucketize_pos: bool,
    sequence: bool,
    block_sizes: Tensor | None,
    my_size: int,
    weights: Tensor | None = None,
    *options: Any,
) -> Results:
    wanted = (bucketize_pos, sequence, len(options) > 3 and options[3])
    return (
        lengths.new_empty(my_size * lengths.numel()),
        indices.new_empty(indices.numel()),
        None if weights is None else weights.new_empty(weights.shape),
        *(indices.new_empty(indices.numel()) if flag else None for flag in wanted),
    )


@without_derivative
@operator(
    f"block_bucketize_sparse_features({_HEAD}, Tensor? weights=None, {_LAYOUT}, {_TAIL}) "
    "-> (Tensor, Tensor, Tensor?, Tensor?, Tensor?)"
)
def block_bucketize(*args: Any) -> Results:
    """Sends index x of feature t to bucket ``x // block_sizes[t]``, as ``x % block_sizes[t]``.

    An index past the last bucket goes to bucket ``x % my_size``, as ``x // my_size``.

    lengths: [T·B], or as many as ``batch_size_per_feature`` [T] adds up to; indices: [N];
    block_sizes: [T]; weights: [N] or [N, D]; ``block_bucketize_pos``: for each feature, the
    [W + 1] boundaries of uneven buckets; ``total_num_blocks``: [T], where a bucket holds
    several blocks. ``keep_orig_idx``, or its bool [T] form, leaves the indices as they are.

    Returns lengths [W·T·B], indices [N], weights, positions [N] if ``bucketize_pos``, and, if
    ``sequence``, where each index went [N].

    >>> lengths, indices, blocks = torch.tensor([2, 1]), torch.tensor([7, 1, 5]), torch.tensor([4])
    >>> ops.block_bucketize_sparse_features(lengths, indices, False, True, blocks, 2)
    (tensor([1, 0, 1, 1]), tensor([1, 3, 1]), None, None, tensor([1, 0, 2]))
    """
    no_mapping = (False, *args[10:]) if len(args) > 10 else ()
    return block_bucketize_inference(*args[:10], *no_mapping)[:5]


@shape_of(block_bucketize)
def _(*args: Any) -> Results:
    return _shape(*args[:7])[:5]


@without_derivative
@operator(
    f"block_bucketize_sparse_features_2d_weights({_HEAD}, Tensor weights, SymInt weights_dim=1, "
    f"{_LAYOUT}, {_TAIL}) -> (Tensor, Tensor, Tensor, Tensor?, Tensor?)"
)
def block_bucketize_2d_weights(*args: Any) -> Results:
    """As ``block_bucketize_sparse_features``, with weights of shape [N, weights_dim].

    >>> lengths, indices, blocks = torch.tensor([2]), torch.tensor([7, 1]), torch.tensor([4])
    >>> ops.block_bucketize_sparse_features_2d_weights(
    ...     lengths, indices, False, False, blocks, 2, torch.tensor([[1.0, 2], [3, 4]]), 2)[2]
    tensor([[3., 4.], [1., 2.]])
    """
    size, weights, width = args[1].numel(), args[6], args[7] if len(args) > 7 else 1
    require(
        width >= 0 and weights.numel() == size * width,
        f"weights holds {weights.numel()} elements, "
        f"not a weights_dim of {width} for each of {size} indices",
    )
    return block_bucketize(*args[:6], weights.reshape(size, width), *args[8:])


@shape_of(block_bucketize_2d_weights)
def _(*args: Any) -> Results:
    weights = args[6].new_empty(args[1].numel(), args[7] if len(args) > 7 else 1)
    return _shape(*(*args[:6], weights))[:5]


@without_derivative
@operator(
    "bucketize_sparse_features(Tensor lengths, Tensor indices, bool bucketize_pos, "
    "SymInt my_size, Tensor? weights=None) -> (Tensor, Tensor, Tensor?, Tensor?)"
)
def bucketize(
    lengths: Tensor,
    indices: Tensor,
    bucketize_pos: bool,
    my_size: int,
    weights: Tensor | None = None,
) -> Results:
    """Sends index x to bucket ``x % my_size``, as ``x // my_size``.

    lengths: [S]; indices, weights: [N]. Returns lengths [W·S], indices, weights and positions.

    >>> ops.bucketize_sparse_features(torch.tensor([3]), torch.tensor([7, 4, 5]), True, 2)
    (tensor([1, 2]), tensor([2, 3, 2]), None, tensor([1, 0, 2]))
    """
    no_blocks = torch.zeros(1, dtype=torch.int64)
    return block_bucketize(lengths, indices, bucketize_pos, False, no_blocks, my_size, weights)[:4]


@shape_of(bucketize)
def _(lengths: Tensor, indices: Tensor, bucketize_pos: bool, *options: Any) -> Results:
    return _shape(lengths, indices, bucketize_pos, False, None, *options)[:4]


@operator(
    "populate_bucketized_permute(Tensor lengths, Tensor bucketized_lengths, "
    "Tensor bucket_mapping) -> Tensor"
)
def populate_bucketized_permute(
    lengths: Tensor, bucketized_lengths: Tensor, bucket_mapping: Tensor
) -> Tensor:
    """Where bucketizing puts each index, given the bucket of each.

    lengths: [S]; bucketized_lengths: [W·S]; bucket_mapping: [N]. Returns [N].

    >>> lengths, split = torch.tensor([3]), torch.tensor([1, 2])
    >>> ops.populate_bucketized_permute(lengths, split, torch.tensor([1, 0, 1]))
    tensor([1, 0, 2])
    """
    bags, given = lengths.numel(), bucketized_lengths.flatten()
    _check_multiple(len(given), "bucketized_lengths", bags, "lengths")
    _check_sum(lengths, "lengths", bucket_mapping.numel(), "bucket_mapping")
    _check_sum(given, "bucketized_lengths", bucket_mapping.numel(), "bucket_mapping")
    sizes = given.reshape(len(given) // max(bags, 1), bags).sum(1)
    buckets = check_indices(bucket_mapping, "bucket_mapping", len(sizes))
    counts = torch.bincount(buckets, minlength=len(sizes))
    if len(wrong := (counts != sizes).nonzero()):
        i = int(wrong[0])
        raise InputError(
            f"bucketized_lengths gives bucket {i} a size of {int(sizes[i])}, "
            f"but bucket_mapping sends {int(counts[i])} there"
        )
    return (
        _inverse(buckets.argsort(stable=True)).to(bucket_mapping.dtype).view(bucket_mapping.shape)
    )


@shape_of(populate_bucketized_permute)
def _(lengths: Tensor, bucketized_lengths: Tensor, bucket_mapping: Tensor) -> Tensor:
    return bucket_mapping.new_empty(bucket_mapping.shape)
