"""Number formats of rows and outputs."""

import enum

import torch

from fbgemm_gpu._pickling import published_in


class QuantizationConfig:
    """The parameters of a format, by name. Most formats have none."""

    def __init__(self) -> None:
        self.config: dict[str, float] = {}

    def get(self, name: str) -> float:
        return -1


class FP8QuantizationConfig(QuantizationConfig):
    """An 8-bit float with the given exponent width and bias, and no infinity or NaN."""

    def __init__(self, exponent_bits: int, exponent_bias: int) -> None:
        top_exponent = 2**exponent_bits - 2 - exponent_bias
        self.config = {
            "exponent_bits": exponent_bits,
            "exponent_bias": exponent_bias,
            "max_position": 2**top_exponent * (2 - 2 ** (exponent_bits - 7)),
        }

    def get(self, name: str) -> float:
        if name not in self.config:
            raise RuntimeError(f"an FP8 config has {', '.join(self.config)}, but no {name}")
        return self.config[name]


@enum.unique
class SparseType(enum.Enum):
    """The format of a table's rows, or of a lookup's output."""

    FP32 = "fp32"
    FP16 = "fp16"
    FP8 = "fp8"
    NFP8 = "nfp8"
    INT8 = "int8"
    INT4 = "int4"
    INT2 = "int2"
    BF16 = "bf16"
    MX4 = "mx4"

    def __str__(self) -> str:
        return self.value

    @staticmethod
    def from_int(ty: int) -> "SparseType":
        if not 0 <= ty < len(_BY_CODE):
            raise ValueError(f"a sparse type's code is 0 to {len(_BY_CODE) - 1}, not {ty}")
        return SparseType(_BY_CODE[ty])

    def as_int(self) -> int:
        return _BY_CODE.index(self.value)

    @staticmethod
    def from_dtype(dtype: torch.dtype, is_mx: bool = False) -> "SparseType":
        if dtype == torch.uint8:
            return SparseType.MX4 if is_mx else SparseType.INT8
        if dtype == torch.int8:
            return SparseType.INT8
        if dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz):
            return SparseType.NFP8
        for member in SparseType:
            if member.as_dtype() == dtype:
                return member
        raise ValueError(f"no sparse type stands for {dtype}")

    def as_dtype(self) -> torch.dtype:
        return _TRAITS[self.value][0]

    def bit_rate(self) -> int:
        return _TRAITS[self.value][1]

    def align_size(self) -> int:
        """How many elements fill four bytes."""
        return 32 // self.bit_rate()

    def is_float(self) -> bool:
        return self.value in ("fp32", "fp16", "bf16", "fp8", "nfp8")

    def default_config(self) -> QuantizationConfig:
        return FP8QuantizationConfig(4, 7) if self is SparseType.FP8 else QuantizationConfig()


# Dtype and bits, in the order of the integer codes that operators take.
_TRAITS = {
    "fp32": (torch.float32, 32),
    "fp16": (torch.float16, 16),
    "int8": (torch.uint8, 8),
    "int4": (torch.quint4x2, 4),
    "int2": (torch.quint2x4, 2),
    "bf16": (torch.bfloat16, 16),
    "fp8": (torch.uint8, 8),
    "mx4": (torch.uint8, 4),
    "nfp8": (torch.float8_e4m3fnuz if torch.version.hip else torch.float8_e4m3fn, 8),
}
_BY_CODE = list(_TRAITS)


def sparse_type_to_int(sparse_type: SparseType) -> int:
    return sparse_type.as_int()


def sparse_type_int_to_dtype(ty: int) -> torch.dtype:
    return SparseType.from_int(ty).as_dtype()


# The bytes of one value, for the types in which it has whole ones.
ELEMENT_SIZE = {kind: kind.bit_rate() // 8 for kind in SparseType if kind.bit_rate() >= 8}

published_in("fbgemm_gpu.tbe.formats", QuantizationConfig, FP8QuantizationConfig, SparseType)
