"""The `layout` tensor: one row for each feature, which says where and how its table is stored."""

import enum
from typing import NamedTuple

import torch
from torch import Tensor

from fbgemm_gpu.ops._checks import require, require_dtype


class RowFormat(enum.IntEnum):
    """The codes are `SparseType`'s, with one more for the second flavour of NFP8."""

    FP32 = 0
    FP16 = 1
    INT8 = 2
    INT4 = 3
    INT2 = 4
    BF16 = 5
    FP8 = 6
    E4M3FN = 8
    E4M3FNUZ = 9


CODE_BITS: dict[int, int] = {RowFormat.INT8: 8, RowFormat.INT4: 4, RowFormat.INT2: 2}
DTYPES: dict[int, torch.dtype] = {
    RowFormat.FP32: torch.float32,
    RowFormat.FP16: torch.float16,
    RowFormat.BF16: torch.bfloat16,
    RowFormat.E4M3FN: torch.float8_e4m3fn,
    RowFormat.E4M3FNUZ: torch.float8_e4m3fnuz,
}
FORMATS = {dtype: format for format, dtype in DTYPES.items()}


def row_bytes(format: int, dim: int, scale_bias_bytes: int) -> int:
    """The bytes of a row, without padding."""
    if format in CODE_BITS:
        return (dim * CODE_BITS[format] + 7) // 8 + scale_bias_bytes
    require(
        format in DTYPES or format == RowFormat.FP8,
        f"a row format's code is 0 to 6, 8 or 9, not {format}",
    )
    return dim * DTYPES.get(format, torch.uint8).itemsize


class Feature(NamedTuple):
    """As `Feature` in fbgemm_cpu/embedding.h. Offset and stride are in bytes."""

    table: int
    offset: int
    rows: int
    dim: int
    stride: int
    format: int
    exponent_bits: int = 4
    exponent_bias: int = 7
    scale_bias_bytes: int = 4
    scale_bias_last: int = 0

    @property
    def row_bytes(self) -> int:
        return row_bytes(self.format, self.dim, self.scale_bias_bytes)

    def padded_rows(self, weight_bytes: Tensor) -> Tensor:
        """A view of the table as [rows, stride] bytes."""
        size = self.rows * self.stride
        require(
            self.stride >= self.row_bytes
            and min(self.rows, self.offset) >= 0
            and self.offset + size <= len(weight_bytes),
            f"table {self.table} has {self.rows} rows of {self.stride} bytes from byte "
            f"{self.offset}, but the weights have {len(weight_bytes)} bytes",
        )
        return weight_bytes[self.offset : self.offset + size].view(self.rows, self.stride)


def of_fixed_shape(tensor: Tensor) -> Tensor:
    """As `torch._dynamo.mark_static`, which takes a second to import.

    Under ``dynamic=True`` a batch of the same size would otherwise be tied to this tensor's.
    """
    tensor._dynamo_static_indices = set(range(tensor.dim()))  # type: ignore[attr-defined]
    return tensor


def as_layout(features: list[Feature]) -> Tensor:
    # It stays on the CPU, so that reading it never waits for a GPU.
    return of_fixed_shape(torch.tensor(features, dtype=torch.int64, device="cpu"))


def records_of(tensor: Tensor, name: str, fields: int) -> list[list[int]]:
    require_dtype(tensor, name, torch.int64)
    require(
        tensor.dim() == 2 and tensor.shape[1] == fields and len(tensor) > 0,
        f"{name} must have 1 or more rows of {fields}, but has shape {list(tensor.shape)}",
    )
    return tensor.tolist()


def features_of(layout: Tensor) -> list[Feature]:
    features = [Feature(*row) for row in records_of(layout, "layout", len(Feature._fields))]
    for feature in features:
        require(
            1 <= feature.dim <= 2**31,
            f"table {feature.table} has a dimension of {feature.dim}, outside [1, {2**31}]",
        )
    return features


def bytes_of(weights: Tensor, features: list[Feature]) -> Tensor:
    """The flat bytes of `weights`: a view if it is contiguous."""
    if weights.dtype != torch.uint8:
        # After `module.double()`, the same bytes would be read as other numbers.
        for format in {feature.format for feature in features}:
            require_dtype(weights, "weights", DTYPES.get(format, torch.uint8))
    flat = weights.detach().contiguous().view(-1)
    return flat.view(torch.uint8) if len(flat) else flat.new_empty(0, dtype=torch.uint8)


class StackedTable(NamedTuple):
    """A table's place among all tables stacked, which is where its optimizer state is."""

    feature: Feature
    first_row: int
    first_value: int


def stacked_tables(features: list[Feature]) -> dict[int, StackedTable]:
    tables, rows, values = {}, 0, 0
    for feature in sorted(set(features)):
        tables[feature.table] = StackedTable(feature, rows, values)
        rows += feature.rows
        values += feature.rows * feature.dim
    return tables
