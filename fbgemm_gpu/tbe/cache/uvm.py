"""FBGEMM's import path for hints about unified memory."""

from fbgemm_gpu._compat.uvm import cudaMemAdvise, cudaMemoryAdvise, cudaMemPrefetchAsync
