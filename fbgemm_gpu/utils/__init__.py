"""Small helpers that FBGEMM makes public."""

from fbgemm_gpu._compat.utils.environment import updated_env
from fbgemm_gpu._compat.utils.file_store import FileStore
from fbgemm_gpu._compat.utils.loader import TorchLibraryFragment
