"""The search of a table, and products with chosen rows of it.

`rows` is a matrix of floats, or of bytes as the quantize operators give them. With a `layout` of
one feature, it is the flat bytes of a table module. `fbgemm_gpu.nn.functional` describes the rest.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fbgemm_gpu.ops._checks import FLOAT_DTYPES, InputError, require, require_dims, require_dtype
from fbgemm_gpu.ops._features import flat_integers
from fbgemm_gpu.ops._registry import (
    gradient_of,
    operator,
    shape_of,
    without_derivative,
)
from fbgemm_gpu.ops._segments import check_indices, check_offsets, segment_ids
from fbgemm_gpu.ops.jagged._common import (
    REAL_DTYPES,
    delegate,
    gradients,
    require_not_negative,
    require_shape,
    require_size,
    widened,
)
from fbgemm_gpu.ops.rowmap._index import FREE, LAST_SLOT, Index
from fbgemm_gpu.ops.tbe._codecs import decode
from fbgemm_gpu.ops.tbe._layout import CODE_BITS, DTYPES, Feature, as_layout, bytes_of, features_of

ops = torch.ops.fbgemm

# The plain implementations hold about this many decoded values, or scores, at a time.
_CHUNK = 2**20
# As in `torch.nn.functional.normalize`.
_LEAST_NORM = 1e-12


def table_of(rows: Tensor, layout: Tensor | None, dim: int) -> Feature:
    """How the rows are stored, if they lie end to end. FP64 passes for FP32."""
    require(dim > 0, f"the queries must have 1 or more columns, not {dim}")
    if layout is not None:
        require_dtype(rows, "rows", torch.uint8)
        table, *others = features_of(layout)
        require(not others, f"layout must describe 1 table, not {len(layout)}")
        require_size(table.dim, "the width of the rows", dim, "that of the queries")
        return table
    require_dims(rows, "rows", 2)
    height, width = rows.shape
    if rows.dtype != torch.uint8:
        require_dtype(rows, "rows", *REAL_DTYPES)
        require_size(width, "the width of the rows", dim, "that of the queries")
        format = next((code for code, dtype in DTYPES.items() if dtype == rows.dtype), 0)
        return Feature(0, 0, height, dim, width * rows.element_size(), format)
    pair = 8 if width == dim + 8 else 4
    for format, bits in CODE_BITS.items():
        if dim * bits == (width - pair) * 8:
            return Feature(0, 0, height, dim, width, format, 4, 7, pair, 1)
    raise InputError(
        f"rows of {width} bytes are no quantized rows of {dim} values, which the queries have"
    )


def _values(rows: Tensor, layout: Tensor | None, table: Feature, which: Tensor | slice) -> Tensor:
    if rows.dtype != torch.uint8:
        return widened(rows[which])
    return decode(table, (rows if layout is None else table.padded_rows(bytes_of(rows, [])))[which])


def _sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.float64 else torch.float32


def check_factors(x: Tensor, name: str, rows: torch.dtype) -> int:
    """Requires a matrix that can multiply rows of that dtype. Returns its width."""
    require_dims(x, name, 2)
    require_dtype(x, name, *((rows,) if rows == torch.float64 else FLOAT_DTYPES))
    return x.shape[1]


def check_search(
    queries: Tensor, rows: Tensor, layout: Tensor | None, k: int, *excluded: Tensor | None
) -> Feature:
    require(rows.dtype != torch.float64, "rows cannot be torch.float64")
    table = table_of(rows, layout, check_factors(queries, "queries", rows.dtype))
    require(0 <= k <= table.rows, f"k is {k}, outside [0, {table.rows}]")
    ids, offsets = excluded
    require((ids is None) == (offsets is None), "exclude and exclude_offsets go together")
    if offsets is not None:
        sizes = "the size of exclude_offsets", len(queries) + 1, "the number of queries + 1"
        require_size(offsets.numel(), *sizes)
    return table


@without_derivative
@operator(
    "_top_k(Tensor queries, Tensor rows, Tensor? layout, SymInt k, Tensor? exclude, "
    "Tensor? exclude_offsets) -> (Tensor, Tensor)"
)
def top_k(
    queries: Tensor,
    rows: Tensor,
    layout: Tensor | None,
    k: int,
    exclude: Tensor | None,
    exclude_offsets: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """queries: [Q, D]; exclude_offsets: [Q + 1]. Returns FP32 scores and int64 ids, both [Q, k]."""
    table, count = check_search(queries, rows, layout, k, exclude, exclude_offsets), len(queries)
    owners = excluded = queries.new_empty(0, dtype=torch.int64)
    if exclude is not None and exclude_offsets is not None:
        offsets = check_offsets(exclude_offsets, "exclude_offsets", exclude.numel(), "exclude")
        owners = segment_ids(offsets.diff())
        excluded = flat_integers(exclude, "exclude")[int(offsets[0]) : int(offsets[-1])]
    scores, ids = queries.new_empty((count, 0), dtype=torch.float32), owners.new_empty((count, 0))
    step = max(_CHUNK // (count + table.dim), k, 1)
    for first in range(0, table.rows, step):
        values = _values(rows, layout, table, slice(first, first + step))
        numbers = torch.arange(first, first + len(values), device=ids.device).repeat(count, 1)
        is_here = (excluded >= first) & (excluded < first + len(values))
        numbers[owners[is_here], excluded[is_here] - first] = -1
        with torch.autocast(values.device.type, enabled=False):
            scores = torch.cat([scores, queries.float() @ values.T + 0.0], 1)
        ids = torch.cat([ids, numbers], 1)
        order = scores.argsort(dim=1, descending=True, stable=True)
        order = order.gather(1, (ids.gather(1, order) < 0).argsort(dim=1, stable=True)[:, :k])
        scores, ids = scores.gather(1, order), ids.gather(1, order)
    return scores.masked_fill(ids < 0, -torch.inf), ids


@shape_of(top_k)
def _(queries: Tensor, rows: Tensor, layout: Any, k: int, *rest: Any) -> tuple[Tensor, Tensor]:
    shape = queries.shape[0], k
    return rows.new_empty(shape, dtype=torch.float32), rows.new_empty(shape, dtype=torch.int64)


def in_order_of_id(
    map: list[Tensor], layout: Tensor, k: int, exclude: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """A map's ids, their slots, its plane's layout, and the excluded ids' places among them."""
    index = Index(map)
    require(bool(index.planes), "the map has no plane of rows")
    require_not_negative(k, "k")
    slots = (index.headers[: int(index.counts[LAST_SLOT]) + 1, 1] != FREE).nonzero()[:, 0]
    (ids, order), (height, stride) = index.headers[slots, 0].sort(), index.planes[0].shape
    placed = [x._replace(offset=0, rows=height, stride=stride) for x in features_of(layout)]
    if exclude is not None:
        exclude = flat_integers(exclude, "exclude").contiguous()
        exclude = torch.searchsorted(ids, exclude).where(torch.isin(exclude, ids), -1)
    return ids, slots[order], as_layout(placed), exclude


def with_ids(scores: Tensor, places: Tensor, ids: Tensor, k: int) -> tuple[Tensor, Tensor]:
    rest = 0, k - scores.shape[1]
    found = pad(ids, (0, 1), value=-1)[pad(places, rest, value=-1)]
    return pad(scores, rest, value=-torch.inf), found


@without_derivative
@operator(
    "_rowmap_top_k(Tensor queries, Tensor[] map, Tensor layout, SymInt k, Tensor? exclude, "
    "Tensor? exclude_offsets) -> (Tensor, Tensor)"
)
def top_k_by_id(
    queries: Tensor,
    map: list[Tensor],
    layout: Tensor,
    k: int,
    exclude: Tensor | None,
    exclude_offsets: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """As `_top_k` in the first plane of a row map, by raw id. `k` may exceed the rows."""
    ids, slots, layout, places = in_order_of_id(map, layout, k, exclude)
    layout = as_layout([feature._replace(rows=len(ids)) for feature in features_of(layout)])
    rows, count = map[3][slots].flatten(), min(k, len(ids))
    return with_ids(*top_k(queries, rows, layout, count, places, exclude_offsets), ids, k)


@shape_of(top_k_by_id)
def _(queries: Tensor, map: Any, layout: Any, k: int, *rest: Any) -> tuple[Tensor, Tensor]:
    ids = queries.new_empty((queries.shape[0], k), dtype=torch.int64)
    return ids.new_empty(ids.shape, dtype=torch.float32), ids


def check_ids(ids: Tensor, count: int) -> None:
    require_dims(ids, "ids", 2)
    require_size(len(ids), "ids.size(0)", count, "the number of queries")


def _chunks(ids: Tensor, height: int, dim: int, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The ids of a few queries at a time, beside their rows of other matrices."""
    check_ids(ids, len(others[0]))
    checked = check_indices(ids, "ids", height).view(ids.shape)
    step = max(_CHUNK // max(ids.shape[1] * dim, 1), 1)
    return zip(*(x.split(step) for x in (checked, *map(widened, others))), strict=True)


def _chosen(rows: Tensor, layout: Tensor | None, table: Feature, ids: Tensor) -> Tensor:
    return _values(rows, layout, table, ids.flatten()).view(*ids.shape, table.dim)


@operator("_gather_dot(Tensor queries, Tensor rows, Tensor? layout, Tensor ids) -> Tensor")
def gather_dot(queries: Tensor, rows: Tensor, layout: Tensor | None, ids: Tensor) -> Tensor:
    """queries: [N, D]; ids: [N, K]. Returns [N, K] in FP32, or for FP64 rows in FP64."""
    table = table_of(rows, layout, check_factors(queries, "queries", rows.dtype))
    chunks = _chunks(ids, table.rows, table.dim, queries)
    return torch.cat([(_chosen(rows, layout, table, i) * q[:, None]).sum(2) for i, q in chunks])


@shape_of(gather_dot)
def _(queries: Tensor, rows: Tensor, layout: Tensor | None, ids: Tensor) -> Tensor:
    return rows.new_empty(ids.shape, dtype=_sum_dtype(rows.dtype))


@operator(
    "_gather_dot_to_queries(Tensor grad, Tensor rows, Tensor? layout, Tensor ids, SymInt dim) "
    "-> Tensor"
)
def to_queries(grad: Tensor, rows: Tensor, layout: Tensor | None, ids: Tensor, dim: int) -> Tensor:
    """The sum of each query's rows under the weights `grad`, [N, D]."""
    table = table_of(rows, layout, dim)
    check_factors(grad, "grad", rows.dtype)
    require_shape(grad, "grad", *ids.shape)
    chunks = _chunks(ids, table.rows, dim, grad)
    return torch.cat([(_chosen(rows, layout, table, i) * g[..., None]).sum(1) for i, g in chunks])


@shape_of(to_queries)
def _(grad: Tensor, rows: Tensor, layout: Tensor | None, ids: Tensor, dim: int) -> Tensor:
    return rows.new_empty((ids.shape[0], dim), dtype=_sum_dtype(rows.dtype))


@operator(
    "_gather_dot_to_rows(Tensor grad, Tensor queries, Tensor ids, SymInt height, ScalarType dtype) "
    "-> Tensor"
)
def to_rows(grad: Tensor, queries: Tensor, ids: Tensor, height: int, dtype: torch.dtype) -> Tensor:
    """The sum of each row's queries under the weights `grad`, [height, D]."""
    dim = check_factors(queries, "queries", dtype)
    check_factors(grad, "grad", dtype)
    require_shape(grad, "grad", *ids.shape)
    sums = queries.new_zeros((height, dim), dtype=_sum_dtype(dtype))
    for i, q, g in _chunks(ids, height, dim, queries, grad):
        sums.index_add_(0, i.flatten(), (g[..., None] * q[:, None]).flatten(0, 1))
    return sums.to(dtype)


@shape_of(to_rows)
def _(grad: Tensor, queries: Tensor, ids: Tensor, height: int, dtype: torch.dtype) -> Tensor:
    return queries.new_empty((height, queries.shape[1]), dtype=dtype)


# The three operators are the derivatives of one sum, over factors, queries and rows. So each one's
# gradients are the other two.
def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*(x for x in inputs if x is None or isinstance(x, Tensor)))


@gradient_of(gather_dot, _save)
def _(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    (queries, rows, layout, ids), needs = ctx.saved_tensors, ctx.needs_input_grad
    return gradients(
        ctx,
        ops._gather_dot_to_queries(grad, rows, layout, ids, queries.shape[1]) if needs[0] else None,
        ops._gather_dot_to_rows(grad, queries, ids, rows.shape[0], rows.dtype)
        if needs[1]
        else None,
    )


@gradient_of(to_queries, _save)
def _(ctx: Any, queries: Tensor) -> tuple[Any, ...]:
    (grad, rows, layout, ids), needs = ctx.saved_tensors, ctx.needs_input_grad
    return gradients(
        ctx,
        ops._gather_dot(queries, rows, layout, ids) if needs[0] else None,
        ops._gather_dot_to_rows(grad, queries, ids, rows.shape[0], rows.dtype)
        if needs[1]
        else None,
    )


@gradient_of(to_rows, _save)
def _(ctx: Any, rows: Tensor) -> tuple[Any, ...]:
    (grad, queries, ids), needs = ctx.saved_tensors, ctx.needs_input_grad
    return gradients(
        ctx,
        ops._gather_dot(queries, rows, None, ids) if needs[0] else None,
        ops._gather_dot_to_queries(grad, rows, None, ids, queries.shape[1]) if needs[1] else None,
    )


def _row_products(x: Tensor, rows: Tensor) -> Tensor:
    own = torch.arange(rows.shape[0], device=rows.device)[:, None]
    return ops._gather_dot.default(x, rows, None, own)


def inverse_norms(rows: Tensor) -> Tensor:
    """[E, 1], in FP32 or FP64."""
    return _row_products(rows, rows).clamp(min=_LEAST_NORM**2).sqrt().reciprocal()


def _at(column: Tensor, ids: Tensor) -> Tensor:
    return column.flatten().index_select(0, ids.flatten()).view(ids.shape)


@operator("_gather_unit_dot(Tensor queries, Tensor rows, Tensor ids) -> Tensor")
def gather_unit_dot(queries: Tensor, rows: Tensor, ids: Tensor) -> Tensor:
    """As `_gather_dot`, with each row of floats scaled to an L2 norm of 1."""
    require_dtype(rows, "rows", *REAL_DTYPES)
    products = delegate(ops._gather_dot.default, queries, rows, None, ids)
    return products * _at(inverse_norms(rows), ids)


@shape_of(gather_unit_dot)
def _(queries: Tensor, rows: Tensor, ids: Tensor) -> Tensor:
    return rows.new_empty(ids.shape, dtype=_sum_dtype(rows.dtype))


@gradient_of(gather_unit_dot, _save)
def _(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    """Makes one array of the table's size, where autograd would make five."""
    (queries, rows, ids), needs = ctx.saved_tensors, ctx.needs_input_grad
    scales, to_queries, sums = inverse_norms(rows), None, None
    factors = grad * _at(scales, ids)
    if needs[0]:
        to_queries = ops._gather_dot_to_queries(factors, rows, None, ids, queries.shape[1])
    if needs[1]:
        sums = ops._gather_dot_to_rows(factors, queries, ids, rows.shape[0], factors.dtype)
        # A change along a row leaves its direction as it is.
        along = (_row_products(sums, rows) * scales * scales).where(scales < 1 / _LEAST_NORM, 0)
        sums = (sums.addcmul if torch.is_grad_enabled() else sums.addcmul_)(rows, along, value=-1)
    return gradients(ctx, to_queries, sums)
