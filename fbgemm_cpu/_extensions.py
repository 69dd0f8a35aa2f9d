"""The optional instructions that products use on top of the instruction set."""

from collections.abc import Iterator
from contextlib import contextmanager

from fbgemm_gpu._native import _library


def extensions() -> list[str]:
    """Which of "dot_product" (VNNI, or NEON's), "bf16" and "amx" products use now.

    ``FBGEMM_ISA_EXTENSIONS=0`` turns them off.
    """
    names = ("dot_product", "bf16", "amx")
    return [name for code, name in enumerate(names) if _library.fbgemm_uses_extension(code)]


@contextmanager
def extensions_allowed(allowed: bool) -> Iterator[None]:
    before = _library.fbgemm_allow_extensions(allowed)
    try:
        yield
    finally:
        _library.fbgemm_allow_extensions(before)
