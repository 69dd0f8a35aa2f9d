"""What the fused and the dense module share."""

from itertools import accumulate

import torch
from torch import Tensor

from fbgemm_gpu._compat.options.embedding import (
    INT8_EMB_ROW_DIM_OFFSET,
    BoundsCheckMode,
    PoolingMode,
)
from fbgemm_gpu._compat.options.formats import SparseType
from fbgemm_gpu._compat.variable_batch import BatchSizes
from fbgemm_gpu._core.errors import UsageError, ensure, member_of
from fbgemm_gpu._core.module import StoredTables
from fbgemm_gpu._core.tables import FLOAT_OUTPUTS, Tables
from fbgemm_gpu.ops._checks import InputError
from fbgemm_gpu.ops.tbe._codecs import assign_rounded, row_chunks
from fbgemm_gpu.ops.tbe._layout import DTYPES, Feature, RowFormat, as_layout
from fbgemm_gpu.ops.tbe._lookups import Batch, Lookup, Lookups, widened

__all__ = ["Batch", "Lookup", "TrainableTables", "flat_layout", "is_being_saved", "ops", "widened"]

ops = torch.ops.fbgemm
_FORMATS = {dtype: format for format, dtype in DTYPES.items()}


def flat_layout(tables: Tables, dtype: torch.dtype) -> Tensor:
    """The layout of tables that lie end to end. Rows of uint8 end in an FP32 scale and bias."""
    extra = INT8_EMB_ROW_DIM_OFFSET if dtype == torch.uint8 else 0
    format = RowFormat.INT8 if extra else _FORMATS[dtype]
    starts = accumulate(tables.sizes(is_rowwise=False, extra=extra), initial=0)
    features = [
        Feature(table, start * dtype.itemsize, rows, dim, (dim + extra) * dtype.itemsize, format)
        for table, (start, rows, dim) in enumerate(
            zip(starts, tables.rows, tables.dims, strict=False)
        )
    ]
    if extra:
        features = [f._replace(scale_bias_bytes=extra, scale_bias_last=1) for f in features]
    return as_layout(tables.by_feature(features))


class TrainableTables(StoredTables, Lookups):
    """A scripted module borrows the attributes named here from the one whose tensors it shares."""

    __jit_ignored_attributes__: tuple[str, ...] = (
        "_tables",
        "split_embedding_weights",
        "init_embedding_weights_uniform",
    )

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
        output_dtype = member_of(SparseType, output_dtype, "output_dtype")
        ensure(
            output_dtype in FLOAT_OUTPUTS,
            f"output_dtype must be FP32, FP16 or BF16, not {output_dtype.name}",
        )
        self.current_device = device
        self.pooling_mode = pooling_mode
        self.weights_precision = weights_precision
        self.output_dtype = output_dtype.as_int()
        self.bounds_check_mode_int = int(bounds_check_mode)
        self.feature_table_map = tables.feature_table_map
        self.dims = tables.dims
        self.total_D, self.max_D = tables.total_dim, max(tables.dims)
        self.total_hash_size = sum(tables.rows)
        self.total_hash_size_bits = self.total_hash_size.bit_length()
        self._tables = tables
        self._feature_dims = tables.by_feature(tables.dims)
        self._width = self.max_D if pooling_mode == PoolingMode.NONE else self.total_D
        self._output_type = output_dtype.as_dtype()
        self._lay_out(weights_precision.as_dtype())

    def _lay_out(self, dtype: torch.dtype) -> None:
        self._weights_type, self._layout = dtype, flat_layout(self._tables, dtype)

    def _restore_derived(self, was_meta: bool) -> None:
        super()._restore_derived(was_meta)
        dtype = self._own_weights().dtype
        if dtype != self._weights_type and dtype in _FORMATS:
            self.weights_precision = SparseType.from_dtype(dtype)
            self._lay_out(dtype)
        if was_meta:
            self.bounds_check_warning = torch.zeros(
                1, dtype=torch.int64, device=self.current_device
            )

    def _descriptions(self) -> dict[str, Tensor]:
        tables = self._tables
        return {
            "D_offsets": torch.tensor(tables.column_offsets, dtype=torch.int32, device="cpu"),
            "hash_size_cumsum": torch.tensor(tables.row_offsets, device="cpu"),
            "feature_dims": torch.tensor(self._feature_dims, device="cpu"),
        }

    def _split(self, flat: Tensor, is_rowwise: bool = False, extra: int = 0) -> list[Tensor]:
        """Each table's view of a flat buffer."""
        tables = self._tables
        parts = flat.detach().view(-1).split(tables.sizes(is_rowwise, extra))
        shapes = zip(parts, tables.rows, tables.dims, strict=True)
        return [part if is_rowwise else part.view(rows, dim + extra) for part, rows, dim in shapes]

    def split_embedding_weights(self) -> list[Tensor]:
        """A view of each table, [rows, dim]. INT8 rows have 8 more bytes: scale and bias."""
        weights = self._own_weights()
        return self._split(weights, extra=INT8_EMB_ROW_DIM_OFFSET * (weights.dtype == torch.uint8))

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        """Fills the tables from PyTorch's generator."""
        for table, dim in zip(self.split_embedding_weights(), self.dims, strict=True):
            if table.element_size() > 1:
                table.uniform_(min_val, max_val)
                continue
            for rows in row_chunks(table):
                values = torch.empty(len(rows), dim, device=rows.device).uniform_(min_val, max_val)
                if rows.dtype == torch.uint8:
                    rows.copy_(ops.FloatToFused8BitRowwiseQuantized(values))
                else:
                    assign_rounded(rows, values)

    def _blocks(
        self,
        sizes: BatchSizes | None,
        offsets: Tensor,
        output: Tensor | None,
        starts: Tensor | None,
    ) -> tuple[Tensor | None, int]:
        try:
            return super()._blocks(sizes, offsets, output, starts)
        except InputError as error:
            raise UsageError(str(error)) from None

    def _check_feature_flags(self, flags: Tensor) -> None:
        try:
            super()._check_feature_flags(flags)
        except InputError as error:
            raise UsageError(str(error)) from None


def is_being_saved(indices: Tensor) -> bool:
    """Whether the call is recorded for a program that must run without this module's Python."""
    # Older compilers take `is_exporting` to be true whenever they trace.
    if torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True):
        return True
    return isinstance(indices, torch.fx.Proxy) or torch.jit.is_tracing()
