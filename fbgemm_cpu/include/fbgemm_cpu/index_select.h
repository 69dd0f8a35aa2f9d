/// \file
/// Gathers rows from many matrices in one call, and adds their gradients back.
#pragma once

#include <cstdint>
#include <span>

#include "fbgemm_cpu/types.h"

namespace fbgemm_cpu {

/// Pairs row `indices[i]` of a matrix with row i of its selection.
struct RowSelection {
  Integers indices;
  void* matrix;
  int64_t rows;           ///< Of the matrix.
  int64_t row_bytes;      ///< Of both.
  int64_t matrix_stride;  ///< The bytes from one row to the next.
  void* selected;
  int64_t selected_stride;
  const char* name;                       ///< Of the indices, for errors.
  int64_t number;                         ///< Added to the name if not negative.
  const StridedArray* strided = nullptr;  ///< Set if the rows that are read must be gathered.
};

/// Copies the rows into each `selected`. If `side_by_side`, the selections are equally long and are
/// columns of one output, which is then written row by row.
void select_rows(std::span<const RowSelection> selections, bool side_by_side = false);

/// The element types that add_rows() sums.
enum class SumType { fp32, fp16, bf16, fp64 };

/// Overwrites each contiguous `matrix` with the sums of the rows of `selected` that pair with it.
/// Sums are taken in order, in FP32 or FP64, whatever the number of threads.
void add_rows(std::span<const RowSelection> selections, std::span<const SumType> types);

/// Vectors, and for each as many rows of a matrix, with a factor for each of those.
struct ScaledVectors {
  const float* vectors;  ///< `count` of `dim` elements, which start `stride` apart.
  int64_t count, dim, stride;
  Integers rows;         ///< Those of the first vector, then of the next.
  const float* factors;  ///< Likewise.
};

/// Overwrites each row of `matrix`, [height, dim], with the sum of its vectors times their factors,
/// in order whatever the number of threads. Returns false, unfinished, if a row is outside.
bool add_scaled(const ScaledVectors& terms, float* matrix, int64_t height);

}  // namespace fbgemm_cpu
