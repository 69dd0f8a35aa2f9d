import torch

from fbgemm_gpu.ops._segments import offsets_of
from tests.cases import Case, cases
from tests.cases.jagged import GPU_ONLY, LENGTHS, NO_FP64, PRIVATE, STRAY, jagged, rows_of
from tests.cases.jagged_arithmetic import PEER_OF, has_the_mass_of, terms_of

DTYPES = (torch.float64, torch.float32, torch.bfloat16)
LONG = [*LENGTHS, 70, 129]


def layout(lengths):
    lengths = torch.as_tensor(lengths)
    return lengths, offsets_of(lengths)


def shapes():
    """Lengths, the width of a row, and the dtype."""
    for dtype in DTYPES:
        yield LENGTHS, 3, dtype
    yield LONG, 1, torch.float32
    yield LONG, 20, torch.float32
    yield LONG, 20, torch.float16


@cases("sll_jagged_dense_bmm")
def _():
    for dtype in DTYPES:
        (x, offsets), y = jagged(LENGTHS, 3, dtype=dtype), rows_of(5, 3, 2, dtype=dtype)
        yield Case(x, y, offsets, 4, False, terms=8, peer=PEER_OF.get(dtype, True))


@cases("sll_jagged_jagged_bmm")
def _():
    for dtype in DTYPES:
        (x, offsets), y = jagged(LENGTHS, 3, dtype=dtype), rows_of(11, 2, dtype=dtype)
        yield Case(x, y, offsets, 4, False, terms=8, peer=PEER_OF.get(dtype, True))


@cases("sll_jagged_softmax")
def _():
    yield Case(*jagged(LENGTHS, 3, dtype=torch.float64), 4, peer=STRAY)
    yield Case(*jagged(LENGTHS, 3), 5, False, terms=4)


@cases("sll_jagged_dense_elementwise_add")
def _():
    yield Case(*jagged(LENGTHS, 3), rows_of(5, 4, 3), 4)
    x, offsets = jagged(LENGTHS, 3, dtype=torch.float64)
    yield Case(x, offsets, rows_of(5, 4, 3, dtype=x.dtype), 4, peer=NO_FP64)


@cases("sll_dense_jagged_cat_jagged_out")
def _():
    for dtype in (torch.float64, torch.int64):
        yield Case(rows_of(5, dtype=dtype), *jagged(LENGTHS, dtype=dtype, index=torch.int32), 5)
    a, b = rows_of(2, 3, dtype=torch.float64), rows_of(7, 3, dtype=torch.float64)
    yield Case(a, b, torch.tensor([1, 3, 5]), 2, peer="it takes 1-D values only")


def squares(lengths, dtype):
    sizes, starts = layout(torch.as_tensor(lengths) ** 2)
    return rows_of(int(starts[-1]), dtype=dtype), sizes, starts


@cases("sll_jagged_jagged_bmm_jagged_out")
def jagged_jagged_bmm():
    for lengths, width, dtype in shapes():
        left, right = layout(lengths), layout(lengths[::-1])
        x, y = (rows_of(sum(lengths), width, dtype=dtype) for _ in range(2))
        layouts = (*left, *right, *layout(left[0] * right[0]))
        yield Case(x, y, *layouts, max(lengths), False, terms=terms_of(width, dtype))


@cases("_jagged_outer_product")
def _():
    for case in jagged_jagged_bmm():
        x, y, _, left, _, right, _, starts, limit, _ = case.args
        operands = (x.detach(), y.detach(), left, right)
        yield Case(*operands, limit, None, terms=case.terms, peer=PRIVATE)
        yield Case(*operands, 2, int(starts[-1]), terms=case.terms, peer=PRIVATE)


@cases("sll_array_jagged_bmm_jagged_out")
def _():
    for lengths, width, dtype in shapes():
        (x, *packed), y = squares(lengths, dtype), rows_of(sum(lengths), width, dtype=dtype)
        layouts, limit = (*packed, *layout(lengths), *layout(lengths)), max(lengths) - 1
        yield Case(x, y, *layouts, limit, False, terms=terms_of(limit, dtype))


@cases("_apply_packed_matrices")
def _():
    for case in jagged_jagged_bmm():
        _, y, _, left, _, right, _, starts, limit, _ = case.args
        operands = (rows_of(int(starts[-1]), dtype=y.dtype).detach(), y.detach(), left, right)
        terms = terms_of(limit, y.dtype)
        for transposed in (False, True):
            yield Case(*operands, limit - 1, len(y) + 1, transposed, terms=terms, peer=PRIVATE)


@cases("sll_jagged2_softmax")
def softmax():
    for lengths, _, dtype in shapes():
        x, _, starts = squares(lengths, dtype)
        for transpose in (False, True):
            yield Case(x, layout(lengths)[1], starts, max(lengths), transpose, terms=4)


@cases("_square_softmax_backward")
def _():
    for case in softmax():
        x, offsets, starts, limit, transpose = case.args
        output = torch.ops.fbgemm.sll_jagged2_softmax(x.detach(), offsets, starts, limit, transpose)
        arguments = torch.randn_like(output), output, offsets, starts, transpose
        yield Case(*arguments, terms=8, peer=PRIVATE, is_defined=has_the_mass_of(output))


@cases("sll_jagged2_to_padded_dense")
def _():
    for dtype in DTYPES:
        x, _, starts = squares(LENGTHS, dtype)
        yield Case(x, starts, 4, 0.0, peer="it refuses squares that are too large")
        yield Case(x, starts.int(), 6, -1.5)


@cases("sll_jagged_dense_elementwise_mul_jagged_out")
def _():
    for dtype in DTYPES:
        x, _, starts = squares(LENGTHS, dtype)
        yield Case(x, rows_of(6, 6, dtype=dtype), torch.tensor(LENGTHS), starts, 6)
    yield Case(x, rows_of(6, 6, dtype=torch.bool), torch.tensor(LENGTHS), starts, 6)


@cases("sll_jagged_self_substraction_jagged_out")
def _():
    for dtype in (*DTYPES, torch.int64):
        starts = layout((torch.tensor(LENGTHS) - 1).clamp(min=0) ** 2)[1]
        yield Case(*jagged(LENGTHS, dtype=dtype), starts, 5)


def attention_inputs(*heads):
    for lengths, width, dtype in shapes():
        q, k, v = (rows_of(*heads, sum(lengths), width, dtype=dtype) for _ in range(3))
        yield q, k, v, layout(lengths)[1], max(lengths) - 1


@cases("sll_jagged_flash_attention_basic")
def _():
    for *inputs, limit in attention_inputs():
        peer = PEER_OF.get(inputs[0].dtype, True)
        yield Case(*inputs, limit, terms=4, peer="its softmax covers the keys that were cut")
        yield Case(*inputs, limit + 2, terms=4, peer=peer)
        yield Case(*inputs, limit + 1, True, terms=4, peer=peer)


@cases("sll_multi_head_jagged_flash_attention")
def _():
    for inputs in attention_inputs(2):
        yield Case(*inputs, terms=4, peer=GPU_ONLY)


@cases("sll_jagged_dense_flash_attention")
def _():
    for dtype in DTYPES:
        (q, offsets), v = jagged(LENGTHS, 3, dtype=dtype), rows_of(11, 3, dtype=dtype)
        k, bias = rows_of(5, 3, 2, dtype=dtype), rows_of(5, 4, 2, dtype=dtype)
        yield Case(q, k, v, bias, offsets, 4, terms=16, peer=PEER_OF.get(dtype, True))
