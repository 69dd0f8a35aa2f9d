// The per-instruction-set halves of row selection.
#pragma once

#include "fbgemm_cpu/index_select.h"
#include "runtime/dispatch.h"

namespace fbgemm_cpu {

[[noreturn]] void fail_index(const RowSelection& selection, int64_t position);

// Copies rows [begin, end) of the selection.
FBGEMM_PER_ISA(void gather_rows(const RowSelection& selection, int64_t begin, int64_t end));

// Writes rows [begin, end) of the matrix.
FBGEMM_PER_ISA(void scatter_rows(const RowSelection& selection, SumType type, int64_t begin,
                                 int64_t end));

// add_scaled() for the rows that fall to one of `parts`.
FBGEMM_PER_ISA(bool add_scaled_part(const ScaledVectors& terms, float* matrix, int64_t height,
                                    int part, int parts));

}  // namespace fbgemm_cpu
