"""How narrow weights are stored."""

import pytest
import torch

from fbgemm_gpu.ops._registry import OPERATORS
from fbgemm_gpu.ops.tbe._layout import DTYPES, Feature, RowFormat, as_layout
from fbgemm_gpu.ops.tbe._optimizers import Settings
from fbgemm_gpu.split_embedding_configs import SparseType
from tests.tbe.support import trainer

NARROW = [format for format in DTYPES if format != RowFormat.FP32]
NATIVE, PLAIN = torch.ops.fbgemm._tbe_update, OPERATORS["_tbe_update"].plain


def stored(update, format, values, is_stochastic):
    """`values`, [rows, dim], as an update stores them."""
    (rows, dim), dtype = values.shape, DTYPES[format]
    weights = torch.zeros(rows * dim).to(dtype)
    layout = as_layout([Feature(0, 0, rows, dim, dim * dtype.itemsize, format)])
    batch = torch.arange(rows), torch.tensor([0, rows]), None, 2, 0, None, values
    settings = Settings(stochastic_rounding=is_stochastic).as_tensor()
    update(weights, layout, *batch, settings, torch.tensor(-1.0), torch.tensor([9, 4]), *[None] * 6)
    return weights.view(rows, dim).float()


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def awkward_values():
    sizes = torch.randn(64, 37) * 2.0 ** torch.randint(-28, 18, (64, 37))
    ties = (
        torch.arange(37 * 8).view(8, 37)
        / 2.0 ** torch.tensor([4, 8, 10, 11, 12, 20, 25, 26])[:, None]
    )
    special = torch.tensor([0, torch.inf, -torch.inf, torch.nan, 448, 464, 240, 65504, 65520, 3e38])
    huge = torch.finfo(torch.float32).max / 2.0 ** torch.arange(0, 111, 3)[None]
    return torch.cat([sizes, ties, -ties, huge, -huge, special.repeat(4)[None, :37]])


@pytest.mark.parametrize("format", NARROW)
def test_nearest_is_pytorchs_but_fp8_saturates(format, isa):
    values, dtype = awkward_values(), DTYPES[format]
    limit = torch.finfo(dtype).max if dtype.itemsize == 1 else torch.inf
    assert_identical(
        stored(NATIVE, format, values, False), values.clamp(-limit, limit).to(dtype).float()
    )


@pytest.mark.parametrize("format", NARROW)
def test_random_rounding_has_the_bits_of_its_twin(format, isa):
    values = awkward_values()
    assert_identical(stored(NATIVE, format, values, True), stored(PLAIN, format, values, True))


@pytest.mark.parametrize("format", NARROW)
@pytest.mark.parametrize("value", [1.5003, -0.2171, 3e-6, -0.0009, 0.75])
def test_random_rounding_picks_a_neighbour_without_bias(format, value):
    results = stored(NATIVE, format, torch.full((4096, 32), value), True).double()
    low, high = results.min(), results.max()
    assert low <= torch.tensor(value) <= high and len(results.unique()) <= 2
    info = torch.finfo(DTYPES[format])
    assert high - low <= max(abs(value), info.smallest_normal) * max(
        info.eps, 2**-3 * (info.bits == 8)
    )
    # Five standard deviations of the mean of as many coin tosses, in each column and in all.
    assert ((results.mean(0) - value).abs() <= 2.5 * (high - low) / 64 + 1e-12).all()
    assert (results.mean() - value).abs() <= 2.5 * (high - low) / 362 + 1e-12


@pytest.mark.parametrize("precision", ["FP16", "BF16", "NFP8"])
def test_steps_too_small_to_store_add_up(precision):
    def mean_after(is_stochastic):
        options = {"weights_precision": SparseType[precision], "stochastic_rounding": is_stochastic}
        module = trainer([(64, 64)], learning_rate=1e-4, **options)
        module.weights_host.fill_(1.5)
        for _ in range(200):
            module(torch.arange(64), torch.tensor([0, 64])).sum().backward()
        return float(module.weights_host.float().mean())

    assert mean_after(False) == 1.5
    assert mean_after(True) == pytest.approx(1.48, abs=0.004)


def test_the_noise_follows_the_seed():
    def weights_after(seed):
        torch.manual_seed(seed)
        module = trainer([(4, 64)], weights_precision=SparseType.FP16, learning_rate=1e-4)
        module(torch.arange(4), torch.tensor([0, 4])).sum().backward()
        return module.weights_host.tolist(), torch.rand(1).item()

    assert weights_after(5) == weights_after(5)
    assert weights_after(5)[0] != weights_after(6)[0]
    assert weights_after(5)[1] == torch.rand(1, generator=torch.Generator().manual_seed(5)).item()
