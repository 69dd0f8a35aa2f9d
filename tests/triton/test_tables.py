"""The table modules through the Triton kernels, against the same modules on the CPU."""

from itertools import cycle

import pytest
import torch

from fbgemm_gpu.kernels import _tiles
from fbgemm_gpu.split_embedding_configs import SparseType
from tests.cases.tbe import FATAL, IGNORE, WARNING, counter
from tests.devices import OnDevice
from tests.support import op
from tests.tbe import test_rounding as rounding
from tests.tbe.configurations import CONFIGURATIONS, adam, rowwise, using
from tests.tbe.support import (
    MEAN,
    NONE,
    SUM,
    Request,
    assert_near,
    contents,
    request,
    server,
    step,
    trainer,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*Repairs in this batch")

# Pooling, batch sizes and whether there are sample weights.
KINDS = [(SUM, 3, False), (MEAN, 3, True), (NONE, 2, False), (SUM, [[2, 1], [0, 3], [1, 1]], True)]


def assert_trains_as_the_cpu(device, make, next_batch, steps=1):
    ours, theirs = make(), make()
    for number in range(1, steps + 1):
        batch, terms = next_batch(theirs), 16 * number
        batches = [batch if batch.weights is None else batch.with_gradient() for _ in "ab"]
        with OnDevice(device):
            output = step(ours, batches[0], number)
        assert_near(output, step(theirs, batches[1], number), terms)
        if batch.weights is not None:
            assert_near(batches[0].weights.grad, batches[1].weights.grad, 4 * terms)
    for name, expected in theirs.state_dict().items():
        assert_near(ours.state_dict()[name], expected.double(), terms)
    return ours, theirs


@pytest.mark.parametrize(("name", "kind"), list(zip(CONFIGURATIONS, cycle(KINDS))))
def test_every_optimizer_and_decay(device, name, kind):
    pooling, sizes, weighted = kind
    shapes, options = [(7, 6), (4, 6 if pooling == NONE else 10)], CONFIGURATIONS[name]
    assert_trains_as_the_cpu(
        device,
        lambda: trainer(shapes, [1, 0, 1], pooling_mode=pooling, **options),
        lambda module: request(module, sizes, 2, weighted),
        # These change their course in the fourth step.
        steps=4 if name.startswith(("counter", "global")) else 2,
    )


@pytest.mark.parametrize("dim", [1028, _tiles.UPDATE.widest + 1])
def test_wide_rows(device, dim):
    options = rowwise("DECOUPLE", max_norm=0.9)
    assert_trains_as_the_cpu(
        device, lambda: trainer([(2, dim)], **options), lambda module: request(module, 2, 2, True)
    )


def test_states_in_bf16(device):
    dtypes = {"momentum1": SparseType.BF16, "momentum2": SparseType.BF16}
    options = adam("PARTIAL_ROWWISE_ADAM", optimizer_state_dtypes=dtypes)
    assert_trains_as_the_cpu(device, lambda: trainer([(5, 8)], **options), request)


def test_adam_keeps_its_digits_with_the_default_betas(device):
    assert_trains_as_the_cpu(device, lambda: trainer([(5, 8)], **using("ADAM")), request, 2)


def test_a_hot_row_gets_each_gradient_once(gpu_op):
    """Runs start and end inside parts and groups, and one holds a whole group."""
    part = _tiles.PART
    counts = torch.tensor([part**2 - part - 3, part**2 + 2 * part + 5, 1, 0, part - 3, part])
    indices = torch.repeat_interleave(counts)[torch.randperm(int(counts.sum()))]
    gradient = torch.randint(-8, 9, (len(indices), 3)).float()
    layout = trainer([(6, 3)])._layout
    batch = indices, torch.tensor([0, len(indices)]), None, int(NONE), FATAL, None
    rows, sums = gpu_op("_tbe_row_gradients")(layout, *batch, gradient, 3)
    assert rows.tolist() == [0, 1, 2, 4, 5]
    assert torch.equal(sums, torch.zeros(6, 3).index_add_(0, indices, gradient)[rows])


@pytest.mark.parametrize("format", rounding.NARROW)
@pytest.mark.parametrize("is_stochastic", [False, True])
def test_rounding_has_the_bits_of_the_cpu(gpu_op, format, is_stochastic):
    values = rounding.awkward_values()
    rounding.assert_identical(
        rounding.stored(gpu_op("_tbe_update"), format, values, is_stochastic),
        rounding.stored(rounding.NATIVE, format, values, is_stochastic),
    )


@pytest.mark.parametrize("precision", ["FP16", "BF16", "NFP8"])
def test_modules_draw_the_noise_of_the_cpu(device, precision):
    """A rate that is a power of two makes a step the same with and without fused arithmetic."""
    options = using("EXACT_SGD", weights_precision=SparseType[precision])
    batch = Request(torch.tensor([3, 0, 1, 2]), torch.arange(5), None, [[2], [2]])
    ours, theirs = assert_trains_as_the_cpu(
        device, lambda: trainer([(4, 16), (3, 32)], **options), lambda _: batch, 2
    )
    assert contents(ours) == contents(theirs)


@pytest.mark.parametrize(("pooling", "output"), [(SUM, "BF16"), (MEAN, "FP16"), (NONE, "FP32")])
def test_inference_in_every_format(device, pooling, output):
    formats = ("FP32", "FP16", "BF16", "FP8", "INT8", "INT4", "INT2")
    options = {"pooling_mode": pooling, "output_dtype": SparseType[output], "row_alignment": 16}
    module = server([(5, 32, format) for format in formats], **options)
    batch = request(module, 2, 2, weighted=pooling == SUM)
    batch.indices[0] = -1
    with OnDevice(device):
        actual = batch(module)
    module._lookup_dtype = SparseType.FP32.as_int()
    assert_near(actual, batch(module), 16, actual.dtype)


def test_modules_repair_and_count_as_the_cpu(device):
    batch = Request(torch.tensor([2, 99, -7, 1, 0, 4]), torch.tensor([1, 3, 2, 9, 5]), None, [])
    ours, theirs = assert_trains_as_the_cpu(
        device,
        lambda: trainer([(5, 4), (3, 8)], bounds_check_mode=WARNING, **rowwise()),
        lambda _: batch,
    )
    assert ours.bounds_check_warning == theirs.bounds_check_warning > 0
    assert batch.indices[1] == 99


@pytest.mark.parametrize("mode", [WARNING, IGNORE])
def test_an_early_peak_lifts_the_offsets_of_later_tiles(gpu_op, mode):
    tile = _tiles.ELEMENTS.tile().rows
    offsets = torch.arange(3 * tile + 1) // 8
    offsets[5], offsets[-20] = offsets[2 * tile + 40], -3
    indices = torch.randint(-3, 12, (int(offsets[-1]),))
    ours, theirs = [(torch.tensor([9, 4]), indices.clone(), offsets.clone(), mode, counter())
                    for _ in "ab"]  # fmt: skip
    gpu_op("bounds_check_indices")(*ours)
    op("bounds_check_indices")(*theirs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
