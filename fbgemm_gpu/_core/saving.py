"""The version of state dicts and pickles, and an entry of a state dict that changes its size."""

from typing import Any

from torch import Tensor

# Raise it when either changes, and keep reading the older ones.
FORMAT_VERSION = 2
STAMP = "fbgemm_format"


def version_problem(stamped: dict[str, Any]) -> str | None:
    version = stamped.get(STAMP, FORMAT_VERSION)
    if isinstance(version, int) and version <= FORMAT_VERSION:
        return None
    return (
        f"the module was saved in format {version}, but this release of fbgemm_gpu reads up to "
        f"{FORMAT_VERSION}: install a newer one"
    )


def stamped(state: dict[str, Any]) -> dict[str, Any]:
    return state | {STAMP: FORMAT_VERSION}


def unstamped(state: dict[str, Any]) -> dict[str, Any]:
    """Refuses the pickle of a later release."""
    if problem := version_problem(state):
        raise RuntimeError(problem)
    return {name: value for name, value in state.items() if name != STAMP}


class _Resizable(Tensor):
    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        return [planner.WriteItem(metadata.MetadataIndex(name), planner.WriteItemType.BYTE_IO)]

    def __get_tensor_shard__(self, _: object) -> Tensor:
        return self.as_subclass(Tensor)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)


def resizable(tensor: Tensor) -> Tensor:
    """A view that `torch.distributed.checkpoint` loads by replacing it, at whatever size was saved.

    It pickles as a plain tensor. Take ``as_subclass(Tensor)`` of what a state dict brings.
    """
    return tensor.as_subclass(_Resizable)
