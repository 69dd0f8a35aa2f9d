"""Where tables live, and how their rows are pooled and checked."""

import enum
from typing import NamedTuple, TypeVar

import torch

from fbgemm_gpu._pickling import published_in
from fbgemm_gpu._storage.row_cache import MAX_PREFETCH_DEPTH as MAX_PREFETCH_DEPTH

DEFAULT_SCALE_BIAS_SIZE_IN_BYTES = 4
INT8_EMB_ROW_DIM_OFFSET = 8

_Member = TypeVar("_Member", bound=enum.Enum)


def member_named(kind: type[_Member], key: str) -> _Member:
    members = {member.name.lower(): member for member in kind}
    if key not in members:
        raise ValueError(f"{kind.__name__} is one of {', '.join(members)}, not {key!r}")
    return members[key]


class EmbeddingLocation(enum.IntEnum):
    """The memory that holds a table. Tables on the CPU are ``HOST``."""

    DEVICE = 0
    MANAGED = 1
    MANAGED_CACHING = 2
    HOST = 3
    MTIA = 4

    @classmethod
    def str_values(cls) -> list[str]:
        return [member.name.lower() for member in cls]

    @classmethod
    def from_str(cls, key: str) -> "EmbeddingLocation":
        return member_named(cls, key)

    @classmethod
    def from_device_and_clf(
        cls, device: torch.device, cache_load_factor: float
    ) -> "EmbeddingLocation":
        """The location that keeps the given share of a table's rows on `device`."""
        if not 0 <= cache_load_factor <= 1:
            raise ValueError(f"cache_load_factor must be in [0, 1], not {cache_load_factor}")
        if device.type == "cpu":
            return cls.HOST
        if device.type != "cuda":
            raise AssertionError(f"device must be a CPU or a GPU, not {device}")
        if cache_load_factor == 1:
            return cls.DEVICE
        return cls.MANAGED_CACHING if cache_load_factor else cls.MANAGED


class ComputeDevice(enum.IntEnum):
    """The kind of device that runs a table's kernels."""

    CPU = 0
    CUDA = 1
    MTIA = 2

    @classmethod
    def get_available(cls) -> "ComputeDevice":
        return cls.CUDA if torch.cuda.is_available() else cls.CPU


class PoolingMode(enum.IntEnum):
    """How the rows of a bag are combined. ``NONE`` returns each row."""

    SUM = 0
    MEAN = 1
    NONE = 2

    def do_pooling(self) -> bool:
        return self is not PoolingMode.NONE

    @classmethod
    def from_str(cls, key: str) -> "PoolingMode":
        return member_named(cls, key)


class BoundsCheckMode(enum.IntEnum):
    """What a bad index or offset does: raise, be repaired with a warning, or be repaired."""

    FATAL = 0
    WARNING = 1
    IGNORE = 2
    NONE = 3
    V2_IGNORE = 4
    V2_WARNING = 5
    V2_FATAL = 6


class EmbeddingSpecInfo(enum.IntEnum):
    """The fields of an inference table's spec."""

    feature_names = 0
    rows = 1
    dims = 2
    sparse_type = 3
    embedding_location = 4


class RecordCacheMetrics(NamedTuple):
    record_cache_miss_counter: bool
    record_tablewise_cache_miss: bool


class SplitState(NamedTuple):
    """The sizes of a state's three flat buffers, and each table's buffer and offset there."""

    dev_size: int
    host_size: int
    uvm_size: int
    placements: list[EmbeddingLocation]
    offsets: list[int]


def round_up(a: int, b: int) -> int:
    return (a + b - 1) // b * b


def tensor_to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """As ``tensor.to(device)``, but a meta tensor gives an uninitialized one."""
    return torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.to(device)


def get_new_embedding_location(device: torch.device, cache_load_factor: float) -> EmbeddingLocation:
    return EmbeddingLocation.from_device_and_clf(device, cache_load_factor)


def get_bounds_check_version_for_platform() -> int:
    """Which of its two checking kernels FBGEMM would choose. Here they are one."""
    return 2 if torch.version.hip and torch.cuda.is_available() else 1


def get_available_compute_device() -> ComputeDevice:
    return ComputeDevice.get_available()


published_in(
    "fbgemm_gpu.tbe.config.embedding_config",
    EmbeddingLocation,
    ComputeDevice,
    PoolingMode,
    BoundsCheckMode,
    EmbeddingSpecInfo,
    RecordCacheMetrics,
    SplitState,
)
