"""Changes the environment for a while."""

from fbgemm_gpu._compat.utils.environment import updated_env
