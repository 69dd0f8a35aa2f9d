"""Products of FP8 matrices with a scale for each row."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fbgemm_gpu.kernels import _tiles
from fbgemm_gpu.kernels._indexing import program, span
from fbgemm_gpu.kernels._launch import divide_up, kernel, launch
from fbgemm_gpu.kernels._numbers import e4m3_value, load, store
from fbgemm_gpu.kernels._strides import places, steps_of
from fbgemm_gpu.kernels._target import target_of
from fbgemm_gpu.ops._checks import FLOAT_DTYPES
from fbgemm_gpu.ops.fp8_gemm import _empty_product

_NATIVE, _E5M2, _E4M3FN, _E4M3FNUZ = map(tl.constexpr, range(4))
_KINDS = {torch.float8_e5m2: _E5M2, torch.float8_e4m3fn: _E4M3FN, torch.float8_e4m3fnuz: _E4M3FNUZ}


@triton.jit
def _operand(pointers: tl.tensor, mask: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Codes that the matrix units do not know become FP16, which holds them exactly."""
    codes = tl.load(pointers, mask, other=0.0)
    if KIND == _NATIVE:
        return codes
    elif KIND == _E5M2:
        return (codes.to(tl.int16) << 8).to(tl.float16, bitcast=True)
    else:
        return e4m3_value(codes.to(tl.int32), KIND == _E4M3FNUZ).to(tl.float16)


@kernel
def _multiply_fp8(
    x: tl.tensor,
    w: tl.tensor,
    x_steps: tl.tuple,
    w_steps: tl.tuple,
    x_scale: tl.tensor,
    w_scale: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    height: tl.int64,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    X_KIND: tl.constexpr,
    W_KIND: tl.constexpr,
    STEP: tl.constexpr,
    FAST_TERMS: tl.constexpr,
    BAND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # Neighbouring programs walk down a band of rows, so that they share tiles in the cache.
    down, across = tl.cdiv(height, ROWS), (WIDTH + COLUMNS - 1) // COLUMNS
    batch, tile = program() // (down * across), program() % (down * across)
    top = tile // (BAND * across) * BAND
    band, tile = tl.minimum(down - top, BAND), tile - top * across
    rows, columns = span(top + tile % band, ROWS)[:, None], span(tile // band, COLUMNS)[None, :]
    in_rows, in_columns = rows < height, columns < WIDTH
    rows, w_rows = batch * height + rows, batch * WIDTH + columns
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, DEPTH, STEP):
        k = first + tl.arange(0, STEP)
        left = places(x, x_steps, rows, k[None, :], x + rows * DEPTH + k[None, :])
        right = places(w, w_steps, w_rows, k[:, None], w + w_rows * DEPTH + k[:, None])
        a = _operand(left, in_rows & (k[None, :] < DEPTH), X_KIND)
        b = _operand(right, in_columns & (k[:, None] < DEPTH), W_KIND)
        sums = tl.dot(a, b, sums, max_num_imprecise_acc=FAST_TERMS)
    sums *= load(x_scale + rows, in_rows) * load(w_scale + w_rows, in_columns)
    if bias is not None:
        sums += load(bias + w_rows, in_columns)
    store(output + rows * WIDTH + columns, sums, in_rows & in_columns)


def _product(
    output: Tensor, x: Tensor, w: Tensor, scales: tuple[Tensor | None, ...], is_fast: bool
) -> Tensor:
    """`scales` are those of x and w, and the bias."""
    batches, (width, depth) = math.prod(w.shape[:-2]), w.shape[-2:]
    rows = math.prod(x.shape[:-1])
    for scale, size in zip(scales, (rows, batches * width, batches * width), strict=True):
        if scale is not None and (scale.numel() != size or scale.dtype not in FLOAT_DTYPES):
            return NotImplemented
    if output.numel() == 0:
        return output
    is_native = x.dtype == w.dtype == target_of(x.device).fp8
    x_kind, w_kind = (_NATIVE.value if is_native else _KINDS[t.dtype].value for t in (x, w))
    height = rows // batches
    tile = _tiles.GEMM_TILE if height > _tiles.GEMM_SHORT_TILE.rows else _tiles.GEMM_SHORT_TILE
    step = _tiles.GEMM_STEP_BYTES // (1 if is_native else 2)
    launch(
        _multiply_fp8,
        batches * divide_up(height, tile.rows) * divide_up(width, tile.columns),
        tile,
        *(t if is_native else t.view(torch.uint8) for t in (x, w)),
        *(steps_of(x, -1), steps_of(w, -1)),
        *(None if scale is None else scale.contiguous() for scale in scales),
        *(output, height, width, depth, x_kind, w_kind, step),
        # Some matrix units sum FP8 products with fewer bits than FP32: this many at a time.
        FAST_TERMS=0 if not is_native else step if is_fast else 32,
        BAND=_tiles.GEMM_BAND,
    )
    return output


def f8f8bf16_rowwise(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
) -> Tensor:
    return _product(_empty_product(x, w), x, w, (x_scale, w_scale, bias), use_fast_accum)


def f8f8bf16_rowwise_batched(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
    output: Tensor | None = None,
) -> Tensor:
    result = _empty_product(x, w, batched=True)
    if output is not None and (output.shape, output.dtype) != (result.shape, result.dtype):
        return NotImplemented
    result = _product(result, x, w, (x_scale, w_scale, bias), use_fast_accum)
    if output is not None and result is not NotImplemented:
        output.copy_(result)
    return result
