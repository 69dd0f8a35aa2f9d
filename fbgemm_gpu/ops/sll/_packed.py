"""Packed matrices: one for each segment, row-major, one after another in a 1-D tensor."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fbgemm_gpu.ops._checks import InputError, require, require_dims
from fbgemm_gpu.ops._features import flat_integers
from fbgemm_gpu.ops._registry import differentiated_plainly, operator, shape_of
from fbgemm_gpu.ops._segments import check_offsets, check_size_hint, offsets_of, size_or_unbacked
from fbgemm_gpu.ops.jagged._common import (
    by_size,
    product,
    require_not_negative,
    require_reals,
    require_size,
    spans,
)

NO_LIMIT = 2**63 - 1


def require_entries(given: Tensor, name: str, expected: Tensor, source: str) -> None:
    """Requires an argument to repeat what the arguments `source` imply."""
    flat = flat_integers(given, name)
    if torch.equal(flat, expected):
        return
    require_size(len(flat), f"the size of {name}", len(expected), f"the size that {source} give")
    i = int((flat != expected).nonzero()[0])
    raise InputError(f"{name}[{i}] is {int(flat[i])}, but {source} make it {int(expected[i])}")


def packed_starts(rows: Tensor, columns: Tensor) -> Tensor:
    """Where matrices of these sizes start, followed by their total size."""
    require_size(len(columns), "one number of segments", len(rows), "the other")
    fits = (rows.double() * columns).sum() < 2.0**62
    require(fits, "the matrices would hold more than 2^62 elements")
    return offsets_of(rows * columns)


def require_packed(x: Tensor, name: str, starts: Tensor) -> None:
    require_dims(x, name, 1)
    require_size(len(x), f"the size of {name}", int(starts[-1]), "the sum of the matrices' sizes")


def by_shape(rows: Tensor, columns: Tensor, limit: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields segments [S] of one shape, and the elements [S, M, N] of their matrices, once cut."""
    starts = packed_starts(rows, columns)
    for segments, (m, n) in by_size(rows, columns):
        yield segments, spans(starts[segments], m * n).view(-1, m, n)[:, :limit, :limit]


@differentiated_plainly
@operator(
    "_jagged_outer_product(Tensor x, Tensor y, Tensor x_offsets, Tensor y_offsets, int limit, "
    "SymInt? size) -> Tensor"
)
def outer_product(
    x: Tensor, y: Tensor, x_offsets: Tensor, y_offsets: Tensor, limit: int, size: int | None
) -> Tensor:
    """Packs x·yᵀ of each segment. Entries beyond `limit` rows or columns are 0."""
    require_dims(x, "x", 2)
    require_dims(y, "y", 2)
    require_reals(x=x, y=y)
    require_size(y.shape[1], "y.size(1)", x.shape[1], "x.size(1)")
    require_not_negative(limit, "limit")
    left = check_offsets(x_offsets, "x_offsets", len(x), "x")
    right = check_offsets(y_offsets, "y_offsets", len(y), "y")
    output = x.new_zeros(int(packed_starts(left.diff(), right.diff())[-1]))
    check_size_hint(size, "size", len(output))
    for segments, elements in by_shape(left.diff(), right.diff(), limit):
        _, m, n = elements.shape
        output[elements] = product(x[spans(left[segments], m)], y[spans(right[segments], n)].mT)
    return output


@shape_of(outer_product)
def _(x: Tensor, y: Tensor, left: Tensor, right: Tensor, limit: int, size: int | None) -> Tensor:
    return x.new_empty(size_or_unbacked(size))


@differentiated_plainly
@operator(
    "_apply_packed_matrices(Tensor x, Tensor y, Tensor output_offsets, Tensor y_offsets, "
    "int limit, SymInt rows, bool transposed) -> Tensor"
)
def apply_matrices(
    x: Tensor,
    y: Tensor,
    output_offsets: Tensor,
    y_offsets: Tensor,
    limit: int,
    rows: int,
    transposed: bool,
) -> Tensor:
    """Multiplies each matrix of x, cut to `limit` and perhaps transposed, by its segment of y."""
    require_dims(y, "y", 2)
    require_reals(x=x, y=y)
    require_not_negative(limit, "limit")
    left = check_offsets(output_offsets, "output_offsets", rows, "the output")
    right = check_offsets(y_offsets, "y_offsets", len(y), "y")
    stored = (right.diff(), left.diff()) if transposed else (left.diff(), right.diff())
    require_packed(x, "x", packed_starts(*stored))
    output = y.new_zeros(rows, y.shape[1])
    for segments, elements in by_shape(*stored, limit):
        matrices = x[elements].mT if transposed else x[elements]
        _, m, n = matrices.shape
        output[spans(left[segments], m)] = product(matrices, y[spans(right[segments], n)])
    return output


@shape_of(apply_matrices)
def _(x: Tensor, y: Tensor, left: Tensor, right: Tensor, limit: int, rows: int, *_: bool) -> Tensor:
    return y.new_empty(rows, y.shape[1])
