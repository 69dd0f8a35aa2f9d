"""Search, products with chosen rows, and attention. Whole numbers keep the first two exact."""

import torch
from torch.utils._pytree import tree_map_only

from fbgemm_gpu.ops._segments import offsets_of
from fbgemm_gpu.ops.tbe._layout import Feature, RowFormat, as_layout
from tests.cases import Case, cases
from tests.cases.interaction import BF16, FP16, FP32, FP64, OURS, numbers

ops = torch.ops.fbgemm


def quantized(height, dim, bits, pair=FP16, is_pair_last=True):
    codes = torch.randint(256, (height, -(-dim * bits // 8)), dtype=torch.uint8)
    scale_bias = torch.stack([2.0 ** torch.randint(-1, 2, (height,)), numbers(FP32, height)], 1)
    parts = codes, scale_bias.to(pair).view(torch.uint8)
    return torch.cat(parts if is_pair_last else parts[::-1], 1)


def in_module(rows, dim, format):
    """The rows, padded, behind another table in flat bytes."""
    padded = torch.nn.functional.pad(rows.view(torch.uint8), (0, 3))
    flat = torch.cat([torch.ones(5, dtype=torch.uint8), padded.flatten()])
    return flat, as_layout([Feature(1, 5, len(rows), dim, padded.shape[1], format)])


def tables():
    """Rows, their layout, their height and their dimension."""
    for dtype, height, dim in (FP32, 7, 3), (FP32, 300, 50), (FP16, 23, 17), (BF16, 9, 64):
        yield numbers(dtype, height, dim), None, height, dim
    for bits, dim, pair in (8, 21, FP32), (8, 8, FP16), (4, 38, FP16), (2, 20, FP16):
        yield quantized(27, dim, bits, pair), None, 27, dim
    yield *in_module(quantized(70, 19, 4, is_pair_last=False), 19, RowFormat.INT4), 70, 19
    yield *in_module(numbers(FP32, 9, 5), 5, RowFormat.FP32), 9, 5
    yield *in_module(numbers(torch.float8_e4m3fn, 20, 9), 9, RowFormat.E4M3FN), 20, 9


def case_of(*arguments):
    """Under another layout, the bytes are no whole numbers."""
    layout = arguments[2]

    def is_defined(_, rows, given, *rest):
        return layout is None or given is None or given.tolist() == layout.tolist()

    return Case(*arguments, peer=OURS, is_defined=is_defined)


@cases("_top_k")
def _():
    for number, (rows, layout, height, dim) in enumerate(tables()):
        yield case_of(numbers(FP32, 1 + number % 3, dim), rows, layout, 3, None, None)
        lengths = torch.randint(height, (5 + number,))
        excluded = torch.randint(-1, height + 1, (int(lengths.sum()),)), offsets_of(lengths).int()
        k = height if number % 3 == 0 else 2
        yield case_of(numbers(FP16, len(lengths), dim), rows, layout, k, *excluded)
    # Threads share the rows, and then the queries.
    for count, height, k in (2, 20_000, 9), (70, 3000, 4), (273, 40, 5), (0, 4, 2), (3, 4, 0):
        rows = quantized(height, 8, 8, FP32)
        yield Case(numbers(FP32, count, 8), rows, None, k, None, None, peer=OURS)


def dot_arguments():
    shapes = [(3, 5), (40, 80), (1, 9), (0, 2), (2, 0), (6, 1)]
    doubles = numbers(FP64, 4, 3), None, 4, 3
    for number, (rows, layout, height, dim) in enumerate([*tables(), doubles]):
        count, chosen = (3, 5) if rows.dtype == FP64 else shapes[number % 6]
        dtype = rows.dtype if rows.is_floating_point() else FP32
        ids = torch.randint(height, (count, chosen), dtype=[torch.int64, torch.int32][number % 2])
        yield numbers(dtype, count, dim), rows, layout, ids, numbers(dtype, count, chosen)


@cases("_gather_dot")
def _():
    for *arguments, _ in dot_arguments():
        yield case_of(*arguments)


@cases("_gather_unit_dot")
def _():
    for queries, rows, _, ids, _ in dot_arguments():
        if rows.is_floating_point():
            yield Case(queries, rows, ids, terms=8, peer=OURS)


@cases("_gather_dot_to_queries")
def _():
    for queries, rows, layout, ids, grad in dot_arguments():
        yield case_of(grad, rows, layout, ids, queries.shape[1])


@cases("_gather_dot_to_rows")
def _():
    for queries, rows, _, ids, grad in dot_arguments():
        if rows.is_floating_point():
            yield Case(grad, queries, ids, len(rows), rows.dtype, peer=OURS)


def attention_arguments():
    short, long = [3, 0, 1, 4], [5, 33, 0, 70]
    for dtype, lengths, heads, dims, limit, mask, is_silu, biases in [
        (FP64, short, 2, (3, 2), 9, 1, True, "position time"),
        (FP64, short, 1, (2, 3), 3, 1, False, "position"),
        (FP64, short, 2, (1, 1), 9, 0, False, "position time"),
        (FP32, short, 2, (3, 2), 9, 1, False, "position time"),
        (FP32, long, 2, (20, 9), 2**63 - 1, 1, False, ""),
        (FP32, long, 1, (8, 17), 66, 0, True, "position time"),
        (FP32, long, 1, (3, 3), 99, 2, False, "time"),
        (FP32, [330], 1, (4, 4), 999, 1, True, "position"),
        (FP16, long, 3, (16, 16), 99, 0, False, ""),
        (BF16, short, 2, (5, 8), 9, 1, True, "time"),
        (FP32, [0], 2, (3, 2), 9, 1, False, "position"),
        (FP32, short, 2, (0, 2), 9, 0, False, ""),
    ]:
        offsets, total = offsets_of(torch.tensor(lengths)), sum(lengths)
        if dtype == FP32 and total:
            offsets, total = offsets.int() + 1, total + 3
        shapes = [(total, heads, dim) for dim in (dims[0], *dims)]
        shapes += [(heads, 5) if name in biases else None for name in ("position", "time")]
        floats = [s and torch.randn(s).to(dtype).requires_grad_(dtype == FP64) for s in shapes]
        times = torch.tensor([1, 4, 4, 900]), *torch.randint(40, (2, total)).cumsum(1)
        factors = 0.5 / max(dims[0], 1) ** 0.5, 0.25 if is_silu else 1.0
        options = limit, mask, is_silu, *factors, False
        yield *floats, offsets, *(times if "time" in biases else [None] * 3), *options
    for dtype, lengths, queries, reach, limit, bias_dtype in [
        (FP64, short, 2, 3, 9, FP64),
        (FP32, short, 3, 4, 3, FP32),
        (FP32, long, 70, 40, 66, FP32),
        (BF16, short, 1, 5, 9, FP32),
        (FP32, [0, 0], 2, 2, 9, FP16),
        (FP32, short, 0, 4, 9, FP32),
    ]:
        count, total = len(lengths), sum(lengths) + 2
        shapes = (count, queries, 3), (total, 1, 3), (total, 1, 2), (count, reach, queries)
        floats = (
            torch.randn(shape).to(own).requires_grad_(dtype == FP64)
            for shape, own in zip(shapes, [dtype, dtype, dtype, bias_dtype], strict=True)
        )
        offsets = offsets_of(torch.tensor(lengths)) + 1
        yield *floats, None, offsets, None, None, None, limit, 0, False, 0.5, 1.0, False


def terms_of(k):
    """A result sums a term for each row. Narrow floats are summed in FP32, and rounded once."""
    return 8 + len(k) * (k.itemsize > 2)


@cases("_attend")
def _():
    for arguments in attention_arguments():
        yield Case(*arguments, terms=terms_of(arguments[1]), peer=OURS)


@cases("_attend_backward")
def _():
    for arguments in attention_arguments():
        arguments = tree_map_only(torch.Tensor, torch.detach, arguments)
        q, _, v = arguments[:3]
        grad = torch.randn(*q.shape[:2], v.shape[2]).to(v.dtype)
        yield Case(grad, *arguments, terms=terms_of(arguments[1]), peer=OURS)
