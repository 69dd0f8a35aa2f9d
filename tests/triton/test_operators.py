"""Each operator's cases, through its Triton kernels, against the CPU."""

import re

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fbgemm_gpu import kernels
from fbgemm_gpu.kernels import _tiles
from fbgemm_gpu.ops._registry import OPERATORS
from tests.cases import GENERATORS, Case, cases_of
from tests.support import op, strided
from tests.views import copied_inputs

# One name for each launcher and set of cases: many operators differ only in name.
_NAMES = {(OPERATORS[n].plain.__wrapped__, *GENERATORS[n]): n for n in kernels.MODULES}
# Which way of its bucket a slot takes depends on timing, so test_growing.py compares the writes.
NAMES = sorted(set(_NAMES.values()) - {"_rowmap_write"})


def suits_the_interpreter(name, case):
    """Larger cases exist to share work among threads, and would take it minutes."""
    most = 100 if "attend" in name else 20_000
    tensors = [x for x in tree_leaves(case.args) if isinstance(x, torch.Tensor)]
    return len(tensors) <= 40 and all(
        x.numel() <= min(most, 3000 if x.dtype in (torch.int32, torch.int64) else most)
        for x in tensors
    )


def fitting_cases(name, device):
    cases = [c for c in cases_of(name) if device == "cuda" or suits_the_interpreter(name, c)]
    for case in cases:
        case.args = tree_map_only(torch.Tensor, torch.Tensor.detach, case.args)
    return cases


@pytest.fixture
def served(monkeypatch):
    """For each call of a launcher, whether it did the work or left it to the plain twin."""
    calls, launcher_of = [], kernels.launcher_of

    def recording(name):
        def launcher(*args):
            result = launcher_of(name)(*args)
            calls.append(result is not NotImplemented)
            return result

        return launcher

    monkeypatch.setattr(kernels, "launcher_of", recording)
    return calls


@pytest.mark.filterwarnings("ignore:.*Repairs in this batch")
@pytest.mark.parametrize("name", NAMES)
def test_kernel_matches_the_cpu(name, device, gpu_op, served):
    for case in fitting_cases(name, device):
        case.assert_same(case.run(gpu_op(name)), case.run(op(name)))
    assert any(served)


@pytest.mark.filterwarnings("ignore:.*Repairs in this batch")
@pytest.mark.parametrize("name", NAMES)
def test_strides_change_nothing(name, device, gpu_op):
    for case in fitting_cases(name, device)[:2]:
        args = tree_map_only(torch.Tensor, strided, case.args)
        case.assert_same((gpu_op(name)(*args), args), case.run(op(name)))


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("jagged_to_padded_dense", "values"),
        ("dense_to_jagged_forward", "dense"),
        ("index_select_dim0", "input (shortened|expanded)"),
        ("permute_multi_embedding", "pooled_embs"),
        ("FloatToFused8BitRowwiseQuantized", "input"),
        ("Fused8BitRowwiseQuantizedToFloat", "input cut"),
        ("FloatToHFP8Quantized", "input"),
        ("f8f8bf16_rowwise", "[XW]Q"),
        ("_gather_dot", "queries"),
        ("_top_k", "queries"),
        ("_attend", "[qkv]"),
        ("_tbe_row_gradients", "gradient (shortened|expanded)"),
    ],
)
def test_views_are_read_where_they_lie(name, inputs, device, gpu_op):
    if device == "cuda":
        pytest.skip("moving a view to the device would count as a copy")
    by_size = {}
    for case in fitting_cases(name, device):
        x = tree_leaves(case.args[-2 if "_tbe" in name else 0])[0]
        if x.dtype != torch.float64 and x.numel() > max(x.shape):
            by_size[x.numel()] = case
    case = by_size[min(by_size)]
    trials = [(case, view) for view in ("cut", "shortened", "transposed", "expanded")]
    assert not [x for x in copied_inputs(op(name), gpu_op(name), trials) if re.match(inputs, x)]


@pytest.mark.parametrize(("mask", "is_silu"), [(1, False), (2, False), (1, True)])
def test_attention_across_tiles(gpu_op, mask, is_silu):
    q, k, v, gradient = torch.randn(4, 48, 1, 20) / 2
    times = torch.tensor([2, 9]), *torch.randint(20, (2, 48))
    biases = torch.randn(2, 1, 3) if is_silu else [None] * 2
    arguments = q, k, v[..., :7], *biases, torch.tensor([1, 4, 4, 4, 47]), *times
    arguments += 40, mask, is_silu, 0.5, 0.25, False
    for name, first in ("_attend", []), ("_attend_backward", [gradient[..., :7]]):
        case = Case(*first, *arguments, terms=48)
        case.assert_same(case.run(gpu_op(name)), case.run(op(name)))


def test_pooling_across_tiles(gpu_op):
    q, k, v, bias = (
        torch.randn(shape) / 2 for shape in [(2, 34, 5), (40, 1, 5), (40, 1, 3), (2, 33, 34)]
    )
    arguments = q, k, v, bias, None, torch.tensor([1, 1, 38]), None, None, None
    arguments += 36, 0, False, 0.5, 1.0, False
    for name, first in ("_attend", []), ("_attend_backward", [torch.randn(2, 34, 3)]):
        case = Case(*first, *arguments, terms=48)
        case.assert_same(case.run(gpu_op(name)), case.run(op(name)))


@pytest.mark.parametrize("groups", [[0, 2, 3, 3], [0, 1, 2, 3], [0, 3, 3, 3]])
def test_duplicates_across_tiles(gpu_op, groups):
    offsets = torch.cat([torch.zeros(1).long(), torch.randint(4, (3 * 130,))]).cumsum(0)
    key_offsets = torch.tensor([0, 0, 90, 200] if groups[1] == 2 else [0, 90, 200, 290])
    case = Case(key_offsets, torch.tensor(groups), offsets, torch.randint(90, (int(offsets[-1]),)))
    name = "jagged_unique_indices"
    case.assert_same(case.run(gpu_op(name)), case.run(op(name)))


def test_a_search_in_parts(gpu_op):
    queries, rows = (torch.randint(-4, 5, (size, 5)).float() for size in (2, 2300))
    rows[7, 0] = torch.nan
    case = Case(queries, rows, None, 3, None, None)
    case.assert_same(case.run(gpu_op("_top_k")), case.run(op("_top_k")))


def test_fp8_product_across_tiles_and_bands(gpu_op):
    """Small integers make every sum exact."""
    rows = _tiles.GEMM_TILE.rows * _tiles.GEMM_BAND + 5
    x, w = (torch.randint(-2, 3, (size, 70)).to(torch.float8_e4m3fn) for size in (rows, 130))
    case = Case(x, w, 2.0 ** torch.randint(3, (rows,)), 2.0 ** torch.randint(3, (130,)))
    case.assert_same(case.run(gpu_op("f8f8bf16_rowwise")), case.run(op("f8f8bf16_rowwise")))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("FloatToFused8BitRowwiseQuantized", ()),
        ("FloatToFusedNBitRowwiseQuantizedSBHalf", (2,)),
        ("FloatToFP8RowwiseQuantized", (True,)),
    ],
)
def test_quantizing_rows_wider_than_a_tile(gpu_op, name, options):
    rows = torch.randn(2, _tiles.QUANTIZE.widest + 12)
    rows[0, -1], rows[1, 0] = 9, -9
    assert torch.equal(gpu_op(name)(rows, *options), op(name)(rows, *options))
