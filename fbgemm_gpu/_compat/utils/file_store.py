"""Files under one folder."""

import io
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import torch

from fbgemm_gpu._core.errors import ensure
from fbgemm_gpu._pickling import published_in


@dataclass(frozen=True)
class FileStore:
    """Reads and writes paths under the folder `bucket`. Methods that write return the store."""

    bucket: str

    def __post_init__(self) -> None:
        ensure(Path(self.bucket).is_dir(), f"the bucket {self.bucket!r} is not a folder")

    def _at(self, path: str) -> Path:
        ensure(".." not in Path(path).parts, f"{path!r} would leave the bucket")
        return Path(self.bucket, path.lstrip("/"))

    def write(
        self, path: str, raw_input: BinaryIO | torch.Tensor | Path, ttls: int = 864000
    ) -> "FileStore":
        """Stores a whole stream, a file or a saved tensor. Nothing expires, whatever `ttls`."""
        target = self._at(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(raw_input, torch.Tensor):
            torch.save(raw_input, target)
        elif isinstance(raw_input, Path):
            shutil.copyfile(raw_input, target)
        else:
            raw_input.seek(0)
            target.write_bytes(raw_input.read())
        return self

    def read(self, path: str) -> io.BytesIO:
        return io.BytesIO(self._at(path).read_bytes())

    def exists(self, path: str) -> bool:
        return self._at(path).exists()

    def remove(self, path: str) -> "FileStore":
        self._at(path).unlink(missing_ok=True)
        return self

    def create_directory(self, path: str) -> "FileStore":
        self._at(path).mkdir(parents=True, exist_ok=True)
        return self

    def remove_directory(self, path: str) -> "FileStore":
        """The folder must be empty."""
        self._at(path).rmdir()
        return self


published_in("fbgemm_gpu.utils.filestore", FileStore)
