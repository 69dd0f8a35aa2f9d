"""Records in RocksDB, each under the eight big-endian bytes of its id among the stacked tables.

An id outside its table's rows may be another table's too. Two bytes then come first: 2^15 + table.
"""

import ctypes
import os
import shutil
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fbgemm_gpu._storage.folder import Commit, Folder
from fbgemm_gpu._storage.stores import Ids, Mask, Records, StorageError, paired
from fbgemm_gpu._weak import WeakValues

# Each row of a call is a Python object for a moment, so calls are kept to this many.
_CHUNK = 2048
# RocksDB reads one call's keys in turn, so it takes threads to keep a disk or several cores busy.
_READERS, _LEAST_SHARE = 4, 256
# Larger or more memtables are no faster, and count against the process's memory.
_LARGEST_MEMTABLE, _MOST_MEMTABLES = 16 << 20, 3
_FEW_FILES = 16
_DATABASES: "WeakValues[_Database]" = WeakValues()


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


def _most_open_files() -> int:
    return max(os.sysconf("SC_OPEN_MAX") // 16, 32)  # a process may have several stores


def _options(tuning: Tuning, open_files: int) -> Any:
    rocksdict = _rocksdict()
    options, blocks = rocksdict.Options(raw_mode=True), rocksdict.BlockBasedOptions()
    blocks.set_bloom_filter(10, False)  # most reads of a young table find nothing
    if tuning.block_cache_bytes:
        blocks.set_block_cache(rocksdict.Cache(tuning.block_cache_bytes))
    else:
        blocks.disable_cache()  # the rows in use are cached already
    options.set_block_based_table_factory(blocks)
    options.set_compression_type(rocksdict.DBCompressionType.none())  # floats do not compress
    buffers = min(max(tuning.write_buffers, 2), _MOST_MEMTABLES)
    options.set_max_write_buffer_number(buffers)
    options.set_write_buffer_size(min(tuning.write_buffer_bytes // buffers, _LARGEST_MEMTABLE))
    options.set_memtable_prefix_bloom_ratio(0.02)
    options.set_memtable_whole_key_filtering(True)
    options.set_level_zero_file_num_compaction_trigger(tuning.files_per_compaction)
    # Outdated copies of rows wait in the upper levels, and the disk holds them too.
    options.set_level_zero_slowdown_writes_trigger(2 * tuning.files_per_compaction)
    options.set_max_bytes_for_level_base(4 * _LARGEST_MEMTABLE)
    options.set_target_file_size_base(2 * _LARGEST_MEMTABLE)
    options.set_max_open_files(open_files)
    options.set_table_cache_num_shard_bits(0)  # or each of 64 shards could keep a file open
    if tuning.rate_limit_mbps:
        options.set_ratelimiter(tuning.rate_limit_mbps << 20, 100_000, 10)
    return options


def _prefix(table: int) -> bytes:
    return (2**15 + table).to_bytes(2, "big")


def _share_out(work: Callable[[slice], None], parts: list[slice]) -> list[slice]:
    """Works on this thread and some helpers. Returns the parts that failed, or are overdue."""
    left, done, helpers = enumerate(parts), set(), []

    def take_turns() -> None:
        with suppress(Exception):
            for number, part in left:
                work(part)
                done.add(number)

    with suppress(RuntimeError):  # no thread starts as the interpreter ends
        for _ in parts[1:_READERS]:
            (helper := threading.Thread(target=take_turns, daemon=True)).start()
            helpers.append(helper)
    take_turns()
    for helper in helpers:
        helper.join(1)  # a collection of garbage there may wait for this thread
    return [part for number, part in enumerate(parts) if number not in done]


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


class _Database:
    """RocksDB on a working copy, which goes when it does."""

    owner = 0  # the process that has started RocksDB's threads

    def __init__(self, folder: Folder, commit: Commit, tuning: Tuning, is_writable: bool) -> None:
        rocksdict, most = _rocksdict(), _most_open_files()
        # A snapshot with all of its files open outlives its store's folder.
        holds_all = not is_writable and len(commit.head["files"]) <= most
        options = _options(tuning, -1 if holds_all else most)
        access = rocksdict.AccessType.read_write if is_writable else rocksdict.AccessType.read_only
        _Database.owner = os.getpid()
        with _explained(folder.path, "opened"):
            copy = folder.working_copy(commit)
            # Unless the family is named, a reopened one has no bloom filter and no block cache.
            self.rows = rocksdict.Rdict(str(copy), options, {"default": options}, access())
        self.discard = weakref.finalize(self, _discard, self.rows, copy, os.getpid())
        self.discard.atexit = not is_writable  # its store commits first
        _DATABASES.add(self)


def _discard(rows: Any, path: Path, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(Exception):  # nothing in a working copy is worth an error
            rows.close()
        shutil.rmtree(path, ignore_errors=True)


def _disown() -> None:
    """A forked child has none of RocksDB's threads, so it must never run what waits for them."""
    for database in _DATABASES:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(database.rows))
    if _Database.owner and hasattr(library := ctypes.CDLL(None), "on_exit"):
        library.on_exit(library._exit, None)  # after Python's cleanup, and before RocksDB's


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)


def require_own_process() -> None:
    if _Database.owner not in (0, os.getpid()):
        raise StorageError(
            "a forked process cannot use a store on disk once its parent has, as RocksDB's threads "
            "stay behind: start it with the method spawn or forkserver"
        )


class RocksSnapshot:
    """The last commit of a folder. It stays readable whatever becomes of the store."""

    def __init__(
        self, folder: Folder, size: int, tuning: Tuning, is_writable: bool = False
    ) -> None:
        self.size, self.notes, self.path = size, folder.head["notes"], folder.path
        self.ends = np.cumsum(heights := folder.head["tables"]["rows"])
        self._firsts = self.ends - heights
        self._database = _Database(folder, folder, tuning, is_writable)

    def _keys(self, ids: Ids) -> list[bytes]:
        tables, own = ids.T
        keys = own.astype(">i8").view("V8").tolist()
        is_outside = (own < self._firsts[tables]) | (own >= self.ends[tables])
        for at, table in zip(
            np.flatnonzero(is_outside).tolist(), tables[is_outside].tolist(), strict=True
        ):
            keys[at] = _prefix(table) + keys[at]
        return keys

    def _fill(self, ids: Ids, records: Records, found: Mask, part: slice) -> None:
        values = self._database.rows.get(self._keys(ids[part]))
        found[part] = np.fromiter(map(bool, values), bool, len(values))
        joined = np.frombuffer(b"".join(filter(None, values)), np.uint8)
        records[part][found[part]] = joined.reshape(found[part].sum(), self.size)

    def read(self, ids: Ids) -> tuple[Records, Mask]:
        records, found = np.zeros((len(ids), self.size), np.uint8), np.zeros(len(ids), bool)
        require_own_process()
        size = min(max(len(ids) // (2 * _READERS), _LEAST_SHARE), _CHUNK)
        parts = [slice(first, first + size) for first in range(0, len(ids), size)]
        with _explained(self.path, "read"):
            if left := _share_out(partial(self._fill, ids, records, found), parts):
                records, found = records.copy(), found.copy()  # a late helper writes to the old
            for part in left:
                self._fill(ids, records, found, part)
        return records, found

    def estimated_rows(self) -> int:
        """A row that was rewritten may count more than once."""
        with _explained(self.path, "read"):
            return self._database.rows.property_int_value("rocksdb.estimate-num-keys")

    def _listed(self, start: bytes, stop: bytes = b"\xff\xff", most: int = 2**60) -> Ids:
        """In the order of their keys."""
        by_size = {8: bytearray(), 10: bytearray()}
        require_own_process()
        with _explained(self.path, "read"):
            cursor = self._database.rows.iter()
            cursor.seek(start)
            while most and cursor.valid() and (key := cursor.key()) < stop:
                by_size[len(key)] += key
                most -= 1
                cursor.next()
            cursor.status()
        inside, outside = np.frombuffer(by_size[8], ">i8"), np.frombuffer(by_size[10], ">u2,>i8")
        tables = np.searchsorted(self.ends, inside, "right"), outside["f0"] - 2**15
        return paired(np.concatenate(tables), np.concatenate([inside, outside["f1"]]))

    def ids_after(self, last: Ids, most: int) -> Ids:
        """Those that follow the one id in `last`, or with none the first."""
        return self._listed(b"".join(self._keys(last)) + b"\0", most=most)

    def ids_of(self, table: int) -> Ids:
        rows = (int(own[table]).to_bytes(8, "big") for own in (self._firsts, self.ends))
        spans = rows, (_prefix(table), _prefix(table + 1))
        return np.concatenate([self._listed(*span)[:, 1] for span in spans])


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
        require_own_process()
        self._writing = _rocksdict().WriteOptions()
        self._writing.disable_wal = True  # a crash goes back to the last commit anyway
        self._writing.no_slowdown = True  # or a write would wait with the GIL in hand
        self._tuning, self.is_temporary = tuning, is_temporary
        with _explained(path, "opened"):
            self._folder = Folder(path, tables, notes)
        try:
            super().__init__(self._folder, size, tuning, is_writable=True)
        except BaseException:
            self._folder.close()
            raise
        self._is_changed = not self._folder.head["commit"]  # a snapshot needs files

    def _apply(self, method: str, *columns: list[bytes]) -> None:
        self._is_changed = True
        with _explained(self.path, "written"):
            while True:
                batch = _rocksdict().WriteBatch(raw_mode=True)
                deque(map(getattr(batch, method), *columns), maxlen=0)
                try:
                    return self._database.rows.write(batch, self._writing)
                except Exception as error:
                    if "Write stall" not in str(error):
                        raise
                time.sleep(0.005)

    def write(self, ids: Ids, records: Records) -> None:
        # The memtable takes ascending keys faster. Of equal ones the last must stay the last.
        order = ids[:, 1].argsort(kind="stable")
        for first in range(0, len(ids), _CHUNK):
            part = order[first : first + _CHUNK]
            self._apply(
                "put", self._keys(ids[part]), records[part].view(f"V{self.size}")[:, 0].tolist()
            )

    def delete(self, ids: Ids) -> None:
        for first in range(0, len(ids), _CHUNK):
            self._apply("delete", self._keys(ids[first : first + _CHUNK]))

    def commit(self, notes: dict[str, Any]) -> None:
        """Costs nothing if neither the records nor the notes have changed."""
        if not self._is_changed and notes == self._folder.head["notes"]:
            return
        if len(self._folder.head["files"]) > _FEW_FILES:
            # RocksDB merges only files that overlap, and those of ascending ids never would.
            self._apply("delete", [b"", b"\xff"])
        with _explained(self.path, "written"):
            self._flush()
            self._folder.commit(self._save, notes)
        self.notes, self._is_changed = notes, False

    def _flush(self) -> None:
        """rocksdict would wait with the GIL in hand: for room in level 0, and then for the file."""
        rows, most = self._database.rows, 2 * self._tuning.files_per_compaction - 1

        def wait_until(name: str, limit: int) -> None:
            while int(rows.property_value(f"rocksdb.{name}")) >= limit:
                if rows.property_int_value("rocksdb.background-errors"):
                    return
                time.sleep(0.001)

        wait_until("num-immutable-mem-table", 1)
        wait_until("num-files-at-level0", most)
        rows.flush(wait=False)
        wait_until("num-immutable-mem-table", 1)
        rows.flush()  # it raises what went wrong

    def _save(self, path: str) -> None:
        _rocksdict().Checkpoint(self._database.rows).create_checkpoint(path)

    def snapshot(self) -> RocksSnapshot:
        return RocksSnapshot(self._folder, self.size, self._tuning)

    def export(self) -> Path:
        """A directory that keeps the last commit. That of a temporary store outlives it."""
        home = self.path.parent
        stem = home.with_name(f"snapshot-{home.name}") if self.is_temporary else None
        with _explained(self.path, "copied"):
            return self._folder.export(stem or self.path / "snapshot")

    def name_commit(self) -> dict[str, Any]:
        """Keeps the last commit, and returns what `reopened_at` needs to find it."""
        return {"folder": str(self.export() / self.path.name), "checksum": self._folder.checksum}

    def reopened_at(self, name: dict[str, Any]) -> tuple[dict[str, Any], list[Callable[[], None]]]:
        """Opens a named commit. Returns its notes, and the calls that make it the store's state."""
        kept = Path(name["folder"])
        places = [self.path / kept.parent.name / kept.name, kept]  # the store may have been moved
        with _explained(kept, "opened"):
            commit = self._folder.kept(places, name["checksum"])
        database = _Database(self._folder, commit, self._tuning, is_writable=True)
        changes = {"_database": database, "notes": commit.head["notes"], "_is_changed": True}
        return commit.head["notes"], [partial(vars(self).update, changes)]

    @property
    def is_inherited(self) -> bool:
        return _Database.owner != os.getpid()

    def close(self) -> None:
        self._database.discard()
        self._folder.close()
        if self.is_temporary:
            shutil.rmtree(self.path.parent, ignore_errors=True)
