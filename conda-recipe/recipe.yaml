# For rattler-build. `nox -s conda` runs it on each variant's wheel, so that both kinds of package
# hold the same library. Like the wheel, one package serves every Python and PyTorch.
context:
  variant: ${{ env.get("FBGEMM_VARIANT") }}

package:
  name: fbgemm-gpu
  version: ${{ env.get("FBGEMM_VERSION") }}

source:
  - path: ${{ env.get("FBGEMM_WHEEL") }}
  - path: ../LICENSE

build:
  number: 0
  string: ${{ variant }}_0
  script: python -m pip install --no-deps --no-index --no-compile ./*.whl
  python:
    version_independent: true
  variant:
    # A request that names no variant gets the one for the CPU.
    down_prioritize_variant: ${{ 0 if variant == "cpu" else 1 }}
  dynamic_linking:
    # `import torch` loads all that the library links to.
    binary_relocation: false

requirements:
  host:
    - python 3.11.*
    - pip
  run:
    - __glibc >=2.28
    - libgcc
    - numpy
    - python >=3.10
    - if: variant == "cpu"
      then: pytorch >=2.10
    - if: variant == "cuda"
      then:
        - pytorch >=2.10 cuda*
        - triton >=3.6
  # conda-forge has no PyTorch for ROCm. It comes from pip, and one from conda would hide it.
  run_constraints:
    - if: variant == "rocm"
      then: pytorch >=2.10 rocm*
  ignore_run_exports:
    from_package: [python]

tests:
  - package_contents:
      site_packages:
        - fbgemm_cpu/__init__.py
        - fbgemm_cpu/include/fbgemm_cpu/serve.h
        - fbgemm_gpu/deploy/__init__.py
        - fbgemm_gpu/nn/__init__.py
        - fbgemm_gpu/optim/__init__.py
        - fbgemm_gpu/libfbgemm_classes.so
        - fbgemm_gpu/libfbgemm_libtorch.so
        - fbgemm_gpu/libfbgemm_ops.so
        - fbgemm_gpu/libfbgemm_serve.so

about:
  summary: Fast embedding-table, sparse and quantization kernels behind FBGEMM's interface
  description: An independent implementation of the interface of FBGEMM. It is not Meta's FBGEMM.
  license: BSD-3-Clause
  license_file: LICENSE
