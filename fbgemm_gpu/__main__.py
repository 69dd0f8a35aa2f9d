"""``python -m fbgemm_gpu``: what is installed, and what it will run on."""

import importlib.util

import torch

import fbgemm_gpu
from fbgemm_gpu import _native, _script_classes, _version, kernels

if __name__ == "__main__":
    available = ", ".join(_native.instruction_sets())
    remark = f"this machine runs {available}" if _native.IS_LOADED else "no native library: slow"
    limit = " (inference only)" if _version.IS_INFERENCE_ONLY else ""
    print(f"version:          {fbgemm_gpu.__version__}")
    print(f"variant:          {fbgemm_gpu.__variant__}{limit}")
    print(f"torch:            {torch.__version__}")
    print(f"instruction set:  {_native.instruction_set()} ({remark})")
    print(f"threads:          {torch.get_num_threads()}")
    print(f"script classes:   {_script_classes.WHY_MISSING or 'loaded'}")
    has_gpus = torch.version.cuda or torch.version.hip or importlib.util.find_spec("triton")
    print(f"GPU kernels:      {kernels.status() if has_gpus else 'none: this PyTorch is for CPUs'}")
