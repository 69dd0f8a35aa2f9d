"""Training (rowwise Adagrad, FP32) and serving (INT8) of less usual tables."""

from collections.abc import Callable
from functools import partial

from fbgemm_gpu.bench._measure import Workload
from fbgemm_gpu.bench._tables import Tables, dlrm, infer, train


def _of_widths(*dims: int, rows: int = 200_000, batch: int = 1024) -> Tables:
    return Tables([rows] * len(dims), list(dims), [20] * len(dims), batch)


SHAPES = {
    "odd_widths": _of_widths(1, 3, 7, 17, 33, 50, 101),
    "uneven_widths": _of_widths(12, 20, 36, 52, 100, 132),  # what the peer allows: multiples of 4
    "mixed_widths": _of_widths(4, 8, 16, 32, 64, 128, 256, 512),
    "wide_rows": _of_widths(1024, 2048, rows=50_000, batch=256),
    "one_huge_table": Tables([10_000_000], [64], [40], 4096, skewed=False),
    "tiny_tables": Tables([100] * 400, [16] * 400, [2] * 400, 256),
    "hot_rows": Tables([1_000_000] * 2, [64] * 2, [40] * 2, 2048, skewed=False, hot_share=0.9),
}

_KINDS: dict[str, Callable[..., Workload]] = {"train": train, "infer": infer}

WORKLOADS = {
    **{
        f"{kind}_{name}": partial(build, tables)
        for kind, build in _KINDS.items()
        for name, tables in SHAPES.items()
    },
    "train_wide_rows_sgd": partial(train, SHAPES["wide_rows"], "EXACT_SGD"),
    "train_few_wide_sgd": partial(
        train, Tables([20_000] * 2, [1024] * 2, [4] * 2, 1024, skewed=False), "EXACT_SGD"
    ),
    "train_mean": partial(train, dlrm(64, 2048), pooling="MEAN"),
    "train_weighted": partial(train, dlrm(64, 2048), weighted=True),
    "infer_mean": partial(infer, dlrm(128, 512), pooling="MEAN"),
    "infer_weighted": partial(infer, dlrm(128, 512), weighted=True),
    "infer_int2": partial(infer, dlrm(128, 512), "INT2"),
}
