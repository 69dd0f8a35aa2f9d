"""What a step and its row source say to each other, and the source of rows that lie in place."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor, nn

Result = TypeVar("Result")


class Batch(NamedTuple):
    """The first six fields are in the order in which the operators take them."""

    indices: Tensor
    offsets: Tensor
    per_sample_weights: Tensor | None
    pooling: int
    bounds: int
    blocks: Tensor | None = None
    warning: Tensor | None = None  # counts the repairs; only a forward pass has it
    is_training: bool = True  # the module's mode


class Rows(NamedTuple):
    """Flat weights and optimizer states, as `_tbe_lookup` and `_tbe_update` take them.

    through: if there is one, it is called in the place of those, with the name and the arguments.
    """

    weights: Tensor
    layout: Tensor
    states: Mapping[str, Tensor | None] = {}
    row_ids: Tensor | None = None
    through: Callable[..., Any] | None = None


class RowSource(Protocol):
    """Knows where an id's row and state lie, and nothing of what is done to them.

    Each method calls its kernel once, while the rows stay put, with the batch's indices turned into
    places among those rows.
    """

    def read(self, batch: Batch, kernel: Callable[[Rows, Batch], Result]) -> Result: ...

    def write(self, batch: Batch, kernel: Callable[[Rows, Batch], None]) -> None: ...


class Held:
    """A module's parameters and buffers, by role.

    They are read where the module keeps them, because PyTorch and its users replace them there.
    """

    def __init__(self, module: nn.Module, **names: str) -> None:
        self._places = {
            role: (module._parameters if name in module._parameters else module._buffers, name)
            for role, name in names.items()
        }

    def __getitem__(self, role: str) -> Tensor:
        tensors, name = self._places[role]
        return tensors[name]  # type: ignore[return-value]

    def get(self, role: str) -> Tensor | None:
        place = self._places.get(role)
        return None if place is None else place[0][place[1]]

    def now(self) -> dict[str, Any]:
        return {role: tensors[name] for role, (tensors, name) in self._places.items()}


Tensors = Held | dict[str, Tensor]


class InPlace:
    """Tables that lie end to end in the tensor `weights`. The other tensors are their states."""

    def __init__(self, tensors: Tensors, layout: Tensor) -> None:
        self._tensors, self._layout = tensors, layout

    def rows(self) -> Rows:
        tensors = self._tensors.now() if isinstance(self._tensors, Held) else self._tensors
        return Rows(tensors["weights"], self._layout, tensors)

    def read(self, batch: Batch, kernel: Callable[[Rows, Batch], Result]) -> Result:
        return kernel(self.rows(), batch)

    write = read
