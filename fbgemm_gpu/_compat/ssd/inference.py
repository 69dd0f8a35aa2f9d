"""Serves quantized tables that are larger than memory."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu._compat.inference.module import IntNBitTableBatchedEmbeddingBagsCodegen
from fbgemm_gpu._compat.options.embedding import EmbeddingLocation, PoolingMode
from fbgemm_gpu._compat.options.formats import SparseType
from fbgemm_gpu._compat.placement import check_fields
from fbgemm_gpu._compat.ssd.pipeline import CacheCopies, checked_sets, close_with
from fbgemm_gpu._compat.ssd.windows import RowDatabase, StoredTable, checked_ids, checked_rows
from fbgemm_gpu._core.errors import ensure
from fbgemm_gpu._core.locks import ForkSafeLock
from fbgemm_gpu._pickling import published_in
from fbgemm_gpu._storage import backends as _backends
from fbgemm_gpu._storage import saving
from fbgemm_gpu._storage.records import FirstValues, RecordLayout
from fbgemm_gpu._storage.stacking import PairedStacking
from fbgemm_gpu._storage.stored import StoredRows
from fbgemm_gpu.ops.tbe._bounds import UNCHECKED
from fbgemm_gpu.ops.tbe._layout import CODE_BITS

_SCRATCH = "/tmp"


class SSDIntNBitTableBatchedEmbeddingBags(CacheCopies, saving.KeyedModule):
    """Quantized tables in RocksDB, served through a cache. A row that was never written is zero.

    Rows are as `IntNBitTableBatchedEmbeddingBagsCodegen` has them, padded to the longest. Threads
    may look up and update at once. ``ssd_db.flush()`` and `close` make the updates durable.

    Args:
        embedding_specs: each table's (name, rows, dimension, format).
        cache_sets: the cache holds `cache_assoc` rows for each.
        ssd_storage_directory: where the store is. Under the default it is a temporary one.
    """

    _rows: StoredRows

    def __init__(
        self,
        embedding_specs: list[tuple[str, int, int, SparseType]],
        feature_table_map: list[int] | None = None,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        output_dtype: SparseType = SparseType.FP16,
        row_alignment: int | None = None,
        fp8_exponent_bits: int | None = None,
        fp8_exponent_bias: int | None = None,
        cache_assoc: int = 32,
        scale_bias_size_in_bytes: int = 4,
        cache_sets: int = 0,
        ssd_storage_directory: str = _SCRATCH,
        ssd_shards: int = 1,
        ssd_memtable_flush_period: int = -1,
        ssd_memtable_flush_offset: int = -1,
        ssd_l0_files_per_compact: int = 4,
        ssd_rate_limit_mbps: int = 0,
        ssd_size_ratio: int = 10,
        ssd_compaction_trigger: int = 8,
        ssd_write_buffer_size: int = 2 * 1024**3,
        ssd_max_write_buffer_num: int = 16,
        ssd_cache_location: EmbeddingLocation = EmbeddingLocation.MANAGED,
        ssd_uniform_init_lower: float = -0.01,
        ssd_uniform_init_upper: float = 0.01,
        ps_hosts: tuple[tuple[str, int]] | None = None,
        ps_max_key_per_request: int | None = None,
        ps_client_thread_num: int | None = None,
        ps_max_local_index_length: int | None = None,
        tbe_unique_id: int = -1,
        enable_cache_locking: bool = False,
    ) -> None:
        super().__init__()
        _backends.refuse_services(
            ps_hosts=ps_hosts,
            ps_max_key_per_request=ps_max_key_per_request,
            ps_client_thread_num=ps_client_thread_num,
            ps_max_local_index_length=ps_max_local_index_length,
        )
        check_fields(embedding_specs, "name", "rows", "dimension", "format")
        ensure(cache_assoc in (1, 32, 64), f"cache_assoc must be 1, 32 or 64, not {cache_assoc}")
        # It is never allocated: it checks the formats, and looks up in the memory that it is given.
        plain = IntNBitTableBatchedEmbeddingBagsCodegen(
            [(*spec, EmbeddingLocation.HOST) for spec in embedding_specs],
            feature_table_map,
            pooling_mode=pooling_mode,
            output_dtype=output_dtype,
            row_alignment=16 if row_alignment is None else row_alignment,
            fp8_exponent_bits=fp8_exponent_bits,
            fp8_exponent_bias=fp8_exponent_bias,
            scale_bias_size_in_bytes=scale_bias_size_in_bytes,
        )
        self._lookup, self._features, tables = plain._lookup, plain._features(), plain._tables
        self._bounds = plain.bounds_check_mode_int, torch.zeros(1, dtype=torch.int64, device="cpu")
        self.embedding_specs, self.feature_table_map = embedding_specs, tables.feature_table_map
        self.pooling_mode, self.output_dtype = plain.pooling_mode, plain.output_dtype
        self._feature_dims = plain._feature_dims
        self.row_alignment, self.tbe_unique_id = plain.row_alignment, tbe_unique_id
        self.total_D, self.max_D_cache = plain.total_D, max(f.stride for f in self._features)
        self.total_hash_size = sum(tables.rows)
        self._stacking = PairedStacking(tables, takes_any_id=False, skip_pruned=True)
        self._cache_shape = checked_sets(cache_sets, cache_assoc), cache_assoc
        self._lock = ForkSafeLock()
        self._by_feature = [own._replace(offset=0) for own in tables.by_feature(self._features)]
        tuning = ssd_write_buffer_size, ssd_max_write_buffer_num, ssd_l0_files_per_compact
        self._rows = self._opened(ssd_storage_directory, *tuning, ssd_rate_limit_mbps)

    def _opened(
        self, directory: Any, buffer: int, buffers: int, files: int, rate: int
    ) -> StoredRows:
        tuning = _backends.checked_tuning(
            ssd_write_buffer_size=buffer,
            ssd_max_write_buffer_num=buffers,
            ssd_l0_files_per_compact=files,
            ssd_rate_limit_mbps=rate,
        )
        size, features = self.max_D_cache, self._features
        tables = {
            "dimensions": [f.dim for f in features],
            "rows": [f.rows for f in features],
            "row formats": [[f.stride, *f[5:]] for f in features],
        }
        name = _backends.store_name(self.tbe_unique_id)
        store = _backends.open_on_disk(
            directory, name, size, tables, {}, tuning, directory == _SCRATCH
        )
        layout, (sets, ways) = (
            RecordLayout(size, {"weights": (torch.uint8, False)}),
            self._cache_shape,
        )
        rows = StoredRows(store, layout, FirstValues(0, 0, 0, torch.uint8, size, size), sets * ways)
        close_with(self, rows, lambda: None)
        return rows

    def close(self) -> None:
        """Commits and releases the store, as the end of the module or the program does."""
        self._rows.close()

    def _keys(self) -> list[str]:
        return ["kv_commit"]

    def _entries(self) -> saving.Entries:
        self._rows.commit()
        return {"kv_commit": saving.as_text(self._rows.store.name_commit())}

    def _prepared(self, entries: saving.Entries) -> saving.Calls:
        return self._rows.reopened_at(saving.from_text(entries, "kv_commit"))[1]

    def _has_reopened_rows(self) -> bool:
        return self._rows.store.estimated_rows() > 0

    def __getstate__(self) -> Any:
        raise TypeError("a module with a store on disk cannot be pickled or copied: open it again")

    @property
    def ssd_db(self) -> RowDatabase:
        return RowDatabase(self._rows, self._stacking, self.total_hash_size)

    def prefetch(self, indices: Tensor, offsets: Tensor) -> Tensor:
        """Starts to load a coming batch's rows. Returns their stacked row numbers."""
        ids = self._stacking.ids_of(indices.cpu(), offsets.cpu(), None, self._bounds[0])[0]
        with self._lock:
            self._rows.prefetch(ids)
        return ids[:, 1].contiguous().to(indices.device)

    def forward(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """As `IntNBitTableBatchedEmbeddingBagsCodegen.forward`."""
        ids, offsets = self._stacking.ids_of(indices.cpu(), offsets.cpu(), None, *self._bounds)
        factors = None if per_sample_weights is None else per_sample_weights.cpu()
        with self._lock, self._rows.lock:
            slots, rows = self._rows.peek(ids), self._rows.rows(self._by_feature)
            output = self._lookup(rows.weights, rows.layout, slots, offsets, factors, UNCHECKED)
        return output.to(indices.device)

    def split_embedding_weights(
        self, split_scale_shifts: bool = True
    ) -> list[tuple[Tensor, Tensor | None]]:
        """Copies of each table's (values, scale and bias), as bytes, or (padded rows, None)."""
        tables: list[tuple[Tensor, Tensor | None]] = []
        firsts = accumulate((f.rows for f in self._features), initial=0)
        for number, (f, first) in enumerate(zip(self._features, firsts, strict=False)):
            with self._lock:
                field = self._rows.layout.fields["weights"]
                table = StoredTable(self._rows, None, field, first, f.rows, f.stride, number=number)
                rows = table.narrow(0, 0, f.rows)
            extra = f.scale_bias_bytes * (f.format in CODE_BITS)
            parts = rows[:, extra : f.row_bytes], rows[:, :extra] if extra else None
            tables.append(parts if split_scale_shifts else (rows, None))
        return tables

    def streaming_update(self, indices: Tensor, weights: Tensor) -> None:
        """Overwrites rows by stacked row number, from uint8 of shape [rows, `max_D_cache`]."""
        ids = checked_ids(indices, "indices", self.total_hash_size)
        rows = checked_rows(weights, "weights", len(ids), self.max_D_cache, torch.uint8)
        with self._lock:
            self._rows.write(self._stacking.of_rows(ids), rows)

    def load_snapshot(
        self,
        ssd_storage_directory: str,
        ssd_shards: int = 1,
        ssd_memtable_flush_period: int = -1,
        ssd_memtable_flush_offset: int = -1,
        ssd_l0_files_per_compact: int = 4,
        ssd_rate_limit_mbps: int = 0,
        ssd_size_ratio: int = 10,
        ssd_compaction_trigger: int = 8,
        ssd_write_buffer_size: int = 2 * 1024**3,
        ssd_max_write_buffer_num: int = 16,
        ssd_uniform_init_lower: float = -0.01,
        ssd_uniform_init_upper: float = 0.01,
    ) -> None:
        """Flushes this store and serves the one in another directory. An error changes nothing."""
        tuning: Any = ssd_max_write_buffer_num, ssd_l0_files_per_compact, ssd_rate_limit_mbps
        with self._lock:
            name = _backends.store_name(self.tbe_unique_id)
            directory = _backends.directory_for(ssd_storage_directory, name, must_exist=True)
            self._rows.commit()
            old, self._rows = self._rows, self._opened(directory, ssd_write_buffer_size, *tuning)
            old.close()


published_in("fbgemm_gpu.tbe.ssd.inference", SSDIntNBitTableBatchedEmbeddingBags)
