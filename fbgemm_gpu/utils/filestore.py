"""Files under one folder."""

from fbgemm_gpu._compat.utils.file_store import FileStore
