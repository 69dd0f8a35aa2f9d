"""Calls that launch every kernel, optimizer and row format, on tensors that have no values."""

import importlib
import pkgutil
import warnings
from itertools import cycle
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fbgemm_gpu.kernels
from fbgemm_gpu.nn import functional
from fbgemm_gpu.ops.tbe._layout import Feature, RowFormat, as_layout, features_of, row_bytes
from fbgemm_gpu.split_embedding_configs import SparseType
from tests.devices import call_on
from tests.tbe.configurations import CONFIGURATIONS
from tests.tbe.support import MEAN, NONE, SUM, trainer

ops = torch.ops.fbgemm
# One configuration for each rule.
RULES = ["sgd", "adagrad", "global_decay", "counter_adagradw", "cowclip_l2", "adam_own_steps"]
RULES += ["partial_adam", "lamb", "partial_lamb", "lars", "nesterov", "rmsprop", "ftrl_power"]
RULES += ["rmsprop_ar"]


class ThroughLaunchers(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        namespace, _, name = op._schema.name.partition("::")
        if namespace == "fbgemm" and name in fbgemm_gpu.kernels.MODULES:
            return call_on("interpreter", op, *args)
        return op(*args, **(kwargs or {}))


def kernels():
    package = fbgemm_gpu.kernels
    for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        for value in vars(importlib.import_module(found.name)).values():
            if hasattr(value, "forms"):
                yield value


def floats(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def integers(*shape):
    return floats(*shape, dtype=torch.int64)


def train(name, precision="FP32", dim=128, pooling=SUM, weighted=False, sizes=None):
    options = CONFIGURATIONS[name] | {"weights_precision": SparseType[precision]}
    module = trainer([(4096, dim)] * 2, device="meta", pooling_mode=pooling, **options)
    weights = floats(8192).requires_grad_() if weighted else None
    output = module(integers(8192), integers(2049), weights, batch_size_per_feature_per_rank=sizes)
    output.backward(torch.empty_like(output))


def serve(format, output=RowFormat.FP16, pooling=SUM):
    size = row_bytes(format, 128, 4)
    stride = -(-size // 16) * 16
    layout = as_layout([Feature(0, 0, 4096, 128, stride, format)])
    batch = integers(8192), integers(2049), None, pooling, 1, integers(1), True
    width = size if output == format else 128
    ops._tbe_lookup(floats(4096 * stride, dtype=torch.uint8), layout, *batch, width, output)


def tables():
    for name, precision in zip(RULES, cycle(["FP32", "FP16", "NFP8", "BF16"]), strict=False):
        train(name, precision)
    train("lamb", dim=8192, pooling=NONE)
    train("rowwise", pooling=MEAN, weighted=True, sizes=[[1000, 24], [500, 524]])
    for format in (RowFormat.INT8, RowFormat.INT4, RowFormat.FP8):
        serve(format)
    serve(RowFormat.INT2, RowFormat.BF16)
    serve(RowFormat.E4M3FNUZ, RowFormat.FP32)
    ops.bounds_check_indices(integers(2), integers(8192), integers(2049), 1, integers(1))


def sparse_gradient():
    """Its size comes from the device, so the launcher cannot run here."""
    from fbgemm_gpu.kernels.tbe._batch import Batch
    from fbgemm_gpu.kernels.tbe._sums import sorted_runs
    from fbgemm_gpu.kernels.tbe._tables import tables_of
    from fbgemm_gpu.kernels.tbe.gradients import sums_of

    layout = trainer([(4096, 128)] * 2, device="meta")._layout
    batch = Batch(
        tables_of(layout, torch.device("meta")), integers(8192), integers(2049), None, SUM, 1
    )
    lookups, gradient, align = batch.lookups_into(floats(1024, 256))
    sums_of(batch.tables, sorted_runs(batch, lookups, gradient, align), 100, align)


def cache():
    """The number of misses comes from the device, so `_cache_admit` cannot run here."""
    from fbgemm_gpu.kernels.cache import chosen_lines

    ids, state = integers(8192), integers(100, 32)
    ops._stacked_ids(torch.tensor([[2048, 0, 9]]), ids, integers(2049), -1)
    ops._cache_find(ids, -1, state)
    chosen_lines(integers(3, 500), state, state, False, state.int())
    ops._cache_copy(floats(4096), floats(4096), integers(500, 3))


def cached_step():
    """Only a GPU's modules have these parts, so they are put together here."""
    from fbgemm_gpu.kernels.filling import Filler

    module, state = trainer([(4096, 128)] * 2, device="meta"), integers(100, 32)
    features = features_of(module._layout)
    filler = Filler(features, [0, 4096], 8192, state, floats(3200, 128), state, False)
    filler.weights = weights = module.weights_host
    batch = weights, module._layout, integers(8192), integers(2049), None, SUM, 0
    output = filler.call(filler.fill(batch[2], 1), "_tbe_lookup", *batch, integers(1), 0, 256, 0)
    numbers = module._settings, torch.tensor(0.1), torch.tensor([0, 0]), *[None] * 6
    filler.call(None, "_tbe_update", *batch, None, output, *numbers)


def maps():
    """Those that wait for the device are launched without their operators."""
    from fbgemm_gpu.kernels import rowmap, unique, zch

    ids, offsets, buckets = integers(8192), integers(2049), integers(99, 16).int()
    index = rowmap._Map([torch.zeros(4).long(), buckets, integers(900, 2)])
    keys = index.keys(ids, "ids")
    rowmap._move(buckets, keys, index.find(keys), True)
    rowmap._Map([index.counts, buckets, index.headers, integers(900, 1).char()]).find(keys)
    index.holes(1, 9)
    with patch.object(unique, "int", lambda _: 9, create=True):
        unique.jagged_unique_indices(integers(5), integers(5), offsets, ids)
    features = torch.tensor([[0], [8192], [0]])
    ops._remap_indices_update_utils(*features, ids, ids, floats(8192), integers(2), [], False)
    ops.pruned_array_lookup(ids.int(), offsets.int(), ids.int(), integers(3))
    ops.pruned_hashmap_lookup(ids.int(), offsets.int(), integers(99, 2).int(), integers(3))
    table = zch._table_of(integers(900, 1), integers(900, 1).int(), None)
    query = ids, None, None, None, 128, True, False, False, -1, -1
    zch._inserted(table, *zch._looked_up(table, None, 0, True, *query), 0, False)


def sparse():
    lengths, ids, offsets = integers(4, 512), integers(8192), integers(2049)
    ops.permute_2D_sparse_data(integers(4), lengths, ids, None, 8192)
    ops.offsets_range(offsets, 8192)
    ops.segment_sum_csr(512, integers(5), lengths)
    ops.asynchronous_complete_cumsum(lengths.flatten())
    ops.block_bucketize_sparse_features(lengths.flatten(), ids, False, True, integers(4), 8)
    uneven = floats(8192), integers(4), -1, [integers(9)] * 4, False, integers(4)
    ops.block_bucketize_sparse_features(
        lengths.flatten(), ids.int(), True, False, integers(4), 8, *uneven
    )
    rows = floats(8192, 64, dtype=torch.bfloat16).requires_grad_()
    ops.jagged_2d_to_dense(rows, offsets, 1).sum().backward()
    ops.jagged_index_select(rows, lengths.flatten(), integers(9), 80)[0].sum().backward()
    ops.group_index_select_dim0([rows], [ids])[0].sum().backward()
    lists = integers(5), integers(4)
    ops.permute_pooled_embs_auto_grad(rows, *lists, *lists).sum().backward()
    ops.permute_multi_embedding([floats(512, 64)] * 2, integers(4, 6), *lists, [128])


def quantization():
    rows = floats(512, 128)
    ops.Fused8BitRowwiseQuantizedToFloat(ops.FloatToFused8BitRowwiseQuantized(rows))
    nibbles = ops.FloatToFusedNBitRowwiseQuantizedSBHalf(rows[:1].half(), 4)
    ops.FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf(nibbles, 4, 5)
    blocks = ops.FloatToPaddedFP8RowwiseQuantized(rows.flatten(), True, 32)
    ops.PaddedFP8RowwiseQuantizedToFloat(blocks, True, 32, rows.numel())
    ops.HFP8QuantizedToFloat(ops.FloatToHFP8Quantized(rows, 4, 15, 0.9375), 4, 15)
    ops.dequantize_mx(ops.quantize_mx(rows, 8, 2, 3, 6.0, 32), 32)


def products():
    codes = floats(256, 512, dtype=torch.float8_e4m3fn)
    ops.f8f8bf16_rowwise(codes, codes, floats(256), floats(256), floats(256))
    rows = floats(8192, 32, dtype=torch.bfloat16).requires_grad_()
    ops.sll_jagged_flash_attention_basic(rows, rows, rows, integers(65), 256, True).sum().backward()
    dense = [floats(64, size, 8, dtype=torch.bfloat16).requires_grad_() for size in (32, 256)]
    pooled = ops.sll_jagged_dense_flash_attention(rows, dense[0], rows, dense[1], integers(65), 256)
    pooled.sum().backward()


def views():
    dense = floats(64, 129, 64)[:, :-1]
    ops.dense_to_jagged(dense, [integers(65)], 4096)
    ops.FloatToFused8BitRowwiseQuantized(dense)
    ops.FloatToHFP8Quantized(dense.mT, 4, 15, 0.9375)
    codes = floats(256, 1024, dtype=torch.float8_e4m3fn)[:, :512]
    ops.f8f8bf16_rowwise(codes, codes, floats(256), floats(256))
    functional.gather_dot(dense[:, -1], floats(1000, 64), integers(64, 129))
    functional.top_k(dense[:, -1], floats(1000, 64), 10)


def retrieval():
    rows, weight = floats(8192, 2, 32).requires_grad_(), floats(1000, 64).requires_grad_()
    biases = {"position_bias": floats(399), "time_bias": floats(129), "timestamps": integers(8192)}
    mixed = functional.jagged_attention(
        rows, rows, rows, integers(65), True, activation="silu", **biases
    )
    functional.gather_dot(mixed.flatten(1), weight, integers(8192, 129)).sum().backward()
    functional.top_k(
        floats(32, 64), floats(100_000, 72, dtype=torch.uint8), 100, exclude=integers(32, 9)
    )
    in_order = floats(32, 64), floats(1000, 64), None, 10, None, None
    fbgemm_gpu.kernels.launcher_of("_top_k")(*in_order, order=integers(900))


def run():
    with ThroughLaunchers(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        of_tables = tables, sparse_gradient, cache, cached_step, maps
        for workload in (*of_tables, sparse, quantization, products, retrieval, views):
            workload()
