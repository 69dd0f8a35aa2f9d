"""Concatenates the separate inputs of T tables into one input of a table-batched lookup.

The results are int32 indices [N], int32 offsets or lengths, and FP32 weights. A table whose weights
are empty gets weights of 1; if all are empty, so is the result.
"""

import torch
from torch import Tensor

from fbgemm_gpu.ops._checks import INDEX_DTYPES, InputError, require, require_dtype
from fbgemm_gpu.ops._registry import operator, shape_of, without_derivative
from fbgemm_gpu.ops._segments import check_offsets, require_fits, size_or_unbacked

Combined = tuple[Tensor, Tensor, Tensor]

_WITH_OFFSETS = (
    "Tensor[] indices_list, Tensor[] offsets_list, Tensor[] per_sample_weights, "
    "Tensor include_last_offsets"
)
_WITH_LENGTHS = "Tensor[] indices_list, Tensor[] lengths_list, Tensor[] per_sample_weights"


def _narrowed(tensors: list[Tensor], name: str) -> list[Tensor]:
    for table, tensor in enumerate(tensors):
        require_dtype(tensor, name, *INDEX_DTYPES)
        if len(wide := tensor[tensor != tensor.int()]):
            raise InputError(f"{name}[{table}] holds {int(wide[0])}, which int32 cannot")
    return [tensor.flatten().int() for tensor in tensors]


def _require_count(count: int, **sizes: int) -> None:
    for name, size in sizes.items():
        require(size == count, f"{name} holds {size} entries, but indices_list holds {count}")


def _padded(bags: Tensor, batch_size: int | None, value: int, table: int) -> Tensor:
    if batch_size is None:
        return bags
    require(
        len(bags) <= batch_size,
        f"table {table} has {len(bags)} bags, but batch_size is only {batch_size}",
    )
    return torch.cat([bags, bags.new_full((batch_size - len(bags),), value)])


def _combined(
    indices: list[Tensor], bags: list[Tensor], weights: list[Tensor], used: list[int]
) -> Combined:
    """Each table's first `used` indices come first, and the rest of all tables after them."""
    none = bags[0].new_empty(0)
    heads = [own[:count] for own, count in zip(indices, used, strict=True)]
    tails = [own[count:] for own, count in zip(indices, used, strict=True)]
    combined = torch.cat([none, *heads, *tails])
    weighted = any(own.numel() for own in weights)
    all_weights, start = none.new_ones(len(combined) * weighted, dtype=torch.float32), 0
    for table, (own, count) in enumerate(zip(weights, used, strict=True)):
        if own.numel():
            require_dtype(own, "per_sample_weights", torch.float32)
            require(
                own.numel() == len(indices[table]),
                f"per_sample_weights[{table}] holds {own.numel()} weights "
                f"for {len(indices[table])} indices",
            )
            all_weights[start : start + count] = own.flatten()[:count]
        start += count
    return combined, torch.cat(bags), all_weights


@without_derivative
@operator(
    f"tbe_input_combine({_WITH_OFFSETS}) -> (Tensor, Tensor, Tensor)",
    f"padding_fused_tbe_input_combine({_WITH_OFFSETS}, int batch_size) -> (Tensor, Tensor, Tensor)",
)
def combine_with_offsets(
    indices_list: list[Tensor],
    offsets_list: list[Tensor],
    per_sample_weights: list[Tensor],
    include_last_offsets: Tensor,
    batch_size: int | None = None,
) -> Combined:
    """Combines inputs with offsets. ``padding_fused_`` adds empty bags up to ``batch_size``.

    include_last_offsets: bool [T]. The offsets returned include the last. A table has at least one
    bag, and its last takes its remaining indices. But where ``tbe_input_combine`` is given every
    table's last offset, indices past those belong to no bag, and move to the end.

    >>> indices, offsets = [torch.tensor([7, 8]), torch.tensor([9])], [torch.tensor([0, 1])] * 2
    >>> last = torch.tensor([False, True])
    >>> ops.tbe_input_combine(indices, offsets, [torch.empty(0)] * 2, last)[1]
    tensor([0, 1, 2, 3], dtype=torch.int32)
    """
    require_dtype(include_last_offsets, "include_last_offsets", torch.bool)
    has_last = include_last_offsets.flatten().tolist()
    _require_count(
        len(indices_list),
        offsets_list=len(offsets_list),
        per_sample_weights=len(per_sample_weights),
        include_last_offsets=len(has_last),
    )
    require((batch_size or 0) >= 0, f"batch_size is {batch_size}, but must not be negative")
    indices, trim = _narrowed(indices_list, "indices_list"), batch_size is None and all(has_last)
    require_fits(sum(map(len, indices)), torch.int32, "the number of indices")
    starts, used, total = [], [], 0
    for table, (given, last) in enumerate(zip(offsets_list, has_last, strict=True)):
        offsets = check_offsets(given, "offsets", len(indices[table]), f"indices_list[{table}]")
        require(len(offsets) or not last, f"offsets_list[{table}] lacks its last offset")
        if len(offsets) and offsets[0]:
            raise InputError(f"offsets_list[{table}] must start at 0, not {int(offsets[0])}")
        used.append(int(offsets[-1]) if trim else len(indices[table]))
        own = offsets[: len(offsets) - last]
        if len(own) == 0 and batch_size != 0:
            own = offsets.new_zeros(1)
        starts.append(_padded(own, batch_size, used[-1], table).int() + total)
        total += used[-1]
    device = indices[0].device if indices else include_last_offsets.device
    end = torch.tensor([0 if batch_size == 0 else total], dtype=torch.int32, device=device)
    return _combined(indices, [*starts, end], per_sample_weights, used)


@without_derivative
@operator(
    f"tbe_input_combine_with_length({_WITH_LENGTHS}) -> (Tensor, Tensor, Tensor)",
    f"padding_fused_tbe_input_combine_with_length({_WITH_LENGTHS}, int batch_size) "
    "-> (Tensor, Tensor, Tensor)",
)
def combine_with_lengths(
    indices_list: list[Tensor],
    lengths_list: list[Tensor],
    per_sample_weights: list[Tensor],
    batch_size: int | None = None,
) -> Combined:
    """Combines inputs with lengths. ``padding_fused_`` adds empty bags up to ``batch_size``.

    >>> indices, lengths = [torch.tensor([7, 8]), torch.tensor([9])], torch.tensor([[2], [1]])
    >>> weights = [torch.empty(0), torch.tensor([0.5])]
    >>> ops.padding_fused_tbe_input_combine_with_length(indices, list(lengths), weights, 2)[1:]
    (tensor([2, 0, 1, 0], dtype=torch.int32), tensor([1.0000, 1.0000, 0.5000]))
    """
    _require_count(
        len(indices_list),
        lengths_list=len(lengths_list),
        per_sample_weights=len(per_sample_weights),
    )
    require(indices_list, "indices_list must not be empty")
    indices, lengths = (
        _narrowed(indices_list, "indices_list"),
        _narrowed(lengths_list, "lengths_list"),
    )
    bags = [_padded(own, batch_size, 0, table) for table, own in enumerate(lengths)]
    return _combined(indices, bags, per_sample_weights, [len(own) for own in indices])


def _empty(indices: list[Tensor], bags: int, weights: list[Tensor]) -> Combined:
    size = sum(own.numel() for own in indices)
    weighted = any(own.numel() for own in weights)
    return (
        indices[0].new_empty(size, dtype=torch.int32),
        indices[0].new_empty(bags, dtype=torch.int32),
        indices[0].new_empty(size if weighted else 0, dtype=torch.float32),
    )


@shape_of(combine_with_offsets)
def _(
    indices: list[Tensor],
    offsets: list[Tensor],
    weights: list[Tensor],
    has_last: Tensor,
    batch_size: int | None = None,
) -> Combined:
    size = size_or_unbacked(None if batch_size is None else len(indices) * batch_size + 1)
    return _empty(indices, size, weights)


@shape_of(combine_with_lengths)
def _(
    indices: list[Tensor],
    lengths: list[Tensor],
    weights: list[Tensor],
    batch_size: int | None = None,
) -> Combined:
    sizes = [own.numel() if batch_size is None else batch_size for own in lengths]
    return _empty(indices, sum(sizes), weights)
