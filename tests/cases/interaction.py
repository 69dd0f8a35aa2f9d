"""Dot interaction and cross layers. Small whole numbers keep every sum exact in any order."""

import torch

from tests.cases import Case, cases

OURS = "it is ours alone"
FP32, FP16, BF16, FP64 = torch.float32, torch.float16, torch.bfloat16, torch.float64
MIXTURES = [(FP32, FP32, FP32), (BF16, FP32, BF16), (FP32, FP16, FP32), (BF16, BF16, BF16)]


def numbers(dtype, *shape):
    return torch.randint(-4, 5, shape).to(dtype).requires_grad_(dtype == FP64)


def dot_arguments():
    shapes = [(3, 4, 5), (70, 26, 64), (2, 70, 17), (5, 1, 300), (0, 2, 3), (4, 0, 3), (2, 3, 0)]
    typed = [(shape, MIXTURES[i % 4]) for i, shape in enumerate(shapes)]
    for (samples, features, dim), dtypes in [*typed, ((2, 3, 2), [FP64] * 3)]:
        for kept in {dim, 0}:
            count = features + bool(kept)
            rows, columns = torch.triu_indices(count, count, 1)
            any_pairs = torch.randperm(count * count).repeat(2)[:9].int()
            inputs = numbers(dtypes[0], samples, kept), numbers(dtypes[1], samples, features, dim)
            yield *inputs, rows * count + columns if kept else any_pairs, dtypes[2]


@cases("_dot_interaction")
def _():
    for arguments in dot_arguments():
        yield Case(*arguments, peer=OURS)


@cases("_dot_interaction_backward")
def _():
    for dense, features, pairs, dtype in dot_arguments():
        grad = numbers(dtype, len(dense), dense.shape[1] + len(pairs))
        yield Case(grad.detach(), dense.detach(), features.detach(), pairs, peer=OURS)


@cases("_skipping_product")
def _():
    shapes = [(5, 7, 3), (70, 230, 131), (33, 97, 512), (19, 8, 50), (0, 2, 3), (3, 0, 50)]
    for i, (rows, depth, columns) in enumerate([*shapes, *shapes[1:3], (2, 3, 4)]):
        dtype = FP64 if rows == 2 else FP32
        a = numbers(dtype, depth, rows).T if i & 1 != i // 6 else numbers(dtype, rows, depth)
        b = numbers(dtype, columns, depth).T if i & 2 else numbers(dtype, depth, columns)
        bias = numbers(dtype, columns).detach() + 0.5 if i % 5 else None
        a = a.detach().relu().requires_grad_(dtype == FP64)
        yield Case(a, b, bias, i % 3 != 0, peer=OURS)
    yield Case(numbers(FP32, 9, 9).relu(), 1 / numbers(FP32, 9, 64).sign(), None, False, peer=OURS)


def cross_arguments():
    shapes = [(3, 5), (37, 1100), (70, 33), (1, 16), (0, 4), (4, 0)]
    typed = [(shape, MIXTURES[i % 4]) for i, shape in enumerate(shapes)]
    for shape, (first, mixed, last) in [*typed, ((2, 3), [FP64] * 3)]:
        for bias in numbers(last, shape[1]), None:
            yield numbers(first, *shape), numbers(mixed, *shape), bias, numbers(last, *shape)


@cases("_cross")
def _():
    for number, (*factors, previous) in enumerate(cross_arguments()):
        yield Case(*factors, previous if number % 3 else None, peer=OURS)


@cases("_cross_backward")
def _():
    for *factors, grad in cross_arguments():
        yield Case(grad, *factors, peer=OURS)
