"""A stored inference module whose cache is sized for a share of the rows."""

from typing import Any

from torch import Tensor, nn

from fbgemm_gpu._compat.inference.rows import rounded_row_size_in_bytes
from fbgemm_gpu._compat.options.embedding import PoolingMode
from fbgemm_gpu._compat.options.formats import SparseType
from fbgemm_gpu._compat.ssd.inference import SSDIntNBitTableBatchedEmbeddingBags
from fbgemm_gpu._compat.ssd.pipeline import ASSOC
from fbgemm_gpu._pickling import published_in

Specs = list[tuple[str, int, int, SparseType]]


def _gibibytes_a_set(specs: Specs) -> float:
    return ASSOC * max(rounded_row_size_in_bytes(dim, kind, 16) for *_, dim, kind in specs) / 2**30


class TurboSSDInferenceModule(nn.Module):
    """Serves `tbe`, with no separate call to prefetch."""

    def __init__(self, tbe: SSDIntNBitTableBatchedEmbeddingBags) -> None:
        super().__init__()
        self.tbe = tbe

    @classmethod
    def from_embedding_specs(
        cls,
        specs: Specs,
        ssd_directory: str = "/tmp",
        hbm_budget_gb: float = 0.0,
        cache_hit_rate: float = 0.9,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        ssd_shards: int = 8,
        ssd_write_buffer_size: int = 2 * 1024**3,
        ssd_max_write_buffer_num: int = 16,
        ssd_rate_limit_mbps: int = 0,
        enable_cache_locking: bool = False,
    ) -> "TurboSSDInferenceModule":
        """Caches the share `cache_hit_rate` of the rows, within `hbm_budget_gb` if that is set."""
        tables = SSDIntNBitTableBatchedEmbeddingBags(
            specs,
            pooling_mode=pooling_mode,
            cache_sets=cls._compute_cache_sets(specs, hbm_budget_gb, cache_hit_rate),
            ssd_storage_directory=ssd_directory,
            ssd_write_buffer_size=ssd_write_buffer_size,
            ssd_max_write_buffer_num=ssd_max_write_buffer_num,
            ssd_rate_limit_mbps=ssd_rate_limit_mbps,
        )
        return cls(tables)

    @staticmethod
    def _compute_cache_sets(specs: Specs, hbm_budget_gb: float, cache_hit_rate: float) -> int:
        sets = -(-int(sum(spec[1] for spec in specs) * cache_hit_rate) // ASSOC)
        if hbm_budget_gb > 0:
            sets = min(sets, int(hbm_budget_gb / _gibibytes_a_set(specs)))
        return max(sets, 1)

    @staticmethod
    def estimate_hbm_gb(specs: Specs, cache_hit_rate: float = 0.9) -> float:
        """The size of that cache without a budget, in GiB."""
        sets = TurboSSDInferenceModule._compute_cache_sets(specs, 0, cache_hit_rate)
        return sets * _gibibytes_a_set(specs)

    def forward(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return self.tbe(indices, offsets, per_sample_weights)

    def streaming_update(self, indices: Tensor, weights: Tensor) -> None:
        self.tbe.streaming_update(indices, weights)

    def load_snapshot(self, ssd_storage_directory: str, ssd_shards: int = 1) -> None:
        self.tbe.load_snapshot(ssd_storage_directory, ssd_shards)

    @property
    def max_D_cache(self) -> int:
        return self.tbe.max_D_cache

    @property
    def embedding_specs(self) -> list[Any]:
        return self.tbe.embedding_specs


published_in("fbgemm_gpu.tbe.ssd.inference_serving", TurboSSDInferenceModule)
