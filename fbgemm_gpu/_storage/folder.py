"""The files of a store, and how one whole state replaces another.

`store.json` names the current commit, a RocksDB checkpoint that is never opened or changed. All
work goes to a copy made of hard links. Renaming a new `store.json` into place is the commit.
"""

import json
import os
import re
import shutil
import zlib
from collections.abc import Callable
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from fbgemm_gpu._storage.stores import StorageError

# Raise it when the files or the records change, and keep reading the older ones.
FORMAT_VERSION = 2
_HEAD = "store.json"
_LARGEST_HEAD = 64 << 20


def _fingerprint(file: Path) -> list[int]:
    # RocksDB checks the blocks of its tables as it reads them, but forgives a cut manifest.
    return [file.stat().st_size, 0 if file.suffix == ".sst" else zlib.crc32(file.read_bytes())]


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _is_like(value: Any, model: Any) -> bool:
    """Whether it has the model's types all through, and no integer outside [0, 2^63)."""
    if type(value) is not type(model):
        return False
    if isinstance(model, dict):
        return all(name in value and _is_like(value[name], own) for name, own in model.items())
    if isinstance(model, list):
        return len(value) == len(model) and all(map(_is_like, value, model))
    return 0 <= value < 2**63 if isinstance(model, int) else value - value == 0


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_all(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder, folder.parent):
        _sync(path)


def _lock(file: Any, is_taken: bool) -> None:
    import fcntl  # which Windows lacks, where TorchRec still imports this module

    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if is_taken else fcntl.LOCK_UN)


def _link_or_copy(source: str, target: str) -> None:
    try:
        (os.link if source.endswith(".sst") else shutil.copyfile)(source, target)
    except OSError:
        shutil.copyfile(source, target)


class Commit:
    """The last commit of the store in `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def head(self) -> dict[str, Any]:
        return json.loads((self.path / _HEAD).read_bytes())["content"]

    @property
    def checksum(self) -> int:
        """It tells this commit from any other, of any store."""
        return _checksum(self.head)

    @property
    def files(self) -> Path:
        return self.path / f"commit-{self.head['commit']}"

    def copy_to(self, target: Path) -> Path:
        if self.head["files"]:
            shutil.copytree(self.files, target, copy_function=_link_or_copy)
        return target

    def damaged(self, cause: object) -> StorageError:
        return StorageError(f"the store in {self.path} is damaged, and is left as it is: {cause}")

    def check(self, tables: dict[str, Any], notes: dict[str, Any]) -> None:
        if (size := (self.path / _HEAD).stat().st_size) > _LARGEST_HEAD:
            raise self.damaged(f"{_HEAD} has {size} bytes, past {_LARGEST_HEAD}")
        try:
            stamped = json.loads((self.path / _HEAD).read_bytes())
            is_newer = stamped["format"] > FORMAT_VERSION
            is_whole = is_newer or stamped["checksum"] == _checksum(stamped["content"])
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            cause = f"{type(error).__name__}: {error}"
            raise self.damaged(f"{_HEAD} cannot be read ({cause})") from None
        if is_newer:
            raise StorageError(
                f"the store in {self.path} has format {stamped['format']}, but this release of "
                f"fbgemm_gpu reads up to {FORMAT_VERSION}: install a newer one"
            )
        if not is_whole:
            raise self.damaged(f"{_HEAD} fails its checksum")
        head = stamped["content"]
        if not _is_like(head, {"tables": {}, "notes": {}, "commit": 0, "files": {}}):
            raise self.damaged(f"{_HEAD} does not describe a store")
        for name, own in tables.items():
            if (stored := head["tables"].get(name)) != own:
                raise StorageError(
                    f"the store in {self.path} has {name} {stored}, but this module has {own}"
                )
        names = all(re.fullmatch(r"\w[\w.-]{0,99}", name) for name in head["files"])
        is_listed = "CURRENT" in head["files"] if head["commit"] else not head["files"]
        if not (_is_like(head["notes"], notes) and names and is_listed):
            raise self.damaged(f"{_HEAD} has bad notes, or a bad list of files")
        for name, fingerprint in head["files"].items():
            file = self.path / f"commit-{head['commit']}" / name
            if not file.is_file() or _fingerprint(file) != fingerprint:
                raise self.damaged(f"{file.relative_to(self.path)} is missing, cut or changed")


class Folder(Commit):
    """Holds the store's lock. `tables` must be as the store has them; `notes` are a new one's."""

    def __init__(self, path: Path, tables: dict[str, Any], notes: dict[str, Any]) -> None:
        super().__init__(path)
        path.mkdir(parents=True, exist_ok=True)
        self._lock = (path / "lock").open("ab")
        try:
            self._open(json.loads(json.dumps(tables)), notes)
        except BaseException:
            self._lock.close()
            raise

    def _open(self, tables: dict[str, Any], notes: dict[str, Any]) -> None:
        try:
            _lock(self._lock, is_taken=True)
        except BlockingIOError:
            raise StorageError(
                f"the store in {self.path} is locked: another module or process has it open. "
                "Close that one, or give this one its own ssd_storage_directory or tbe_unique_id"
            ) from None
        if (self.path / _HEAD).exists():
            self.check(tables, notes)
        elif any(self.path.glob("commit-*")):
            raise self.damaged(f"{_HEAD} is missing")
        else:
            self._write_head({"tables": tables, "notes": notes, "commit": 0, "files": {}})
            _sync(self.path.parent)
        # A crash can leave the next commit. A later one means that an old head was put back.
        for path in self.path.glob("commit-*"):
            number = path.name.removeprefix("commit-")
            if number.isdecimal() and int(number) > self.head["commit"] + 1:
                raise self.damaged(f"{_HEAD} is older than {path.name}")
        self._remove_leftovers("commit-*", "work-*")

    def _write_head(self, head: dict[str, Any]) -> None:
        draft = self.path / f"{_HEAD}.new"
        stamped = {"format": FORMAT_VERSION, "checksum": _checksum(head), "content": head}
        draft.write_text(json.dumps(stamped) + "\n")
        _sync(draft)
        # It is read again, so that wherever Ctrl-C strikes, it is what the disk has.
        vars(self).pop("head", None)
        draft.replace(self.path / _HEAD)
        _sync(self.path)

    def _remove_leftovers(self, *patterns: str) -> None:
        for path in [path for pattern in patterns for path in self.path.glob(pattern)]:
            # A copy that a user has made beside them is not ours to delete.
            is_ours = re.fullmatch(r"commit-\d+(\.tmp)?|work-[\w-]+", path.name)
            if is_ours and path != self.files:
                shutil.rmtree(path, ignore_errors=True)

    def working_copy(self, commit: Commit) -> Path:
        """A new folder with the commit's files."""
        return commit.copy_to(self.path / f"work-{os.urandom(6).hex()}")

    def commit(self, save: Callable[[str], None], notes: dict[str, Any]) -> None:
        """`save` writes a checkpoint to a folder that does not exist yet."""
        self._remove_leftovers("commit-*")
        number = self.head["commit"] + 1
        save(str(target := self.path / f"commit-{number}"))
        files = {file.name: _fingerprint(file) for file in sorted(target.iterdir())}
        sync_all(target)  # RocksDB syncs its own files, but rocksdict adds one after that
        self._write_head(self.head | {"notes": notes, "commit": number, "files": files})
        self._remove_leftovers("commit-*")

    def export(self, stem: Path) -> Path:
        """Copies the last commit to a directory that a module can be given, named after `stem`."""
        for copy in count():
            target = stem.with_name(f"{stem.name}-{self.head['commit']}" + f"-{copy}" * bool(copy))
            if not target.exists():
                break
            # One that was opened and trained on has become a store of its own.
            if (kept := target / self.path.name / _HEAD).is_file() and (
                kept.read_bytes() == (self.path / _HEAD).read_bytes()
            ):
                return target
        draft = self.path / f"work-{os.urandom(6).hex()}"
        self.copy_to(draft / self.path.name / self.files.name)
        shutil.copyfile(self.path / _HEAD, draft / self.path.name / _HEAD)
        sync_all(draft)
        draft.rename(target)
        _sync(target.parent)
        return target

    def kept(self, places: list[Path], checksum: int) -> Commit:
        """An exported commit of the same tables, from the first of the places that has it."""
        for commit in map(Commit, places):
            if (commit.path / _HEAD).exists():
                commit.check(self.head["tables"], self.head["notes"])
                if commit.checksum == checksum:
                    return commit
        raise StorageError(
            f"the state dict names the commit in {places[-1]}, which is gone or has been trained on"
        )

    def close(self) -> None:
        # Forked children share the lock, so closing the file would not be enough.
        if not self._lock.closed:
            _lock(self._lock, is_taken=False)
            self._lock.close()
