"""Search, sampled softmax and attention beside PyTorch and, if it is installed, faiss.

We search a million INT8 rows of 64 for the best 100. PyTorch and faiss's flat index get the same
values in FP32, and faiss's 8-bit index quantizes those again. The other rows time both passes.
"""

import importlib.util
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from fbgemm_gpu.bench._measure import Failure, Options, seconds_each
from fbgemm_gpu.nn import functional

ops = torch.ops.fbgemm
Sides = dict[str, Callable[[], Tensor]]  # ours first


def _search(count: int) -> Sides:
    rows = ops.FloatToFused8BitRowwiseQuantized(torch.randn(1_000_000, 64))
    queries, values = torch.randn(count, 64), ops.Fused8BitRowwiseQuantizedToFloat(rows)
    sides: Sides = {
        "ours": lambda: functional.top_k(queries, rows, 100)[0],
        "torch": lambda: (queries @ values.T).topk(100)[0],
    }
    if importlib.util.find_spec("faiss"):
        faiss = importlib.import_module("faiss")
        faiss.omp_set_num_threads(torch.get_num_threads())
        for name in "Flat", "SQ8":
            index = faiss.index_factory(64, name, faiss.METRIC_INNER_PRODUCT)
            index.train(values.numpy())
            index.add(values.numpy())
            search = partial(index.search, queries.numpy(), 100)
            sides[f"faiss {name}"] = partial(lambda search: torch.from_numpy(search()[0]), search)
    return sides


def _sampled(positions: int, negatives: int, items: int, dim: int) -> Sides:
    queries, weight = (torch.randn(n, dim).mul(0.2).requires_grad_() for n in (positions, items))
    ids = torch.randint(items, (positions, 1 + negatives))

    def ours() -> Tensor:
        arguments = queries, weight, ids[:, 0], ids[:, 1:]
        return functional.sampled_softmax_loss(*arguments, remove_accidental_hits=False)

    def plain() -> Tensor:
        if items < dim * negatives:  # where scoring all items is the faster way
            logits = (queries @ weight.T).gather(1, ids)
        else:
            logits = (nn.functional.embedding(ids, weight) @ queries[..., None]).squeeze(2)
        return nn.functional.cross_entropy(logits, torch.zeros(positions, dtype=torch.int64))

    def step(loss: Callable[[], Tensor]) -> Tensor:
        return torch.autograd.grad(loss(), (queries, weight))[0]

    return {"ours": partial(step, ours), "torch": partial(step, plain)}


def _attention(batch: int, longest: int, heads: int, dim: int) -> Sides:
    lengths = (torch.rand(batch) ** 2 * (longest - 5)).long() + 5
    offsets, width = ops.asynchronous_complete_cumsum(lengths), int(lengths.max())
    grad, q, k, v = (torch.randn(int(offsets[-1]), heads, dim, requires_grad=True) for _ in "gqkv")
    inputs = q, k, v

    def plain() -> Tensor:
        q, k, v = (
            ops.jagged_to_padded_dense(x, [offsets], [width]).transpose(1, 2) for x in inputs
        )
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return ops.dense_to_jagged(mixed.transpose(1, 2), [offsets])[0]

    def step(attend: Callable[[], Tensor]) -> Tensor:
        return torch.autograd.grad(attend(), inputs, grad)[0]

    ours = partial(functional.jagged_attention, *inputs, offsets, True)
    return {"ours": partial(step, ours), "torch": partial(step, plain)}


_SIDES: dict[str, Callable[[], Sides]] = {
    "top_k_one_query": partial(_search, 1),
    "top_k_32_queries": partial(_search, 32),
    "sampled_softmax_small": partial(_sampled, 8192, 128, 4000, 50),
    "sampled_softmax_large": partial(_sampled, 4096, 256, 200_000, 128),
    "attention_short": partial(_attention, 128, 200, 2, 32),
    "attention_long": partial(_attention, 16, 1024, 4, 64),
}
ROWS = list(_SIDES)


def run(options: Options) -> bool:
    print(f"{'':24}{'ours (ms)':>10}  speedup over")
    for row in filter(options.selects, ROWS):
        torch.manual_seed(0)
        sides = _SIDES[row]()
        expected = sides["ours"]()
        for name, side in sides.items():
            tolerance = 1e-2 if name.endswith("SQ8") else 1e-4
            if not (side() - expected).norm() <= tolerance * expected.norm():
                raise Failure(f"the result of {row} differs from that of {name}")
        ours, *others = seconds_each(*sides.values(), rounds=options.rounds, batches=1)
        ratios = (f"{name} {x / ours:.2f}" for name, x in zip([*sides][1:], others, strict=True))
        print(f"{row:24}{ours * 1e3:10.2f}  {', '.join(ratios)}", flush=True)
    return True
