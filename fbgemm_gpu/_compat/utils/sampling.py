"""Draws the sizes and indices of synthetic requests."""

import math
from itertools import count

import numpy as np
import torch
from torch import Tensor

from fbgemm_gpu.ops._segments import offsets_of, segment_ids


def random_sizes(
    rng: np.random.Generator, shape: tuple[int, ...], mean: int, sigma: int, kind: str, name: str
) -> np.ndarray:
    """Normal around `mean`, or uniform from `mean` to `sigma`, as FBGEMM reads the two."""
    if kind == "normal":
        return rng.normal(mean, sigma, shape).astype(np.int64).clip(min=0)
    if kind != "uniform":
        raise ValueError(f"the distribution of {name} must be 'normal' or 'uniform', not {kind!r}")
    if sigma < mean:
        raise ValueError(
            f"a uniform {name} runs from {name}={mean} up to sigma_{name}, not {sigma}"
        )
    return rng.integers(mean, sigma + 1, shape)


def uniform_bags(rng: np.random.Generator, lengths: Tensor, rows: int) -> np.ndarray:
    """Flat indices that ascend within each bag."""
    if len(lengths) and (lengths == lengths[0]).all():
        return np.sort(rng.integers(rows, size=(len(lengths), int(lengths[0])))).ravel()
    indices = rng.integers(rows, size=int(lengths.sum()))
    return indices[np.lexsort((indices, segment_ids(lengths).numpy()))]


def zipf_bags(
    rng: np.random.Generator, lengths: Tensor, rows: int, alpha: float, oversample: int
) -> np.ndarray:
    """Flat indices that follow a power law, and are distinct within each bag."""
    longest = int(lengths.max()) if len(lengths) else 0
    if longest > rows:
        raise AssertionError(f"a bag of {longest} distinct indices needs more than E={rows} rows")
    draws = rng.zipf(alpha, (len(lengths), oversample * longest)) - 1
    # The hottest rows complete a bag whose draws repeat too often.
    spares = np.broadcast_to(np.arange(longest), (len(lengths), longest))
    candidates = torch.from_numpy(np.concatenate([draws % rows, spares], 1))
    ranks = torch.ops.fbgemm.bottom_k_per_row(candidates, offsets_of(lengths), True)
    # A stride that shares no factor with the height scatters the hot rows over the table.
    start = min(int(rows * 0.618), 2**62 // rows)
    stride = next(stride for stride in count(start) if math.gcd(stride, rows) == 1)
    return (ranks.flatten().numpy() + 1) * stride % rows
