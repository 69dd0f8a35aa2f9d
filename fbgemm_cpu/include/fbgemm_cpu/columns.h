/// \file
/// Moving ranges of columns between matrices: permuting, regrouping, joining and splitting.
#pragma once

#include <cstdint>
#include <span>

#include "fbgemm_cpu/types.h"

namespace fbgemm_cpu {

/// A matrix to read from.
struct ColumnSource {
  const void* data;                       ///< The first element.
  int64_t columns;                        ///< The elements in a row.
  int64_t row_stride;                     ///< The distance between rows, in elements.
  const StridedArray* strided = nullptr;  ///< Set if the rows must be gathered.
};

/// A contiguous, row-major matrix to write.
struct ColumnTarget {
  void* data;       ///< The first element.
  int64_t columns;  ///< The elements in a row.
};

/// A range of columns that goes from a source to a target.
struct ColumnMove {
  int64_t source;         ///< Which source.
  int64_t target;         ///< Which target.
  int64_t source_column;  ///< Where the range starts in the source.
  int64_t target_column;  ///< Where it starts in the target.
  int64_t width;          ///< How many columns it has.
};

/// What the elements are. Only sums care: anything else can be moved as `opaque`.
enum class ColumnElement { opaque, fp16, bf16, fp32, fp64 };

/// Fills `rows` rows of every target. A column that no move reaches becomes zero, and one that
/// several reach becomes their sum, so exchanging sources and targets gives the gradient.
///
/// Throws Error for a move that leaves a matrix, calling it `name[i]`, and for a sum of opaque
/// elements. Targets must not overlap the sources or each other.
void move_columns(std::span<const ColumnSource> sources, std::span<const ColumnTarget> targets,
                  std::span<const ColumnMove> moves, const char* name, int64_t rows,
                  int64_t element_bytes, ColumnElement element);

}  // namespace fbgemm_cpu
