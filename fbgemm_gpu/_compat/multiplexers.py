"""A hook that shows an embedding module's inputs to an observer, for logging or analysis."""

import abc
from dataclasses import dataclass

from torch import Tensor

from fbgemm_gpu._pickling import published_in


@dataclass(frozen=True)
class TBEInfo:
    """One module's tables: the local shards, and where each lies in its full table."""

    table_names: list[str]
    table_heights: list[int]
    tbe_uuid: str
    feature_table_map: list[int]
    table_dims: list[int]
    full_table_heights: list[int]
    full_table_dims: list[int]
    row_offset: list[int]
    col_offset: list[int]


@dataclass(frozen=True)
class TBEInputInfo:
    """The arguments of one forward pass."""

    indices: Tensor
    offsets: Tensor
    batch_size_per_feature_per_rank: list[list[int]] | None = None


class TBEInputMultiplexer(abc.ABC):
    """An observer of a module's inputs."""

    @abc.abstractmethod
    def should_run(self, step: int) -> bool:
        """Whether it wants this step's input."""

    @abc.abstractmethod
    def run(self, tbe_input_info: TBEInputInfo) -> None:
        """Takes one step's input."""


@dataclass(frozen=True)
class TBEInputMultiplexerConfig:
    """A picklable recipe for an observer. Subclasses override its one method."""

    start_batch: int = -1
    """The first step to observe, or -1 for none."""

    total_batch: int = 0
    """How many steps to observe."""

    def create_tbe_input_multiplexer(self, tbe_info: TBEInfo) -> TBEInputMultiplexer | None:
        if self.start_batch != -1:
            raise AssertionError(
                f"start_batch is {self.start_batch}, but {type(self).__name__} creates no "
                "multiplexer: override create_tbe_input_multiplexer"
            )
        return None


published_in(
    "fbgemm_gpu.tbe.monitoring.tbe_input_multiplexer",
    TBEInfo,
    TBEInputInfo,
    TBEInputMultiplexer,
    TBEInputMultiplexerConfig,
)
