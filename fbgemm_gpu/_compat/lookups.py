"""What FBGEMM's fused and dense modules share: their options, and views of their tables."""

import torch
from torch import Tensor

from fbgemm_gpu._compat.options import BoundsCheckMode, PoolingMode
from fbgemm_gpu._compat.options.formats import SparseType
from fbgemm_gpu._compat.placement import float_type
from fbgemm_gpu._core.module import TableModule
from fbgemm_gpu._core.tables import Tables
from fbgemm_gpu.ops.tbe._codecs import assign_rounded, row_chunks
from fbgemm_gpu.ops.tbe._layout import FORMATS


class TrainableTables(TableModule):
    """A scripted module borrows the attributes named here from the one whose tensors it shares."""

    __jit_ignored_attributes__: tuple[str, ...] = (
        *("_tables", "_step", "split_embedding_weights", "init_embedding_weights_uniform"),
    )
    _PARTS: tuple[str, ...] = ("_step",)

    def __init__(
        self,
        tables: Tables,
        pooling_mode: PoolingMode,
        weights_precision: SparseType,
        output_dtype: SparseType,
        bounds_check_mode: BoundsCheckMode,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.current_device = device
        self.pooling_mode = pooling_mode
        self.weights_precision = weights_precision
        self.output_dtype = float_type(output_dtype, "output_dtype").as_int()
        self.bounds_check_mode_int = int(bounds_check_mode)
        self.feature_table_map = tables.feature_table_map
        self.dims = tables.dims
        self.total_D, self.max_D = tables.total_dim, max(tables.dims)
        self.total_hash_size = sum(tables.rows)
        self.total_hash_size_bits = self.total_hash_size.bit_length()
        self._tables = tables
        self._feature_dims = tables.by_feature(tables.dims)
        self._layout = tables.layout(weights_precision.as_dtype())

    def _modes(self) -> tuple[list[int], int, int, int]:
        """The first fields of a `Step`."""
        modes = int(self.pooling_mode), int(self.bounds_check_mode_int), self.output_dtype
        return self._feature_dims, *modes

    def _restore_derived(self, was_meta: bool) -> None:
        super()._restore_derived(was_meta)
        dtype = self._own_weights().dtype
        if dtype in FORMATS:
            self.weights_precision = SparseType.from_dtype(dtype)
            if self._layout[0, 5] != FORMATS[dtype]:
                self._layout = self._tables.layout(dtype)
        if was_meta:
            self.bounds_check_warning = torch.tensor([0], device=self.current_device)

    def _descriptions(self) -> dict[str, Tensor]:
        tables = self._tables
        return {
            "D_offsets": torch.tensor(tables.column_offsets, dtype=torch.int32, device="cpu"),
            "hash_size_cumsum": torch.tensor(tables.row_offsets, device="cpu"),
            "feature_dims": torch.tensor(self._feature_dims, device="cpu"),
        }

    def split_embedding_weights(self) -> list[Tensor]:
        """A view of each table, [rows, dim]. INT8 rows have 8 more bytes: scale and bias."""
        return self._tables.views(self._own_weights())

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        """Fills the tables from PyTorch's generator."""
        for table, dim in zip(self.split_embedding_weights(), self.dims, strict=True):
            if table.element_size() > 1:
                table.uniform_(min_val, max_val)
                continue
            for rows in row_chunks(table):
                values = torch.empty(len(rows), dim, device=rows.device).uniform_(min_val, max_val)
                if rows.dtype == torch.uint8:
                    rows.copy_(torch.ops.fbgemm.FloatToFused8BitRowwiseQuantized(values))
                else:
                    assign_rounded(rows, values)
