"""The optimizers' names, and the layout of their state where it is stored beside the row."""

import enum
from itertools import accumulate

import torch

from fbgemm_gpu._compat.options.embedding import EmbeddingLocation, SplitState, round_up
from fbgemm_gpu._compat.options.formats import SparseType
from fbgemm_gpu._pickling import published_in

StateDtypes = dict[str, SparseType]


def pad4(value: int) -> int:
    return round_up(value, 4)


def pad16(value: int) -> int:
    return round_up(value, 16)


def _dtype_of(name: str, dtypes: StateDtypes | None) -> torch.dtype:
    return (dtypes or {}).get(name, SparseType.FP32).as_dtype()


@enum.unique
class EmbOptimType(enum.Enum):
    """A fused optimizer. The methods describe state that a storage-backed table keeps."""

    SGD = "sgd"
    EXACT_SGD = "exact_sgd"
    LAMB = "lamb"
    ADAM = "adam"
    EXACT_ADAGRAD = "exact_adagrad"
    EXACT_ROWWISE_ADAGRAD = "exact_row_wise_adagrad"
    LARS_SGD = "lars_sgd"
    PARTIAL_ROWWISE_ADAM = "partial_row_wise_adam"
    PARTIAL_ROWWISE_LAMB = "partial_row_wise_lamb"
    ROWWISE_ADAGRAD = "row_wise_adagrad"
    SHAMPOO = "shampoo"
    SHAMPOO_V2 = "shampoo_v2"
    MADGRAD = "madgrad"
    EXACT_ROWWISE_WEIGHTED_ADAGRAD = "exact_row_wise_weighted_adagrad"
    ENSEMBLE_ROWWISE_ADAGRAD = "ensemble_row_wise_adagrad"
    EMAINPLACE_ROWWISE_ADAGRAD = "ema_in_place_row_wise_adagrad"
    NONE = "none"
    ROWWISE_RMSPROP_AR = "row_wise_rmsprop_ar"
    SGD_MOMENTUM = "sgd_momentum"
    RMSPROP = "rmsprop"
    FTRL = "ftrl"

    def __str__(self) -> str:
        return self.value

    def state_names(self) -> list[str]:
        return list(self.state_size_table(1))

    def state_size_table(self, D: int) -> dict[str, int]:
        """The elements of each state, for one row of width `D`."""
        return {
            EmbOptimType.EXACT_ROWWISE_ADAGRAD: {"momentum1": 1},
            EmbOptimType.ROWWISE_RMSPROP_AR: {"momentum1": 1, "prev_iter": 1},
            EmbOptimType.PARTIAL_ROWWISE_ADAM: {"momentum1": D, "momentum2": 1},
            EmbOptimType.ADAM: {"momentum1": D, "momentum2": D},
        }.get(self, {})

    def state_size_nbytes(self, D: int, optimizer_state_dtypes: StateDtypes | None = None) -> int:
        spans = self.byte_offsets_along_row(D, SparseType.FP32, optimizer_state_dtypes).values()
        return max(end for _, end in spans) - min(start for start, _ in spans) if spans else 0

    def byte_offsets_along_row(
        self,
        D: int,
        weights_precision: SparseType,
        optimizer_state_dtypes: StateDtypes | None = None,
    ) -> dict[str, tuple[int, int]]:
        """Where each state starts and ends in a stored row, after the weights."""
        position = pad4(D) * weights_precision.as_dtype().itemsize
        sizes = self.state_size_table(D)
        scalar_leads = self is EmbOptimType.PARTIAL_ROWWISE_ADAM
        spans = {}
        for name in reversed(sizes) if scalar_leads else sizes:
            end = position + sizes[name] * _dtype_of(name, optimizer_state_dtypes).itemsize
            spans[name] = (position, end)
            position = pad4(end) if scalar_leads else end
        return spans

    def empty_states(
        self, rows: list[int], dims: list[int], optimizer_state_dtypes: StateDtypes | None = None
    ) -> list[list[torch.Tensor]]:
        """Flat, uninitialized states for each table."""
        return [
            [
                torch.empty(count * size, dtype=_dtype_of(name, optimizer_state_dtypes))
                for name, size in self.state_size_table(dim).items()
            ]
            for count, dim in zip(rows, dims, strict=True)
        ]

    def ssd_state_splits(
        self,
        embedding_specs: list[tuple[int, int]],
        optimizer_state_dtypes: StateDtypes | None = None,
        enable_optimizer_offloading: bool = False,
    ) -> list[tuple[SplitState, str, torch.dtype]]:
        """The layout, name and dtype of each state's flat buffer."""
        splits = []
        for name in self.state_names() + ["row_counter"] * (self is EmbOptimType.ADAM):
            sizes = [rows * self.state_size_table(D).get(name, 1) for rows, D in embedding_specs]
            *offsets, total = accumulate(sizes, initial=0)
            placements = [EmbeddingLocation.DEVICE] * len(offsets)
            split = SplitState(
                0 if enable_optimizer_offloading else total, 0, 0, placements, offsets
            )
            splits.append((split, name, _dtype_of(name, optimizer_state_dtypes)))
        return splits


OptimType = EmbOptimType


published_in("fbgemm_gpu.tbe.optimizer_types", EmbOptimType)
