"""Calibration, AUC, unary embeddings and the other small operators around a model's output."""

import torch

from fbgemm_gpu.ops._segments import offsets_of
from tests.cases import Case, cases
from tests.cases.float_formats import GPU_ONLY

# A prediction comes from an exponential, a sum and a quotient, each rounded.
CALIBRATION_TERMS = 3


def logits():
    yield from (torch.randn(50) * 2, torch.randn(7, 1), torch.randn(0))
    yield from (torch.randn(3000), torch.randn(200).half(), torch.randn(200).bfloat16())


def counts(bins):
    examples = torch.randint(30, (bins,)).double()
    return examples, (examples * torch.rand(bins)).round()


def feature(logit, dtype):
    lengths = torch.randint(2, (logit.numel(),), dtype=dtype)
    return torch.randint(-2, 6, (int(lengths.sum()),), dtype=dtype), lengths, 4


@cases("histogram_binning_calibration")
def _():
    for logit in logits():
        yield Case(logit, *counts(20), 0.4, 0.0, 1.0, 10, 0.9, terms=CALIBRATION_TERMS)


@cases("histogram_binning_calibration_by_feature")
def _():
    for logit in logits():
        for dtype in (torch.int64, torch.int32):
            settings = 20, 0.4, 0.0, 1.0, 10, 0.9
            yield Case(
                logit, *feature(logit, dtype), *counts(100), *settings, terms=CALIBRATION_TERMS
            )


@cases("generic_histogram_binning_calibration_by_feature")
def _():
    for logit in logits():
        settings = torch.rand(19).double().sort().values, 0.4, 10, 0.9
        yield Case(
            logit, *feature(logit, torch.int64), *counts(100), *settings, terms=CALIBRATION_TERMS
        )


@cases("batch_auc")
def _():
    for shape, dtype in [
        ((3, 50), torch.float32),
        ((1, 9), torch.float16),
        ((2, 0), torch.float64),
    ]:
        order, labels = torch.rand(shape).argsort(), torch.randint(2, shape).to(dtype)
        yield Case(shape[0], order, labels, torch.rand(shape, dtype=dtype), terms=1, peer=GPU_ONLY)


def unary_request(batch, dtype):
    heights, lengths = torch.tensor([5, 1, 9]), torch.randint(4, (3, batch))
    indices = torch.randint(45, (int(lengths.sum()),)) % heights.repeat_interleave(lengths.sum(1))
    return offsets_of(heights).to(dtype), offsets_of(lengths).to(dtype), indices.to(dtype)


@cases("batched_unary_embeddings")
def _():
    for dtype in (torch.int64, torch.int32):
        yield Case(torch.randn(2, 15, 1), *unary_request(6, dtype), terms=4)
    yield Case(torch.randn(2, 15, 1), *unary_request(0, torch.int64), peer="it refuses no bags")
    weight = torch.randn(2, 15, 1, dtype=torch.float64, requires_grad=True)
    yield Case(weight, *unary_request(6, torch.int64), terms=4, peer="it has no gradient")
    yield Case(torch.randn(9, 15, 1).half(), *unary_request(5, torch.int64), terms=4)
    yield Case(torch.randn(3, 15, 1), *unary_request(3000, torch.int64), terms=4)


@cases("_batched_unary_embeddings_backward")
def _():
    for batch in (6, 0):
        request = unary_request(batch, torch.int64)
        yield Case(torch.randn(2, batch, 3), *request, 15, terms=18, peer=GPU_ONLY)


@cases("bottom_k_per_row")
def _():
    for unique in (True, False):
        values = torch.randint(12, (2, 3, 30))
        yield Case(values, torch.tensor([0, 4]), unique)
        yield Case(values, offsets_of(torch.randint(5, (6,))), unique)
        yield Case(values[0], torch.tensor([0, 2]), unique)


@cases("_grouped_linear")
def _():
    for m, t, k, n in (4, 3, 5, 6), (130, 2, 40, 33), (7, 2, 9, 1), (0, 2, 3, 4), (3, 2, 0, 4):
        whole = (torch.randint(-3, 4, shape).float() for shape in ((t, n), (m, t, k), (t, k, n)))
        yield Case(*whole, peer="FBGEMM has no such operator")


@cases("permute102_baddbmm_permute102")
def _():
    shapes = (3, 6), (4, 3, 5), (3, 5, 6)
    yield Case(*map(torch.randn, shapes), terms=6)
    yield Case(*map(torch.randn, [(2, 70), (13, 2, 300), (2, 300, 70)]), terms=301)
    yield Case(*map(torch.randn, [(3, 1), (4, 3, 5), (3, 5, 1)]), terms=6)
    leaves = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes)
    yield Case(*leaves, terms=6)
