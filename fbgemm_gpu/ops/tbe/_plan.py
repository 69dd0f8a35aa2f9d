"""A batch, checked and cut into runs of bags that share a feature."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from fbgemm_gpu.ops._checks import INDEX_DTYPES, InputError, require, require_dims, require_dtype
from fbgemm_gpu.ops._segments import segment_ids
from fbgemm_gpu.ops.tbe._bounds import Reporter
from fbgemm_gpu.ops.tbe._layout import Feature, features_of, records_of

SUM, MEAN, UNPOOLED = range(3)


@dataclass(frozen=True)
class Run:
    """Consecutive output vectors of one feature. Without pooling, each index gives one."""

    feature: Feature
    positions: slice  # of its indices
    rows: Tensor  # [indices]
    vector_of: Tensor  # [indices]: the vector that each adds to
    factors: Tensor  # [indices, 1]: its sample weight and, under MEAN, one over its bag's length
    vectors: int
    start: int
    stride: int

    def within(self, output: Tensor) -> Tensor:
        """A view of the run's vectors in a flat, contiguous output or gradient."""
        dim = self.feature.dim
        if self.vectors == 0:
            return output.new_empty(0, dim)
        require(
            self.start >= 0
            and self.stride >= dim
            and self.start + (self.vectors - 1) * self.stride + dim <= len(output),
            f"a feature has {self.vectors} vectors of {dim}, {self.stride} apart from element "
            f"{self.start}, but the output has {len(output)} elements",
        )
        return output[self.start :].unfold(0, dim, min(self.stride, len(output)))[: self.vectors]

    def gradients(self, gradient: Tensor) -> Tensor:
        """The FP32 gradient of each index's row, from the output's flat gradient."""
        return self.within(gradient)[self.vector_of].float() * self.factors


def bags_per_feature(count: int, bags: int) -> int:
    if bags % count:
        raise InputError(
            f"offsets has {bags + 1} entries, but {count} features need a multiple of {count}, "
            "plus 1"
        )
    return bags // count


def _even_blocks(features: list[Feature], bags: int) -> list[list[int]]:
    size = bags_per_feature(len(features), bags)
    *starts, width = accumulate((feature.dim for feature in features), initial=0)
    return [[feature, size, start, width] for feature, start in enumerate(starts)]


def given_blocks(blocks: Tensor, features: int, bags: int) -> list[list[int]]:
    records = records_of(blocks, "blocks", 4)
    for feature, size, _, _ in records:
        require(0 <= feature < features, f"a block has feature {feature}, outside [0, {features})")
        require(size >= 0, f"feature {feature} has a batch size of {size}")
    total = sum(record[1] for record in records)
    require(total == bags, f"the batch sizes add up to {total}, but offsets has {bags} bags")
    return records


class Plan:
    def __init__(
        self,
        layout: Tensor,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None,
        pooling_mode: int,
        bounds_check_mode: int,
        blocks: Tensor | None = None,
        skip_pruned: bool = False,
    ) -> None:
        check_arguments(indices, offsets, per_sample_weights, pooling_mode)
        self.features = features_of(layout)
        self.reporter = Reporter(bounds_check_mode)
        self.offsets = offsets = self.reporter.repaired_offsets(offsets, len(indices))
        if blocks is None:
            records = _even_blocks(self.features, len(offsets) - 1)
        else:
            records = given_blocks(blocks, len(self.features), len(offsets) - 1)
        require(
            pooling_mode != UNPOOLED or len({feature.dim for feature in self.features}) == 1,
            "without pooling all tables need one dimension",
        )
        firsts = list(accumulate((record[1] for record in records), initial=0))
        bounds = offsets[firsts].tolist()
        factors = torch.ones(len(indices), device=indices.device)
        if per_sample_weights is not None:
            factors.copy_(per_sample_weights.detach())
        self.runs = []
        for i, (number, vectors, start, stride) in enumerate(records):
            feature, span = self.features[number], slice(bounds[i], bounds[i + 1])
            rows = self.reporter.repaired_indices(
                indices[span], span.start, feature.table, feature.rows, skip_pruned
            )
            lengths = offsets[firsts[i] : firsts[i + 1] + 1].diff()
            if pooling_mode == UNPOOLED:
                lengths = torch.ones_like(rows)
                vectors, start, stride = len(rows), span.start * feature.dim, feature.dim
            vector_of = segment_ids(lengths)
            own = factors[span] / lengths[vector_of] if pooling_mode == MEAN else factors[span]
            self.runs.append(
                Run(feature, span, rows, vector_of, own[:, None], vectors, start, stride)
            )


def check_arguments(
    indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None, pooling_mode: int
) -> None:
    for tensor, name in ((indices, "indices"), (offsets, "offsets")):
        require_dims(tensor, name, 1)
        require_dtype(tensor, name, *INDEX_DTYPES)
    require(
        pooling_mode in (SUM, MEAN, UNPOOLED),
        f"pooling_mode must be 0 (SUM), 1 (MEAN) or 2 (NONE), not {pooling_mode}",
    )
    if per_sample_weights is not None:
        require(pooling_mode != UNPOOLED, "per_sample_weights need a pooling_mode, not NONE")
        require(
            per_sample_weights.shape == indices.shape,
            f"per_sample_weights has shape {list(per_sample_weights.shape)}, but indices has "
            f"shape {list(indices.shape)}",
        )
