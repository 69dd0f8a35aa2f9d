"""What the stored modules share: the size of their cache, views of it, and their end."""

import weakref
from collections.abc import Callable
from multiprocessing.util import Finalize

import torch
from torch import Tensor, nn

from fbgemm_gpu._core.errors import ensure, whole_number
from fbgemm_gpu._storage.mapped import MappedRows
from fbgemm_gpu._storage.rowmap import times_of
from fbgemm_gpu._storage.stored import StoredRows

# The rows that each of `cache_sets` stands for.
ASSOC = 32


def checked_sets(cache_sets: int, ways: int) -> int:
    sets = whole_number(cache_sets, "cache_sets", 1)
    ensure(sets * ways <= 2**30, f"cache_sets is {sets}, but may be at most {2**30 // ways}")
    return sets


def _close_for_good(rows: StoredRows, prepare: Callable[[], None]) -> None:
    try:
        if rows.is_open and rows.store.path.exists():  # its user may have deleted the directory
            prepare()
            rows.close()
    finally:
        rows.abandon()


def close_with(module: nn.Module, rows: StoredRows, prepare: Callable[[], None]) -> None:
    # `Finalize` also runs as a worker of multiprocessing ends. At the end of a program it would
    # come too late: PyTorch drops its operators in a `weakref.finalize`, which is older than this.
    closing = Finalize(module, _close_for_good, (rows, prepare), exitpriority=0)
    rows.on_close += closing.cancel, weakref.finalize(module, closing).detach


class CacheCopies:
    """FBGEMM's tensors of the cache. They are copies: TorchRec's `purge` overwrites them."""

    _rows: MappedRows
    _cache_shape: tuple[int, int]
    current_device = torch.device("cpu")

    def _cached(self) -> tuple[Tensor, Tensor]:
        sets, ways = self._cache_shape
        with self._rows.lock:
            return self._rows.map.listed(slice(sets * ways + 1))

    def _by_set(self, values: Tensor, blank: int) -> Tensor:
        sets, ways = self._cache_shape
        return torch.nn.functional.pad(values, (0, sets * ways - len(values)), value=blank).view(
            sets, ways
        )

    @property
    def lxu_cache_state(self) -> Tensor:
        return self._by_set(self._cached()[0][:, 1], -1)

    @property
    def lru_state(self) -> Tensor:
        return self._by_set(times_of(self._cached()[1]), 0)

    @property
    def lxu_cache_weights(self) -> Tensor:
        layout, field = self._rows.layout, self._rows.layout.fields["weights"]
        with self._rows.lock:
            ids = torch.stack([self._by_set(own, -1).view(-1) for own in self._cached()[0].T], 1)
            return self._rows.map.read(ids, field.size(layout.dim))[1].view(field.dtype)
