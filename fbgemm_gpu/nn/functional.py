"""Search, sampled softmax and attention, for retrieval and sequence models."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from fbgemm_gpu._core.errors import UsageError, ensure
from fbgemm_gpu.nn._item_tables import ItemTable, Stored
from fbgemm_gpu.ops.attention import Mask
from fbgemm_gpu.ops.retrieval import inverse_norms

__all__ = ["gather_dot", "jagged_attention", "sampled_softmax_loss", "top_k"]

_ops = torch.ops.fbgemm
_NO_LIMIT = 2**63 - 1
# HSTU's bucket is floor(log(time apart) / 0.301). From bucket 146 on, no int64 reaches one.
_LOG_BOUNDARIES = torch.tensor(
    [min(math.ceil(math.exp(0.301 * bucket)), _NO_LIMIT) for bucket in range(1, 147)], device="cpu"
)


def top_k(
    queries: Tensor,
    rows: Tensor | nn.Module,
    k: int,
    *,
    exclude: Tensor | None = None,
    exclude_offsets: Tensor | None = None,
    table: int | str | None = None,
) -> tuple[Tensor, Tensor]:
    """The `k` rows with the largest inner products, searched exactly and where they lie.

    Args:
        queries: [..., D].
        rows: [E, D] floats, their fused 8-, 4- or 2-bit rowwise codes, or an embedding module.
            One that is keyed by raw ids gives those, and may have fewer than `k` rows.
        exclude: ids to leave out, as [..., M]. Those that are no row, such as -1, are ignored.
        exclude_offsets: [Q + 1], which bound each query's part of a flat `exclude`.
        table: the number or name of one of a module's tables, if it has several.

    Returns:
        FP32 scores and int64 ids, both [..., k], from the best down. Of equal scores the lower id
        comes first, and NaN is above all. Places that no row is left for get -inf and -1.
    """
    ensure(queries.dim() > 0, "queries must be at least 1-D, but has shape []")
    leading = queries.shape[:-1]
    count = math.prod(leading)
    if exclude is not None and exclude_offsets is None:
        ensure(
            exclude.dim() == queries.dim() and exclude.shape[:-1] == leading,
            f"exclude has shape {list(exclude.shape)}, but without exclude_offsets it needs a row "
            f"for each of the queries, {list(queries.shape)}",
        )
        exclude_offsets = torch.arange(count + 1, device=exclude.device) * exclude.shape[-1]
    flat = queries.reshape(count, queries.shape[-1])
    scores, ids = ItemTable(rows, table).search(flat, k, exclude, exclude_offsets)
    return scores.view(*leading, k), ids.view(*leading, k)


def _chosen_rows(
    items: ItemTable, ids: Tensor, dim: int, needs_norms: bool = False
) -> tuple[Stored, Tensor]:
    """The table and `ids`, or else the rows that those name, each once, and the ids' places."""
    if items.is_read_in_place():
        stored = items.stored()
        rows, is_quantized = stored.rows, stored.rows.dtype == torch.uint8
        # Taking all norms, or packing a transpose, pays only if the rows are fewer than the ids.
        is_costly = needs_norms or (not is_quantized and rows.dim() == 2 and rows.stride(1) > 1)
        if not (is_costly and (is_quantized or rows.shape[0] > ids.numel())):
            return stored, ids
    if ids.is_cpu and not torch.compiler.is_compiling():
        one = torch.arange(2, device="cpu")  # bounds one table, one group and one bag
        distinct, places = _ops.jagged_unique_indices(one, one, one * ids.numel(), ids.flatten())[
            2:
        ]
    else:
        distinct, places = ids.unique(return_inverse=True)
    rows = items.rows_at(distinct, dim)
    if items.scales_by_frequency:  # its lookup saw each id once
        ones = torch.ones_like(places).flatten()
        counts = ones.new_zeros(distinct.shape).index_add_(0, places.flatten(), ones)
        rows = rows.detach() + (rows - rows.detach()) / counts[:, None]
    return Stored(rows), places.view_as(ids)


def gather_dot(
    queries: Tensor, weight: Tensor | nn.Module, ids: Tensor, *, table: int | str | None = None
) -> Tensor:
    """``(weight[ids] * queries[:, None]).sum(2)``, without the [N, K, D] tensor in either pass.

    Args:
        queries: [N, D].
        weight: [E, D] floats, whose gradient is dense, or quantized bytes as for `top_k`. An
            embedding module is trained as by its own lookup: sparsely, or in the backward pass.
        ids: [N, K].
        table: the number or name of one of a module's tables, if it has several.

    Returns:
        [N, K], summed in FP32 or FP64.
    """
    ensure(queries.dim() == 2, f"queries must be 2-D, but has shape {list(queries.shape)}")
    stored, ids = _chosen_rows(ItemTable(weight, table), ids, queries.shape[1])
    scores = _ops._gather_dot.default(queries, *stored, ids)
    return scores.to(queries.dtype) if queries.dtype == stored.rows.dtype else scores


def _own_logits(queries: Tensor, items: ItemTable, ids: Tensor, normalize: bool) -> Tensor:
    stored, ids = _chosen_rows(items, ids, queries.shape[1], normalize)
    if not normalize:
        return _ops._gather_dot.default(queries, *stored, ids)
    # Scaling a logit costs about as much as scaling 8 values of a row. A compiler may not know how
    # many rows there are.
    rows = stored.rows
    if not torch.compiler.is_compiling() and rows.numel() <= 8 * ids.numel():
        return _ops._gather_dot.default(queries, rows * inverse_norms(rows), None, ids)
    return _ops._gather_unit_dot.default(queries, rows, ids)


def _shared_logits(queries: Tensor, items: ItemTable, ids: Tensor, normalize: bool) -> Tensor:
    """`ids` holds each query's target, and then the negatives of them all."""
    count, dim = queries.shape
    rows = items.rows_at(ids, dim)
    ensure(rows.shape[1] == dim, f"the rows have {rows.shape[1]} columns, but the queries {dim}")
    rows = rows * inverse_norms(rows) if normalize else rows
    targets, negatives = rows.to(queries.dtype).split([count, ids.shape[0] - count])
    return torch.cat([(queries * targets).sum(1, keepdim=True), queries @ negatives.T], 1)


def sampled_softmax_loss(
    queries: Tensor,
    weight: Tensor | nn.Module,
    targets: Tensor,
    negatives: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    normalize: bool = False,
    log_q: Tensor | None = None,
    remove_accidental_hits: bool = True,
    reduction: Literal["mean", "sum", "none"] = "mean",
    table: int | str | None = None,
) -> Tensor:
    """The cross-entropy of each query's target, among that and some sampled negatives.

    A logit is ``query · row / temperature - log_q``.

    Args:
        queries: [N, D].
        weight: the items' table, as for `gather_dot`.
        targets: [N] ids.
        negatives: [N, K] ids, or [K] that all queries share.
        temperature: a positive number, or a tensor of one that is learnt.
        normalize: whether rows are scaled to an L2 norm of 1. The queries are left as they are.
        log_q: the log of the chance that an id is sampled: [E] by id, or else [N, 1 + K] or
            [1, 1 + K] with the targets first.
        remove_accidental_hits: whether a negative that is its query's target is left out.
    """
    ensure(queries.dim() == 2, f"queries must be 2-D, but has shape {list(queries.shape)}")
    count, items = queries.shape[0], ItemTable(weight, table)
    ensure(
        targets.shape == (count,) and (negatives.dim() == 1 or negatives.shape[:-1] == (count,)),
        f"for N = {count} queries, targets must be [N] and negatives [N, K] or [K], not "
        f"{list(targets.shape)} and {list(negatives.shape)}",
    )
    if isinstance(temperature, Tensor):
        ensure(temperature.numel() == 1, f"temperature has shape {list(temperature.shape)}")
        temperature = temperature.reshape(())
    else:
        is_number = isinstance(temperature, int | float) or hasattr(temperature, "__float__")
        ensure(
            is_number and temperature > 0 and temperature < math.inf,
            "temperature must be a finite number above 0",
        )
    queries = queries.to(torch.promote_types(queries.dtype, torch.float32)) / temperature
    if negatives.dim() == 1:
        logits = _shared_logits(queries, items, torch.cat([targets, negatives]), normalize)
    else:
        logits = _own_logits(queries, items, torch.cat([targets[:, None], negatives], 1), normalize)
    if log_q is not None:
        if log_q.dim() > 1 and log_q.shape[-1] not in (1, logits.shape[1]):
            shapes = f"{list(log_q.shape)}, but the logits have {list(logits.shape)}"
            raise UsageError(f"log_q has shape {shapes}, with the targets first")
        if log_q.dim() == 1:
            own, others = (nn.functional.embedding(x, log_q[:, None]) for x in (targets, negatives))
            log_q = torch.cat([own, others.squeeze(-1).expand(count, -1)], 1)
        logits = logits - log_q.expand_as(logits)
    if remove_accidental_hits:
        is_hit = nn.functional.pad(negatives == targets[:, None], (1, 0))
        logits = logits.masked_fill_(is_hit, -torch.inf)
    first = targets.new_zeros(count, dtype=torch.int64)
    return nn.functional.cross_entropy(logits, first, reduction=reduction)


def jagged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    causal: bool = False,
    *,
    activation: Literal["softmax", "silu"] = "softmax",
    scale: float | None = None,
    weight_scale: float = 1.0,
    position_bias: Tensor | None = None,
    time_bias: Tensor | None = None,
    timestamps: Tensor | None = None,
    query_timestamps: Tensor | None = None,
    time_boundaries: Tensor | None = None,
) -> Tensor:
    """``weight_scale · activation(scale · q·kᵀ + biases)·v`` within each sequence and head.

    Nothing is padded, and both passes take memory linear in the lengths.

    Args:
        q, k: [total, heads, D].
        v: [total, heads, E].
        offsets: [B + 1], where each sequence starts. Rows that none covers give zeros.
        causal: whether a query sees only its own key and the earlier ones.
        scale: 1/√D by default.
        weight_scale: HSTU has 1 over its longest length here.
        position_bias: [2R + 1] or [heads, 2R + 1]. Query i and key j get entry
            ``R + clamp(j - i, -R, R)``.
        time_bias: [T + 1] or [heads, T + 1]. A pair gets the entry that counts the
            `time_boundaries` up to the time between the two.
        timestamps: [total] integers, for `time_bias`.
        query_timestamps: those of the queries, if they differ, as in HSTU.
        time_boundaries: [T] ascending integers. By default they give HSTU's entry,
            ``floor(log(time) / 0.301)``.

    Returns:
        [total, heads, E].
    """
    ensure(
        activation in ("softmax", "silu"), f"activation must be softmax or silu, not {activation!r}"
    )
    ensure(q.dim() == 3, f"q must be [total, heads, D], but has shape {list(q.shape)}")
    ensure(position_bias is None or position_bias.dim() < 3, "position_bias must be 1-D or 2-D")
    query_timestamps = timestamps if query_timestamps is None else query_timestamps
    times = time_boundaries, query_timestamps, timestamps
    if time_bias is None:
        ensure(all(x is None for x in times), "timestamps and time_boundaries need a time_bias")
    elif time_boundaries is None and time_bias.dim() > 0:
        entries = torch.arange(time_bias.shape[-1], device="cpu")[:-1].clamp(max=145)
        times = _LOG_BOUNDARIES[entries].to(q.device, non_blocking=True), *times[1:]
    biases = (
        x.expand(q.shape[1], -1) if x is not None and x.dim() == 1 else x
        for x in (position_bias, time_bias)
    )
    scale = max(q.shape[2], 1) ** -0.5 if scale is None else scale
    options = int(Mask.CAUSAL if causal else Mask.NONE), activation == "silu", scale, weight_scale
    return _ops._attend.default(q, k, v, *biases, offsets, *times, _NO_LIMIT, *options, True)
