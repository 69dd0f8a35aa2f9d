"""Histogram binning calibration: predictions move toward the rate observed in their bin."""

import math

import torch
from torch import Tensor

from fbgemm_gpu.ops._checks import FLOAT_DTYPES, INDEX_DTYPES, require, require_dtype
from fbgemm_gpu.ops._registry import operator, shape_of, without_derivative
from fbgemm_gpu.ops._segments import check_lengths, offsets_of


def _predictions(logit: Tensor, positive_weight: float) -> Tensor:
    """Flat FP64 probabilities, corrected for the downsampling of negatives."""
    require_dtype(logit, "logit", *FLOAT_DTYPES)
    require(positive_weight > 0, f"positive_weight must be positive, not {positive_weight}")
    # Bins depend on each rounding here, so these are FBGEMM's.
    shifted = (logit.detach().flatten().double() + math.log(positive_weight)).to(logit.dtype)
    odds_against = (-shifted.double()).exp().float()
    return (1 + odds_against.double()).reciprocal()


def _even_bins(predictions: Tensor, count: int, lower: float, upper: float) -> Tensor:
    require(count > 0, f"there must be at least 1 bin, not {count}")
    require(lower < upper, f"lower_bound is {lower}, but must be below upper_bound, {upper}")
    bins = (predictions / ((upper - lower) / count)).ceil() - 1
    return bins.nan_to_num(0).clamp(0, count - 1).long()


def _first_bins(
    logit: Tensor, values: Tensor, lengths: Tensor, segments: int, bins: int, stored: int
) -> Tensor:
    """Where each sample's histogram starts. That of segment s is number s + 1; 0 takes the rest."""
    require(segments >= 0, f"num_segments must not be negative, but is {segments}")
    require(
        stored >= (segments + 1) * bins,
        f"bin_num_examples has {stored} entries, but {segments} + 1 histograms of {bins} bins "
        f"need {(segments + 1) * bins}",
    )
    require(
        lengths.numel() == logit.numel(),
        f"segment_lengths has {lengths.numel()} entries, but logit has {logit.numel()}",
    )
    require_dtype(values, "segment_value", *INDEX_DTYPES)
    check_lengths(lengths, "segment_lengths", values.numel(), "segment_value")
    segment = torch.nn.functional.pad(values.flatten().long(), (0, 1))[offsets_of(lengths)[:-1]]
    known = (lengths.flatten() == 1) & (segment >= 0) & (segment < segments)
    return (segment + 1) * known * bins


def _blend(
    logit: Tensor,
    predictions: Tensor,
    bins: Tensor,
    examples: Tensor,
    positives: Tensor,
    in_use_after: int,
    weight: float,
) -> tuple[Tensor, Tensor]:
    require(
        examples.numel() == positives.numel(),
        f"bin_num_examples has {examples.numel()} entries, but bin_num_positives has "
        f"{positives.numel()}",
    )
    seen, hits = (counts.detach().flatten()[bins].double() for counts in (examples, positives))
    blended = hits / seen * weight + predictions * (1 - weight)
    return blended.where(seen > in_use_after, predictions).to(logit.dtype).view(logit.shape), bins


@without_derivative
@operator(
    "histogram_binning_calibration(Tensor logit, Tensor bin_num_examples, "
    "Tensor bin_num_positives, float positive_weight, float lower_bound, float upper_bound, "
    "SymInt bin_ctr_in_use_after, float bin_ctr_weight_value) -> (Tensor, Tensor)"
)
def calibrate(
    logit: Tensor,
    examples: Tensor,
    positives: Tensor,
    positive_weight: float,
    lower_bound: float,
    upper_bound: float,
    in_use_after: int,
    weight: float,
) -> tuple[Tensor, Tensor]:
    """Blends each prediction p = sigmoid(logit + log(positive_weight)) with its bin's rate.

    Of K bins, p is in number ⌈p·K / (upper_bound − lower_bound)⌉ − 1, or the nearest that exists.
    Once that has more than ``bin_ctr_in_use_after`` examples, its positive rate gets the weight
    ``bin_ctr_weight_value``.

    logit: N values; bin_num_examples, bin_num_positives: [K]. Returns the predictions, shaped as
    ``logit``, and their bins as int64 [N].

    >>> examples, positives = torch.tensor([[100.0, 0.0], [10.0, 0.0]], dtype=torch.float64)
    >>> logit = torch.tensor([-1.0, 1.0])
    >>> ops.histogram_binning_calibration(logit, examples, positives, 1.0, 0.0, 1.0, 10, 1.0)
    (tensor([0.1000, 0.7311]), tensor([0, 1]))
    """
    predictions = _predictions(logit, positive_weight)
    bins = _even_bins(predictions, examples.numel(), lower_bound, upper_bound)
    return _blend(logit, predictions, bins, examples, positives, in_use_after, weight)


@without_derivative
@operator(
    "histogram_binning_calibration_by_feature(Tensor logit, Tensor segment_value, "
    "Tensor segment_lengths, SymInt num_segments, Tensor bin_num_examples, "
    "Tensor bin_num_positives, SymInt num_bins, float positive_weight, float lower_bound, "
    "float upper_bound, SymInt bin_ctr_in_use_after, float bin_ctr_weight_value) "
    "-> (Tensor, Tensor)"
)
def calibrate_by_feature(
    logit: Tensor,
    values: Tensor,
    lengths: Tensor,
    num_segments: int,
    examples: Tensor,
    positives: Tensor,
    num_bins: int,
    positive_weight: float,
    lower_bound: float,
    upper_bound: float,
    in_use_after: int,
    weight: float,
) -> tuple[Tensor, Tensor]:
    """As ``histogram_binning_calibration``, with a histogram for each value of a sparse feature.

    A sample with the one value s in [0, num_segments) uses histogram s + 1. All others use 0.

    segment_lengths: [N], cutting ``segment_value``; the counts: [(num_segments + 1)·num_bins].

    >>> counts = torch.ones(4, dtype=torch.float64)
    >>> feature = torch.tensor([0]), torch.tensor([0, 1])
    >>> ops.histogram_binning_calibration_by_feature(
    ...     torch.ones(2), *feature, 1, counts, counts, 2, 1.0, 0.0, 1.0, 10, 1.0
    ... )
    (tensor([0.7311, 0.7311]), tensor([1, 3]))
    """
    predictions = _predictions(logit, positive_weight)
    bins = _even_bins(predictions, num_bins, lower_bound, upper_bound)
    bins += _first_bins(logit, values, lengths, num_segments, num_bins, examples.numel())
    return _blend(logit, predictions, bins, examples, positives, in_use_after, weight)


@without_derivative
@operator(
    "generic_histogram_binning_calibration_by_feature(Tensor logit, Tensor segment_value, "
    "Tensor segment_lengths, SymInt num_segments, Tensor bin_num_examples, "
    "Tensor bin_num_positives, Tensor bin_boundaries, float positive_weight, "
    "SymInt bin_ctr_in_use_after, float bin_ctr_weight_value) -> (Tensor, Tensor)"
)
def calibrate_between_boundaries(
    logit: Tensor,
    values: Tensor,
    lengths: Tensor,
    num_segments: int,
    examples: Tensor,
    positives: Tensor,
    bin_boundaries: Tensor,
    positive_weight: float,
    in_use_after: int,
    weight: float,
) -> tuple[Tensor, Tensor]:
    """As ``histogram_binning_calibration_by_feature``, with bins of any widths.

    bin_boundaries: [K − 1], ascending; each belongs to the bin below it. The counts:
    [(num_segments + 1)·K].

    >>> counts = torch.ones(4, dtype=torch.float64)
    >>> feature = torch.tensor([0]), torch.tensor([0, 1])
    >>> ops.generic_histogram_binning_calibration_by_feature(
    ...     torch.ones(2), *feature, 1, counts, counts, torch.tensor([0.9]), 1.0, 10, 1.0
    ... )
    (tensor([0.7311, 0.7311]), tensor([0, 2]))
    """
    boundaries = bin_boundaries.detach().flatten().double().contiguous()
    require((boundaries.diff() >= 0).all(), "bin_boundaries must not decrease")
    count, stored = len(boundaries) + 1, examples.numel()
    require(
        stored == (num_segments + 1) * count,
        f"bin_num_examples has {stored} entries, but {num_segments} + 1 histograms of {count} bins "
        f"have {(num_segments + 1) * count}",
    )
    predictions = _predictions(logit, positive_weight)
    bins = torch.bucketize(predictions, boundaries)
    bins += _first_bins(logit, values, lengths, num_segments, count, stored)
    return _blend(logit, predictions, bins, examples, positives, in_use_after, weight)


@shape_of(calibrate, calibrate_by_feature, calibrate_between_boundaries)
def _(logit: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    return logit.new_empty(logit.shape), logit.new_empty(logit.numel(), dtype=torch.int64)
