"""What users get in place of a table that is too large to be a tensor."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fbgemm_gpu._compat.ssd.windows import StoredTable
from fbgemm_gpu._core.errors import ensure
from fbgemm_gpu._storage.stores import Ids


def _write_part(table: StoredTable, rows: Ids, part: Tensor) -> None:
    """`part` is a block of a matrix of those rows."""
    first, column = divmod(int(part.storage_offset()), table.dim)
    rows, values = rows[first : first + len(part)], part
    if part.shape[1] < table.dim:  # the other columns may be newer than a snapshot's
        values = replace(table, source=table.target or table.source, is_readable=True).read(rows)
        values[:, column : column + part.shape[1]] = part
    table.write(rows, values)


class _Rows(Tensor):
    """A copy of some rows, whose `copy_` writes to the table, as a checkpoint's loader expects."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    store: Callable[[Tensor], None]

    @staticmethod
    def of(values: Tensor, store: Callable[[Tensor], None]) -> Any:
        (rows := values.as_subclass(_Rows)).store = store
        return rows

    def narrow(self, *args: Any, **kwargs: Any) -> Any:
        return self.of(super().narrow(*args, **kwargs), self.store)

    def detach(self) -> Any:
        return self

    def copy_(self, *args: Any, **kwargs: Any) -> Any:
        super().copy_(*args, **kwargs)
        self.store(self)
        return self

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)


class PartiallyMaterializedTensor:
    """A stored table of shape [rows, dim], read and written a window at a time.

    It passes for an `nn.Parameter`. A deep copy keeps its rows, and a pickle the written ones.
    """

    device, layout = torch.device("cpu"), torch.strided
    grad = grad_fn = None
    is_leaf, is_quantized, is_mps, is_sparse = True, False, False, False

    def __init__(self, wrapped: Any, is_virtual: bool = False) -> None:
        self.wrapped, self.is_virtual, self.requires_grad = wrapped, is_virtual, False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return nn.Parameter

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.wrapped.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.wrapped.field.dtype

    def narrow(self, dim: int, start: int, length: int) -> Tensor:
        """A copy of `length` rows, whose ``copy_`` writes to the table too."""
        table = self.wrapped
        if dim == 1:
            return self.narrow(0, 0, self.shape[0]).narrow(dim, start, length)
        values = table.read(rows := table._range(dim, start, length))
        return _Rows.of(values, partial(_write_part, table, rows))

    def full_tensor(self) -> Tensor:
        return self.wrapped.narrow(0, 0, self.shape[0])

    def cpu(self) -> Tensor:
        """The whole table, as `torch.distributed.checkpoint` asks for it."""
        ensure(
            not self.is_virtual,
            "a virtual table changes its size, so torch.distributed.checkpoint could not load it: "
            "use save_key_value_tables, or torch.save. To read it, call full_tensor()",
        )
        return self.full_tensor()

    def get_weights_by_ids(self, ids: Tensor) -> Tensor:
        return self.wrapped.get_weights_by_ids(ids)

    def set_weights_and_ids(self, weights: Tensor, ids: Tensor) -> None:
        self.wrapped.set_weights_and_ids(weights, ids)

    def get_kvtensor_serializable_metadata(self) -> list[str]:
        raise NotImplementedError(
            "get_kvtensor_serializable_metadata describes FBGEMM's own files: pickle the table, "
            "or use create_rocksdb_hard_link_snapshot()"
        )

    def isclose(
        self, other: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
    ) -> Tensor:
        return torch.isclose(self.full_tensor(), other, rtol, atol, equal_nan)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return self.shape.numel()

    nelement = numel

    def element_size(self) -> int:
        return self.dtype.itemsize

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        self.requires_grad = requires_grad
        return self

    def to(self, *args: Any, **kwargs: Any) -> Any:
        return self

    view = detach = to

    def copy_(self, src: Any, non_blocking: bool = False) -> Any:
        """Writes the rows of a tensor, or of another such table."""
        table = self.wrapped
        if type(src) is type(self):
            table.copy_from(src.wrapped)
        else:
            table.write(table._range(0, 0, table.shape[0]), src.expand(table.shape))
        return self

    def is_floating_point(self) -> bool:
        return True

    def is_contiguous(self) -> bool:
        return True

    def is_pinned(self) -> bool:
        return False

    def is_meta(self, *args: Any, **kwargs: Any) -> bool:
        return False

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if function is torch._has_compatible_shallow_copy_type:  # as `Module.to` asks
            return True
        if function in (torch.narrow, torch.detach, torch.numel):
            return getattr(args[0], function.__name__)(*args[1:], **kwargs or {})
        ensure(
            not (function.__name__.endswith("_") and type(args[0]) is cls),
            f"{function.__name__} cannot write to a stored table: use set_weights_and_ids",
        )
        args, kwargs = tree_map_only(lambda x: type(x) is cls, cls.full_tensor, (args, kwargs))
        return function(*args, **kwargs or {})

    def __deepcopy__(self, memo: Any) -> Any:
        return type(self)(self.wrapped.frozen(), self.is_virtual).requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self), (None, self.is_virtual), self.wrapped.packed()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.wrapped = StoredTable.unpacked(state)


PartiallyMaterializedTensor.__module__ = "fbgemm_gpu.tbe.ssd.utils.partially_materialized_tensor"
