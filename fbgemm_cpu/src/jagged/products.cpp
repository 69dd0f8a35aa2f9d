#include "jagged/ranges.h"
#include "jagged/segments.h"

namespace fbgemm_cpu {
namespace {

struct Product {
  View a, b, c;
};

// Computes product_of(i) for each i below `count`.
template <class ProductOf>
void multiply_all(int64_t count, ProductOf product_of) {
  const auto measure = [&](int64_t i) {
    const Product product = product_of(i);
    const int64_t rows = product.c.rows;
    return Work{rows, rows ? product_bytes(rows, product.a.columns, product.c.columns) : 0};
  };
  parallel_segments(count, kTileRows, measure, [&](int64_t i, int64_t first, int64_t rows) {
    const Product product = product_of(i);
    multiply(product.a.row_range(first, rows), product.b, product.c.row_range(first, rows));
  });
}

float* floats_of(const View& view) { return static_cast<float*>(view.data); }

// Short segments of single numbers cost less than setting up a product for each. Calls
// body(segment, its part of x, its part of y, length).
template <class Body>
bool for_each_short_column(const Segments& segments, const View& x, const View& y, Body body) {
  constexpr int64_t kShort = 64, kTogether = 256;
  if (x.type != NumberType::fp32 || x.columns != 1 || y.columns != 1) return false;
  if (x.row_stride != 1 || y.row_stride != 1 || x.rows > kShort * segments.count()) return false;
  parallel_ranges(segments.count(), kShort, [&](int64_t i, int64_t end) {
    while (i < end) {
      const int64_t stop = std::min(end, i + kTogether), first = segments.start(i);
      const int64_t rows = segments.start(stop) - first;
      const Staged left(x.row_range(first, rows)), right(y.row_range(first, rows));
      float *a = floats_of(left.load()), *b = floats_of(right.load());
      for (; i < stop; ++i) {
        const int64_t at = segments.start(i) - first;
        body(i, a + at, b + at, segments.length(i));
      }
    }
  });
  return true;
}

// Matrices that lie one after another, with the rows and columns of two lists of segments.
class PackedMatrices {
 public:
  PackedMatrices(const Segments& rows, const Segments& columns)
      : rows_(rows), columns_(columns), starts_(rows.count() + 1) {
    require(rows.count() == columns.count(), "the offsets bound ", rows.count(), " and ",
            columns.count(), " segments, but must bound as many");
    starts_[0] = 0;
    for (int64_t i = 0; i < rows.count(); ++i) {
      starts_[i + 1] = plus_product(starts_[i], rows.uncut_length(i), columns.uncut_length(i));
    }
  }

  int64_t size() const { return starts_[rows_.count()]; }
  View uncut(const View& flat, int64_t i) const {
    return flat.matrix_at(starts_[i], rows_.uncut_length(i), columns_.uncut_length(i));
  }
  View cut(const View& flat, int64_t i) const {
    return uncut(flat, i).row_range(0, rows_.length(i)).column_range(0, columns_.length(i));
  }

 private:
  Segments rows_, columns_;
  Scratch<int64_t> starts_;
};

// The heads of weighted_sums(), numbered as the rows of its weights.
struct Heads {
  Heads(const View& weights, const View& values, NamedIntegers offsets, int64_t head_columns)
      : segments(offsets, weights.columns, values.rows, "a_values"),
        per_segment(weights.rows / std::max<int64_t>(segments.count(), 1)),
        width(head_columns) {}

  View rows_of(const View& values, int64_t i) const {
    return segments.of(values, i / per_segment).column_range(i % per_segment * width, width);
  }

  // As a column.
  View weights_of(const View& weights, int64_t i) const {
    return weights.row_range(i, 1).transposed().row_range(0, segments.length(i / per_segment));
  }

  Segments segments;
  int64_t per_segment, width;
};

}  // namespace

void jagged_dense_product(View x, NamedIntegers offsets, int64_t limit, View y, View output,
                          std::optional<int64_t> y_step) {
  const Segments segments(offsets, limit, x.rows, "x_values");
  segments.zero_the_rest(output);
  const int64_t step = y_step.value_or(y.rows * y.columns);
  const auto scale = [step, by = floats_of(y)](int64_t i, const float* in, float* out,
                                               int64_t length) {
    const float factor = by[i * step];
    for (int64_t at = 0; at < length; ++at) out[at] = in[at] * factor;
  };
  if (!y.strided && for_each_short_column(segments, x, output, scale)) return;
  multiply_all(segments.count(), [&](int64_t i) {
    return Product{segments.of(x, i), y.shifted(i * step), segments.of(output, i)};
  });
}

void grouped_linear(View x, int64_t x_step, View y, int64_t y_step, View bias, View output) {
  if (output.rows == 0 || output.columns == 0) return;
  const auto measure = [&](int64_t) {
    return Work{x.rows, product_bytes(x.rows, x.columns, y.columns)};
  };
  const bool tiles_add_bias = y.type == NumberType::fp32 && y.rows > 0 && y.columns > 1;
  parallel_segments(bias.rows, kTileRows, measure, [&](int64_t i, int64_t first, int64_t rows) {
    // Each block of sums is still in the L1 cache when the product adds to it.
    constexpr int64_t kRows = 16 * kTileRows;
    for (const int64_t end = first + rows; first < end; first += kRows) {
      const int64_t count = std::min(kRows, end - first);
      const View sums = output.row_range(first, count).column_range(i * y.columns, y.columns);
      const Staged own(bias.row_range(i, 1), true);
      View shifts = own.load();
      shifts.rows = count, shifts.row_stride = 0;
      if (!tiles_add_bias) copy_block(shifts, sums);
      multiply(x.shifted(i * x_step).row_range(first, count), y.shifted(i * y_step), sums,
               {1, true, tiles_add_bias ? floats_of(shifts) : nullptr});
    }
  });
}

void jagged_jagged_product(View x, View y, NamedIntegers offsets, int64_t limit, View output) {
  const Segments segments(offsets, limit, x.rows, "x_values");
  const auto dot = [out = floats_of(output)](int64_t i, const float* a, const float* b,
                                             int64_t length) {
    double sum = 0;
    for (int64_t at = 0; at < length; ++at) sum += a[at] * b[at];
    out[i] = sum;
  };
  if (for_each_short_column(segments, x, y, dot)) return;
  multiply_all(segments.count(), [&](int64_t i) {
    return Product{segments.of(x, i).transposed(), segments.of(y, i),
                   output.shifted(i * output.rows * output.columns)};
  });
}

void jagged_outer_product(View x, NamedIntegers x_offsets, View y, NamedIntegers y_offsets,
                          int64_t limit, const Allocate<>& output) {
  const Segments rows(x_offsets, limit, x.rows, "x"), columns(y_offsets, limit, y.rows, "y");
  const PackedMatrices packed(rows, columns);
  const View flat = {output(packed.size()), x.type, packed.size(), 1};
  for (int64_t i = 0; i < rows.count(); ++i) {
    const View whole = packed.uncut(flat, i);
    if (std::max(whole.rows, whole.columns) > limit) zero(whole);
  }
  multiply_all(rows.count(), [&](int64_t i) {
    return Product{rows.of(x, i), columns.of(y, i).transposed(), packed.cut(flat, i)};
  });
}

void apply_packed_matrices(View matrices, bool transposed, View y, NamedIntegers y_offsets,
                           int64_t limit, View output, NamedIntegers output_offsets) {
  const Segments rows(output_offsets, limit, output.rows, "the output");
  const Segments columns(y_offsets, limit, y.rows, "y");
  const PackedMatrices packed(transposed ? columns : rows, transposed ? rows : columns);
  require_size(matrices.rows, "the size of x", packed.size(), "the sum of the matrices' sizes");
  rows.zero_the_rest(output);
  multiply_all(rows.count(), [&](int64_t i) {
    const View stored = packed.cut(matrices, i);
    return Product{transposed ? stored.transposed() : stored, columns.of(y, i), rows.of(output, i)};
  });
}

void weighted_sums(View weights, View values, NamedIntegers offsets, View output) {
  const Heads heads(weights, values, offsets, output.columns);
  multiply_all(weights.rows, [&](int64_t i) {
    return Product{heads.weights_of(weights, i).transposed(), heads.rows_of(values, i),
                   output.row_range(i, 1)};
  });
}

void weighted_sums_backward(View grad_output, View weights, View values, NamedIntegers offsets,
                            View grad_weights, View grad_values) {
  const Heads heads(weights, values, offsets, grad_output.columns);
  zero(grad_weights);
  heads.segments.zero_the_rest(grad_values);
  multiply_all(2 * weights.rows, [&](int64_t both) {
    const int64_t i = both / 2;
    const View grad = grad_output.row_range(i, 1);
    if (both % 2) return Product{heads.weights_of(weights, i), grad, heads.rows_of(grad_values, i)};
    View column = heads.weights_of(grad_weights, i);
    column.column_stride = 1;
    return Product{heads.rows_of(values, i), grad.transposed(), column};
  });
}

}  // namespace fbgemm_cpu
