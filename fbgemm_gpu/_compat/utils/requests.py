"""Inputs for tests and benchmarks of embedding modules."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fbgemm_gpu._compat.utils.devices import to_device
from fbgemm_gpu._compat.utils.sampling import random_sizes, uniform_bags, zipf_bags
from fbgemm_gpu._core.errors import UsageError, ensure
from fbgemm_gpu._pickling import published_in
from fbgemm_gpu.ops._segments import check_offsets, offsets_of, ranges


@dataclass
class TBERequest:
    """The arguments of one forward pass."""

    indices: Tensor
    offsets: Tensor
    per_sample_weights: Tensor | None = None
    Bs_per_feature_per_rank: list[list[int]] | None = None

    def unpack_2(self) -> tuple[Tensor, Tensor]:
        return self.indices, self.offsets

    def unpack_3(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.indices, self.offsets, self.per_sample_weights

    def unpack_4(self) -> tuple[Tensor, Tensor, Tensor | None, list[list[int]] | None]:
        return self.indices, self.offsets, self.per_sample_weights, self.Bs_per_feature_per_rank


def _load(
    both: str | None, indices_file: str | None, offsets_file: str | None
) -> tuple[Tensor, Tensor]:
    if both is not None and indices_file is None and offsets_file is None:
        indices, offsets, *_ = torch.load(both, "cpu", weights_only=True)
        return indices, offsets
    if both is None and indices_file is not None and offsets_file is not None:
        return (
            torch.load(indices_file, "cpu", weights_only=True),
            torch.load(offsets_file, "cpu", weights_only=True),
        )
    raise UsageError("give either requests_data_file, or both indices_file and offsets_file")


def _select_tables(indices: Tensor, offsets: Tensor, B: int, tables: str) -> tuple[Tensor, Tensor]:
    chosen, stored = [int(table) for table in tables.split(",")], (len(offsets) - 1) // max(B, 1)
    ensure(
        all(0 <= table < stored for table in chosen),
        f"tables is {tables!r}, but the file holds {stored} tables of B={B} bags",
    )
    bags = (torch.tensor(chosen).unsqueeze(1) * B + torch.arange(B)).flatten()
    lengths = offsets.diff()[bags]
    return indices[ranges(offsets[bags], lengths)], offsets_of(lengths).to(offsets.dtype)


def _check_recording(indices: Tensor, offsets: Tensor, B: int, T: int, L: int, E: int) -> None:
    bags, size = len(offsets) - 1, len(indices)
    ensure(bags == T * B, f"the file holds {bags} bags, but T·B is {T * B}")
    if size:
        ensure(
            L in (size // bags, size // B),
            f"L is {L}, but the file has {size // bags} indices a bag and {size // B} a sample",
        )
        ensure(indices.max() < E, f"the file holds index {int(indices.max())}, but E is {E}")


def _cast(tensor: Tensor, dtype: torch.dtype | None, name: str) -> Tensor:
    if dtype is None:
        return tensor
    largest = int(tensor.max()) if len(tensor) else 0
    ensure(largest <= torch.iinfo(dtype).max, f"{name}={dtype} cannot hold {largest}")
    return tensor.to(dtype)


def generate_requests(
    iters: int,
    B: int,
    T: int,
    L: int,
    E: int,
    reuse: float = 0.0,
    alpha: float = 1.0,
    zipf_oversample_ratio: int = 3,
    weighted: bool = False,
    requests_data_file: str | None = None,
    indices_file: str | None = None,
    offsets_file: str | None = None,
    tables: str | None = None,
    sigma_L: int | None = None,
    Ls: list[int] | None = None,
    sigma_B: int | None = None,
    emulate_pruning: bool = False,
    use_cpu: bool = False,
    deterministic_output: bool = False,
    length_dist: str = "normal",
    batch_size_dist: str = "normal",
    vbe_num_ranks: int | None = None,
    index_dtype: torch.dtype | None = None,
    offset_dtype: torch.dtype | None = None,
    Es: list[int] | None = None,
) -> list[TBERequest]:
    """Draws ``iters`` requests of ``B`` bags of ``L`` indices, for ``T`` tables of ``E`` rows.

    All requests share their bag sizes. ``torch.manual_seed`` fixes the result.

    Args:
        reuse: the share of each table's indices that stay from the request before.
        alpha: above 1, the exponent of a power law, under which a bag's indices are distinct.
        zipf_oversample_ratio: draws from that law for each index that is kept.
        weighted: adds normal per-sample weights.
        requests_data_file: a saved (indices, offsets, lengths) to repeat, instead of drawing.
        indices_file, offsets_file: the same, as two saved tensors.
        tables: which of the saved tables to take, as in ``"0,2"``.
        sigma_L, length_dist: bag sizes are "normal" with this deviation, or "uniform" from ``L``
            up to ``sigma_L``.
        Ls, Es: ``L`` and ``E`` for each table.
        sigma_B, batch_size_dist, vbe_num_ranks: likewise a batch size for each table and rank.
        emulate_pruning: sets ``B // 2`` of each table's indices to -1.
        deterministic_output: draws the same requests whatever the seed.
        index_dtype, offset_dtype: by default int32 where that suffices, and int64.

    >>> generate_requests(1, B=2, T=2, L=3, E=10, use_cpu=True)[0].offsets
    tensor([ 0,  3,  6,  9, 12])
    """
    rng = np.random.default_rng(0 if deterministic_output else int(torch.randint(2**62, ())))
    batch_sizes = None

    def request(indices: Tensor, offsets: Tensor) -> TBERequest:
        weights = torch.from_numpy(rng.standard_normal(len(indices) * weighted, np.float32))
        return TBERequest(
            to_device(_cast(indices, index_dtype, "index_dtype"), use_cpu),
            to_device(_cast(offsets, offset_dtype, "offset_dtype"), use_cpu),
            to_device(weights, use_cpu) if weighted else None,
            None if batch_sizes is None else batch_sizes.tolist(),
        )

    if (requests_data_file, indices_file, offsets_file) != (None, None, None):
        if reuse or alpha > 1 or sigma_L or Ls or sigma_B or emulate_pruning:
            warnings.warn(
                "reuse, alpha, sigma_L, Ls, sigma_B and emulate_pruning do not apply to a file",
                stacklevel=2,
            )
        indices, offsets = _load(requests_data_file, indices_file, offsets_file)
        check_offsets(offsets, "offsets", len(indices), "indices")
        if tables is not None:
            indices, offsets = _select_tables(indices, offsets, B, tables)
        _check_recording(indices, offsets, B, T, L, max(Es or [E]))
        return [request(indices, offsets) for _ in range(iters)]

    heights, sizes = Es or [E] * T, Ls or [L] * T
    ensure(tables is None, "tables selects from a file, but none is given")
    ensure(len(heights) == len(sizes) == T, f"Es and Ls must have T={T} entries")
    ensure(0 <= reuse <= 1, f"reuse must be 0 to 1, not {reuse}")
    if index_dtype is None and max(heights, default=0) <= 2**31:
        index_dtype = torch.int32
    bags = [B] * T
    if sigma_B is not None:
        ensure(vbe_num_ranks, "sigma_B needs vbe_num_ranks")
        shape = (T, vbe_num_ranks or 0)
        batch_sizes = random_sizes(rng, shape, B, sigma_B, batch_size_dist, "B").clip(min=1)
        bags = batch_sizes.sum(1).tolist()
    lengths = [
        torch.full((count,), size)
        if sigma_L is None
        else torch.from_numpy(random_sizes(rng, (count,), size, sigma_L, length_dist, "L"))
        for count, size in zip(bags, sizes, strict=True)
    ]

    def draw(table: int, before: np.ndarray | None) -> np.ndarray:
        if alpha > 1:
            drawn = zipf_bags(rng, lengths[table], heights[table], alpha, zipf_oversample_ratio)
        else:
            drawn = uniform_bags(rng, lengths[table], heights[table])
        if before is not None:
            kept = rng.choice(len(drawn), int(len(drawn) * reuse), replace=False)
            drawn[kept] = before[kept]
        return drawn

    def pruned(drawn: np.ndarray) -> Tensor:
        indices = torch.tensor(drawn)
        if emulate_pruning:
            indices[rng.choice(len(drawn), min(B // 2, len(drawn)), replace=False)] = -1
        return indices

    offsets, requests = offsets_of(torch.cat(lengths)), []
    latest: list[np.ndarray] = []
    for _ in range(iters):
        latest = [draw(table, latest[table] if latest else None) for table in range(T)]
        requests.append(request(torch.cat([pruned(drawn) for drawn in latest]), offsets.clone()))
    return requests


def generate_requests_for_grouped_tables(
    iters: int,
    B: int | list[int],
    T: int,
    L: int,
    E: int,
    *,
    Ls: list[int],
    feature_table_map: list[int],
    Es: list[int],
    alpha: float = 1.0,
    weighted: bool = False,
) -> list[TBERequest]:
    """As `generate_requests`, for features that share ``T`` tables of ``Es`` rows.

    ``Ls``, and ``B`` if it is a list, have an entry for each feature. ``L`` and ``E`` are the
    largest of ``Ls`` and ``Es``.
    """
    features = len(feature_table_map)
    Bs = [B] * features if isinstance(B, int) else B
    ensure(len(Es) == T > 0, f"Es must have T={T} entries, and at least 1, not {len(Es)}")
    ensure(
        set(feature_table_map) == set(range(T)),
        f"feature_table_map must name each of the {T} tables and no other, not {feature_table_map}",
    )
    ensure(len(Ls) == len(Bs) == features, f"Ls and B must have {features} entries, one a feature")
    ensure(
        min(iters, *Bs, *Es) > 0 <= min(Ls), "iters, B and Es must be positive, and Ls from 0 up"
    )
    ensure(
        (max(Ls), max(Es)) == (L, E), f"L and E must be {max(Ls)} and {max(Es)}, not {L} and {E}"
    )
    by_feature = [
        generate_requests(iters, bags, 1, size, Es[table], alpha=alpha, weighted=weighted)
        for bags, size, table in zip(Bs, Ls, feature_table_map, strict=True)
    ]
    offsets = offsets_of(torch.tensor(Ls).repeat_interleave(torch.tensor(Bs)))
    return [
        TBERequest(
            torch.cat([part.indices for part in parts]),
            to_device(offsets.clone(), use_cpu=False),
            torch.cat([part.per_sample_weights for part in parts]) if weighted else None,
            None if isinstance(B, int) else [[bags] for bags in Bs],
        )
        for parts in zip(*by_feature, strict=True)
    ]


published_in("fbgemm_gpu.tbe.utils.requests", TBERequest)
