"""The table modules beside one torch.nn.EmbeddingBag for each table, on the same work.

PyTorch trains with sparse gradients and its own optimizer, and serves INT8 and INT4 with its
quantized operators. Its time includes joining the tables' outputs, but not splitting the request.
"""

from collections.abc import Callable
from functools import partial
from itertools import cycle

import torch
from torch import Tensor, nn

from fbgemm_gpu.bench._compare import check_agreement, summary_of
from fbgemm_gpu.bench._measure import Options, Workload, seconds_each
from fbgemm_gpu.bench._tables import (
    EPS,
    LEARNING_RATE,
    UNIFORM,
    Request,
    Tables,
    dlrm,
    fill,
    inference_module,
    train,
    training_steps,
)

Lookup = Callable[[Tensor, Tensor], Tensor]
Pair = tuple[Workload, Workload]  # ours and PyTorch's


def _joined(lookups: list[Lookup], *parts: Request) -> Tensor:
    return torch.cat([look(*part) for look, part in zip(lookups, parts, strict=True)], 1)


def _training(tables: Tables, optimizer: str) -> Pair:
    weights = [torch.empty(shape) for shape in zip(tables.rows, tables.dims, strict=True)]
    for table in weights:
        fill(table)
    bags = [nn.EmbeddingBag.from_pretrained(w, False, mode="sum", sparse=True) for w in weights]
    rule = torch.optim.SGD if optimizer == "EXACT_SGD" else partial(torch.optim.Adagrad, eps=EPS)
    torch_optimizer = rule([bag.weight for bag in bags], LEARNING_RATE)

    def finish() -> None:
        with torch.sparse.check_sparse_tensor_invariants(False):
            torch_optimizer.step()
        torch_optimizer.zero_grad()

    batches = [tables.bags_by_table(request) for request in tables.requests()]
    return train(tables, optimizer), training_steps(partial(_joined, [*bags]), batches, then=finish)


def _torch_lookup(precision: str, codes: Tensor, scale_bias: Tensor | None) -> Lookup:
    if scale_bias is None:
        return nn.EmbeddingBag.from_pretrained(codes.view(torch.float32), mode="sum")
    if precision == "INT4":
        op = torch.ops.quantized.embedding_bag_4bit_rowwise_offsets
    else:
        op = torch.ops.quantized.embedding_bag_byte_rowwise_offsets
        scale_bias = scale_bias.view(torch.float16).float().view(torch.uint8)
    return partial(op, torch.cat([codes, scale_bias], 1))


def _serving(tables: Tables, precision: str) -> Pair:
    module, requests = inference_module(tables, precision), tables.requests(torch.int32)
    lookups = [_torch_lookup(precision, *table) for table in module.split_embedding_weights()]

    def workload(call: Callable[..., Tensor], batches: list) -> Workload:
        turns = cycle(batches)
        return Workload(lambda: call(*next(turns)), lambda: call(*batches[0]))

    split = [tables.bags_by_table(request) for request in requests]
    return workload(module, requests), workload(partial(_joined, lookups), split)


_PAIRS: dict[str, Callable[[], Pair]] = {
    "train_dlrm_adagrad": partial(_training, dlrm(64, 2048), "EXACT_ADAGRAD"),
    "train_uniform_sgd": partial(_training, UNIFORM, "EXACT_SGD"),
    "infer_dlrm_fp32": partial(_serving, dlrm(128, 512), "FP32"),
    "infer_dlrm_int8": partial(_serving, dlrm(128, 512), "INT8"),
    "infer_dlrm_int4": partial(_serving, dlrm(128, 512), "INT4"),
    "infer_one_request": partial(_serving, dlrm(128, 1), "INT8"),
}
ROWS = list(_PAIRS)


def run(options: Options) -> bool:
    print(f"{'':32}{'ours (us)':>12}{'torch (us)':>12}{'speedup':>9}")
    for name in filter(options.selects, ROWS):
        pair = _PAIRS[name]()
        check_agreement(*map(summary_of, pair))
        ours, theirs = seconds_each(*(side.step for side in pair), rounds=options.rounds)
        print(f"{name:32}{ours * 1e6:12.1f}{theirs * 1e6:12.1f}{theirs / ours:9.2f}", flush=True)
    return True
