"""What programs and packages that were written for FBGEMM rely on, beyond the main paths."""

import io
import os

import pytest
import torch

from fbgemm_gpu import sparse_ops, triton, utils
from fbgemm_gpu import split_table_batched_embeddings_ops_training as training
from fbgemm_gpu.experimental.gemm.triton_gemm.fp8_gemm import triton_quantize_fp8_block
from fbgemm_gpu.experimental.gen_ai import quantize
from fbgemm_gpu.split_embedding_inference_converter import SplitEmbInferenceConverter
from fbgemm_gpu.tbe.utils import generate_requests_for_grouped_tables
from fbgemm_gpu.triton import quantize_ref
from fbgemm_gpu.utils import writeback_util
from tests.tbe.support import server, trainer


@pytest.mark.parametrize("optimizer", ["EXACT_ADAGRAD", "EXACT_ROWWISE_ADAGRAD"])
def test_a_replaced_split_helper_chooses_the_first_accumulator(optimizer, monkeypatch):
    original = training.apply_split_helper

    def helper(register, assign, *arguments, uvm_host_mapped):
        def filled(name, value):
            is_sum = name == "momentum1_host"
            assign(name, torch.nn.Parameter(torch.full_like(value, 3)) if is_sum else value)

        original(register, filled, *arguments)

    monkeypatch.setattr(training, "apply_split_helper", helper)
    options = {"optimizer": training.OptimType[optimizer], "learning_rate": 1.0, "eps": 0.0}
    tables = trainer([(3, 4), (2, 4)], **options)
    before = tables.split_embedding_weights()[1].clone()
    tables(torch.tensor([0, 1]), torch.arange(3)).sum().backward()
    torch.testing.assert_close(tables.split_embedding_weights()[1][1], before[1] - 0.5)
    assert not tables.momentum1_host.requires_grad


def test_rows_that_tie_with_the_last_one_kept_are_kept():
    tables = trainer([(6, 4)])
    tables.split_embedding_weights()[0].copy_(torch.tensor([[2.0], [1], [-2], [3], [2], [0]]))
    served = SplitEmbInferenceConverter(training.SparseType.FP32, 0.7).convert_model(tables)
    assert served(torch.arange(6).int(), torch.arange(7).int())[:, 0].tolist() == [
        2,
        0,
        -2,
        3,
        2,
        0,
    ]


@pytest.mark.parametrize("shape", [(4,), (1, 4)])
def test_one_scale_and_bias_serves_all_rows(shape):
    tables = server([(3, 4, "INT8")])
    codes, pair = torch.arange(12, dtype=torch.uint8).view(3, 4), torch.tensor([2, 1]).half()
    tables.assign_embedding_weights([(codes, pair.view(torch.uint8).view(shape))])
    assert torch.equal(tables(torch.arange(3).int(), torch.arange(4).int()), codes * 2.0 + 1)
    with pytest.raises(ValueError, match=r"has \[2, 4\] bytes"):
        tables.assign_embedding_weights([(codes, codes[:2])])


@pytest.mark.parametrize("flags", [(False, False), (False, True), (True, False)])
def test_write_back_passes_the_gradient_of_a_batch_without_indices(flags):
    gradient, indices, offsets = torch.ones(2, 4), torch.zeros(0).long(), torch.zeros(3).long()
    (passed,) = writeback_util.writeback_gradient((gradient,), indices, offsets, [0], *flags)
    assert torch.equal(passed, gradient)


def test_padding_decomposes_as_on_fbgemm():
    class Pad(torch.nn.Module):
        def forward(self, values, offsets):
            return torch.ops.fbgemm.jagged_to_padded_dense(values, [offsets], [2], padding_value=7)

    def targets(program):
        return [str(node.target) for node in program.graph.nodes if node.op == "call_function"]

    inputs = torch.ones(4, 3), torch.tensor([0, 1, 4])
    program = torch.export.export(Pad(), inputs)
    assert targets(program) == ["fbgemm.jagged_to_padded_dense.default"]
    decomposed = program.run_decompositions()
    assert targets(decomposed) == ["fbgemm.jagged_to_padded_dense_forward.default"]
    assert torch.equal(decomposed.module()(*inputs), Pad()(*inputs))


def test_torchaos_quantizer_is_there_as_function_and_operator():
    values, used = torch.randn(2, 3, 5), torch.tensor([3, 1])
    codes, scales = torch.ops.triton.quantize_fp8_row(values, scale_ub=None)
    torch.testing.assert_close(codes.float() * scales[..., None], values, rtol=2**-4, atol=2**-14)
    padded = quantize.quantize_fp8_row(values, None, used, align_rows_to=8)[0].float()
    assert torch.equal(padded[0, :, :5], codes[0].float())
    assert not padded[1, 1:].any() and not padded[..., 5:].any()
    with pytest.raises(NotImplementedError, match="Hopper"):
        quantize.quantize_int4_preshuffle(values)


@pytest.mark.parametrize("shape", [(4, 6), (5, 7), (2, 3, 4), (0, 5)])
def test_unsloths_quantizer_feeds_the_blockwise_product(shape):
    x = torch.randn(shape) * 4 ** torch.arange(shape[-1])
    codes, scales = triton_quantize_fp8_block(x, 2, 3, None)
    blocks = [
        [block.abs().max() for block in rows.split(3, 1)]
        for rows in x.flatten(0, -2).split(2)
        if len(rows)
    ]
    torch.testing.assert_close(scales.flatten(), torch.tensor(blocks).flatten() / 448)
    assert torch.equal(triton_quantize_fp8_block(x, 2, 3, k_major=False)[1], scales.T)
    identity, identity_scales = triton_quantize_fp8_block(torch.eye(shape[-1]), 2, 3)
    product = torch.ops.fbgemm.f8f8bf16_blockwise(codes, identity, scales, identity_scales, 2, 2, 3)
    torch.testing.assert_close(product.float(), x, rtol=2**-4 + 2**-8, atol=0)


def test_mx4_under_its_triton_names():
    values = torch.randn(3, 64)
    assert torch.equal(packed := triton.quantize_mx4(values), quantize_ref.py_quantize_mx4(values))
    assert torch.equal(triton.dequantize_mx4(packed), quantize_ref.py_dequantize_mx4(packed))


def test_the_environment_is_restored_after_an_error(monkeypatch):
    monkeypatch.setenv("KEPT", "old")
    with pytest.raises(KeyError), utils.updated_env({"KEPT": "new", "ADDED": "1"}):
        assert (os.environ["KEPT"], os.environ["ADDED"]) == ("new", "1")
        raise KeyError
    assert os.environ["KEPT"] == "old" and "ADDED" not in os.environ


def test_a_file_store_keeps_streams_and_tensors_in_its_folder(tmp_path):
    store = utils.FileStore(str(tmp_path)).write("a/text", io.BytesIO(b"12"))
    assert torch.load(store.write("a/ones", torch.ones(2)).read("a/ones")).tolist() == [1, 1]
    assert store.write("copy", tmp_path / "a/text").read("copy").read() == b"12"
    assert not store.remove("a/text").remove("a/ones").remove_directory("a").exists("a")
    with pytest.raises(ValueError, match="would leave the bucket"):
        store.read("../other")


def test_a_library_fragment_keeps_the_first_definition():
    library = utils.TorchLibraryFragment("fbgemm_test")
    for factor in (2, 3):
        library.define("scale(Tensor x) -> Tensor")
        library.register("scale", {"CPU": lambda x, factor=factor: x * factor})
    assert torch.ops.fbgemm_test.scale(torch.tensor(1)) == 2


def test_the_source_mask_finds_its_own_size():
    mask = sparse_ops.get_source_mask(torch.tensor([2, 0]), torch.tensor([1, 1]))
    assert mask.tolist() == [True, True, False, False]


@pytest.mark.parametrize("B", [4, [2, 5, 1]])
def test_requests_for_shared_tables_fit_them(B):
    layout = {"Ls": [3, 0, 2], "feature_table_map": [1, 0, 1], "Es": [50, 4]}
    requests = generate_requests_for_grouped_tables(2, B, 2, 3, 50, **layout, weighted=True)
    tables, sizes = trainer([(50, 4), (4, 4)], [1, 0, 1]), [B] * 3 if B == 4 else B
    for indices, offsets, weights, by_rank in (request.unpack_4() for request in requests):
        assert offsets.diff().tolist() == [3] * sizes[0] + [0] * sizes[1] + [2] * sizes[2]
        assert tables(indices, offsets, weights, None, by_rank).numel() == 4 * sum(sizes)
    with pytest.raises(ValueError, match="must name each of the 3 tables"):
        generate_requests_for_grouped_tables(2, B, 3, 3, 50, **layout | {"Es": [50, 4, 4]})
