"""What the stored modules share: batches are prefetched, and then taken in order."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from fbgemm_gpu._compat.options.embedding import MAX_PREFETCH_DEPTH
from fbgemm_gpu._core.errors import ensure, whole_number
from fbgemm_gpu._storage.cached_store import CachedStore, Placement

# The rows in one set of the cache.
ASSOC = 32


def checked_sets(cache_sets: int, ways: int) -> int:
    sets = whole_number(cache_sets, "cache_sets", 1)
    ensure(sets * ways <= 2**30, f"cache_sets is {sets}, but may be at most {2**30 // ways}")
    return sets


class StoredModule(nn.Module):
    """Its cache and its kernels are on the CPU, wherever the inputs are."""

    def _attach(self, cache: CachedStore) -> None:
        self._cache, self._close = cache, weakref.finalize(self, cache.close)
        self._queue: list[Placement] = []
        # When the last batch was placed that still awaits its backward pass.
        self._training: list[int] = []
        self.current_device = torch.device("cpu")

    @property
    def lxu_cache_state(self) -> Tensor:
        return self._cache.state

    @property
    def lru_state(self) -> Tensor:
        return self._cache.stamps

    @property
    def timesteps_prefetched(self) -> list[int]:
        return [placement.time for placement in self._queue]

    def _oldest_needed(self) -> int | None:
        return min(self._training + self.timesteps_prefetched, default=None)

    def _enqueue(self, ids: Tensor) -> None:
        ensure(
            len(self._queue) < MAX_PREFETCH_DEPTH,
            f"{MAX_PREFETCH_DEPTH} batches are prefetched already: call forward for them",
        )
        self._queue.append(self._cache.place(ids, self._oldest_needed()))

    def _take(self, ids: Tensor) -> Placement:
        """The oldest prefetched batch. If that is not this one, time is lost but nothing else."""
        self._training.clear()
        placement = self._queue.pop(0) if self._queue else None
        if placement is None or not (placement.ids is ids or placement.ids.equal(ids)):
            placement = self._cache.place(ids, self._oldest_needed())
        return self._cache.ready(placement, self._oldest_needed())

    def close(self) -> None:
        """Releases the store, as deleting the module does. What was not flushed is dropped."""
        self._close()

    def __getstate__(self) -> Any:
        raise TypeError(
            f"{type(self).__name__} holds an open store, and cannot be pickled or copied: flush "
            "it, and open its directory again"
        )
