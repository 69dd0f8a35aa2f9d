import torch

from tests.cases import Case, cases
from tests.cases.jagged import (
    HALF_SUMS,
    LAYOUT,
    LENGTHS,
    NO_FP64,
    STRAY,
    jagged,
    lengths_of,
    rows_of,
)

PEER_OF = {torch.float64: NO_FP64, torch.float16: HALF_SUMS, torch.bfloat16: HALF_SUMS}


def softmax_inputs():
    yield *jagged(LENGTHS, 3, dtype=torch.float64), 4, NO_FP64
    yield rows_of(9, 2), torch.tensor([2, 2, 7]).int(), 3, STRAY
    yield *jagged(LENGTHS), 5, LAYOUT
    yield *jagged([], 4), 5, True
    for width in (1, 2, 3, 4, 8, 16, 21, 64, 150):
        yield *jagged([*LENGTHS, 37, 300], width), 300, True
    yield *jagged(lengths_of(200, 12), 40), 12, True
    for dtype in (torch.float16, torch.bfloat16):
        yield *jagged(LENGTHS, 19, dtype=dtype), 5, HALF_SUMS


@cases("jagged_softmax", "jagged_softmax_forward")
def _():
    for values, offsets, limit, peer in softmax_inputs():
        yield Case(values, offsets, limit, terms=4, peer=peer)


def has_the_mass_of(probabilities):
    """The rounding of a softmax's gradient is small only while its weights sum to about 1."""
    return lambda _, output, *others: output.double().abs().sum() <= 1.1 * probabilities.sum()


@cases("jagged_softmax_backward")
def _():
    for values, offsets, limit, peer in softmax_inputs():
        output = torch.ops.fbgemm.jagged_softmax_forward(values.detach(), offsets, limit)
        arguments = torch.randn_like(output), output, offsets, limit
        yield Case(*arguments, terms=8, peer=peer, is_defined=has_the_mass_of(output))


def product_shapes():
    """Lengths, their limit, the two dense sizes and the dtype."""
    yield LENGTHS, 4, 3, 2, torch.float64
    yield LENGTHS, 4, 5, 7, torch.float32
    yield [], 4, 2, 3, torch.float32
    yield [0, 0], 4, 2, 3, torch.float32
    for d, t in [(1, 1), (40, 1), (1, 40), (2, 16), (17, 33), (64, 64), (300, 90)]:
        yield [*LENGTHS, 4, 13, 270], 999, d, t, torch.float32
    yield lengths_of(100, 12), 12, 24, 48, torch.float32
    for dtype in (torch.float16, torch.bfloat16):
        yield LENGTHS, 5, 9, 20, dtype


def terms_of(count, dtype):
    """Sums are taken in FP32 at least, so a narrower result is off by its last rounding only."""
    return 2 * count + 2 if dtype.itemsize >= 4 else 2


@cases("jagged_dense_bmm", "jagged_dense_bmm_forward")
def _():
    for lengths, limit, d, t, dtype in product_shapes():
        x, offsets = jagged(lengths, d, dtype=dtype)
        terms, peer = terms_of(d, dtype), PEER_OF.get(dtype, True)
        for y in (rows_of(len(lengths), d, t), rows_of(len(lengths), t, d).mT):
            y = y.to(dtype).requires_grad_(x.requires_grad)
            yield Case(x, offsets, y, limit, terms=terms, peer=peer)
    yield Case(rows_of(9, 2), torch.tensor([2, 2, 7]).int(), rows_of(2, 2, 3), 3, terms=4)
    yield Case(*jagged(LENGTHS, 0), rows_of(5, 0, 3), 9)


@cases("jagged_jagged_bmm", "jagged_jagged_bmm_forward")
def _():
    for lengths, limit, d, t, dtype in product_shapes():
        x, offsets = jagged(lengths, d, dtype=dtype)
        terms, peer = terms_of(int(max(lengths, default=0)), dtype), PEER_OF.get(dtype, True)
        yield Case(x, rows_of(len(x), t, dtype=dtype), offsets, limit, terms=terms, peer=peer)


@cases("batched_dense_vec_jagged_2d_mul", "batched_dense_vec_jagged_2d_mul_forward")
def weighted_sums():
    for lengths, limit, heads, width, dtype in product_shapes():
        heads, limit = min(heads, 3), min(limit, 280)
        a, offsets = jagged(lengths, heads * width, dtype=dtype)
        v = rows_of(len(lengths) * heads, limit, dtype=dtype)
        peer = PEER_OF.get(dtype, len(lengths) > 0 or "it gives an empty batch no columns")
        yield Case(v, a, offsets, terms=terms_of(max(limit, width), dtype), peer=peer)


@cases("batched_dense_vec_jagged_2d_mul_backward")
def _():
    for case in weighted_sums():
        v, a, offsets = (tensor.detach() for tensor in case.args)
        grad = torch.randn_like(torch.ops.fbgemm.batched_dense_vec_jagged_2d_mul(v, a, offsets))
        yield Case(grad, v, a, offsets, terms=case.terms, peer=case.peer)
