"""Records in RocksDB, each under the eight big-endian bytes of its id."""

import os
import shutil
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fbgemm_gpu._storage.folder import Folder
from fbgemm_gpu._storage.stores import Ids, Mask, Records, StorageError

# Each row of a call is a Python object for a moment, so calls are kept to this many.
_CHUNK = 2048
# Larger or more memtables are no faster, and count against the process's memory.
_LARGEST_MEMTABLE, _MOST_MEMTABLES = 16 << 20, 3


class Tuning(NamedTuple):
    write_buffer_bytes: int
    write_buffers: int
    files_per_compaction: int
    rate_limit_mbps: int
    block_cache_bytes: int = 0


def _rocksdict() -> Any:
    try:
        import rocksdict
    except ImportError as error:
        raise ImportError(
            "tables on an SSD need the package rocksdict: install it, or fbgemm_gpu's extra `ssd`"
        ) from error
    return rocksdict


def _options(tuning: Tuning) -> Any:
    rocksdict = _rocksdict()
    options, blocks = rocksdict.Options(raw_mode=True), rocksdict.BlockBasedOptions()
    blocks.set_bloom_filter(10, False)  # most reads of a young table find nothing
    blocks.set_block_cache(rocksdict.Cache(max(tuning.block_cache_bytes, 1 << 20)))
    options.set_block_based_table_factory(blocks)
    options.set_compression_type(rocksdict.DBCompressionType.none())  # floats do not compress
    buffers = min(max(tuning.write_buffers, 2), _MOST_MEMTABLES)
    options.set_max_write_buffer_number(buffers)
    options.set_write_buffer_size(min(tuning.write_buffer_bytes // buffers, _LARGEST_MEMTABLE))
    options.set_memtable_prefix_bloom_ratio(0.02)
    options.set_memtable_whole_key_filtering(True)
    options.set_level_zero_file_num_compaction_trigger(tuning.files_per_compaction)
    if tuning.rate_limit_mbps:
        options.set_ratelimiter(tuning.rate_limit_mbps << 20, 100_000, 10)
    return options


def _keys(ids: Ids) -> list[bytes]:
    return ids.astype(">i8").view("V8").tolist()


@contextmanager
def _explained(path: Path, action: str) -> Iterator[None]:
    try:
        yield
    except (StorageError, MemoryError):
        raise
    except Exception as error:  # rocksdict raises nothing narrower
        state = " is damaged, and" * str(error).startswith("Corruption")
        raise StorageError(
            f"the store in {path}{state} cannot be {action}: {error}. The files of its last "
            "completed flush are left as they are"
        ) from error


def _discard(database: Any, path: Path, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(Exception):  # nothing in a working copy is worth an error
            database.close()
        shutil.rmtree(path, ignore_errors=True)


class RocksSnapshot:
    """The last commit of a folder. It stays readable whatever becomes of the store."""

    def __init__(
        self, folder: Folder, size: int, tuning: Tuning, is_writable: bool = False
    ) -> None:
        self.size, self.notes, self._path = size, folder.head["notes"], folder.path
        rocksdict, options = _rocksdict(), _options(tuning)
        access = rocksdict.AccessType.read_write if is_writable else rocksdict.AccessType.read_only
        with _explained(self._path, "opened"):
            copy = folder.working_copy()
            self._database = rocksdict.Rdict(str(copy), options, access_type=access())
        self._discard = weakref.finalize(self, _discard, self._database, copy, os.getpid())

    def read(self, ids: Ids) -> tuple[Records, Mask]:
        records, found = np.zeros((len(ids), self.size), np.uint8), np.zeros(len(ids), bool)
        with _explained(self._path, "read"):
            for first in range(0, len(ids), _CHUNK):
                part = slice(first, first + _CHUNK)
                values = self._database.get(_keys(ids[part]))
                found[part] = np.fromiter(map(bool, values), bool, len(values))
                joined = np.frombuffer(b"".join(filter(None, values)), np.uint8)
                records[part][found[part]] = joined.reshape(found[part].sum(), self.size)
        return records, found

    def ids_between(self, first: int, end: int) -> Ids:
        keys, (start, stop) = bytearray(), _keys(np.array([first, end]))
        with _explained(self._path, "read"):
            cursor = self._database.iter()
            cursor.seek(start)
            while cursor.valid() and (key := cursor.key()) < stop:
                keys += key
                cursor.next()
            cursor.status()
        return np.frombuffer(keys, ">i8").astype(np.int64)


class RocksStore(RocksSnapshot):
    """A temporary store goes when it is closed, and takes its parent directory with it."""

    def __init__(
        self,
        path: Path,
        size: int,
        tables: dict[str, Any],
        notes: dict[str, Any],
        tuning: Tuning,
        is_temporary: bool,
    ) -> None:
        self._unlogged = _rocksdict().WriteOptions()
        self._unlogged.disable_wal = True  # a crash goes back to the last commit anyway
        self._tuning, self._is_temporary = tuning, is_temporary
        with _explained(path, "opened"):
            self._folder = Folder(path, tables, notes)
        try:
            super().__init__(self._folder, size, tuning, is_writable=True)
        except BaseException:
            self._folder.close()
            raise

    def _apply(self, method: str, *columns: list[bytes]) -> None:
        batch = _rocksdict().WriteBatch(raw_mode=True)
        deque(map(getattr(batch, method), *columns), maxlen=0)
        with _explained(self._path, "written"):
            self._database.write(batch, self._unlogged)

    def write(self, ids: Ids, records: Records) -> None:
        order = ids.argsort()  # the memtable takes ascending keys faster
        for first in range(0, len(ids), _CHUNK):
            part = order[first : first + _CHUNK]
            self._apply("put", _keys(ids[part]), records[part].view(f"V{self.size}")[:, 0].tolist())

    def delete(self, ids: Ids) -> None:
        for first in range(0, len(ids), _CHUNK):
            self._apply("delete", _keys(ids[first : first + _CHUNK]))

    def commit(self, notes: dict[str, Any]) -> None:
        with _explained(self._path, "written"):
            self._database.flush()
            self._folder.commit(self._save, notes)
        self.notes = notes

    def _save(self, path: str) -> None:
        _rocksdict().Checkpoint(self._database).create_checkpoint(path)

    def snapshot(self) -> RocksSnapshot:
        return RocksSnapshot(self._folder, self.size, self._tuning)

    def export(self) -> Path:
        with _explained(self._path, "copied"):
            return self._folder.export()

    def close(self) -> None:
        self._discard()
        self._folder.close()
        if self._is_temporary:
            shutil.rmtree(self._path.parent, ignore_errors=True)
