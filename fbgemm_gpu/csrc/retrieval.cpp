// The search of a table, and products with chosen rows of it.
#include "fbgemm_cpu/retrieval.h"

#include "fbgemm_cpu/index_select.h"
#include "fbgemm_cpu/training.h"
#include "operands.h"
#include "search.h"
#include "tbe_arguments.h"

namespace fbgemm_gpu {
namespace {

using fbgemm_cpu::Feature;
using fbgemm_cpu::RowFormat;

// The format of a matrix's rows. That of bytes follows from their number and from `dim`.
Feature format_of(const Tensor& rows, int64_t dim) {
  require_dims(rows, "rows", 2);
  const int64_t width = rows.size(1);
  Feature table{0, 0, rows.size(0), dim, width * int64_t(rows.element_size()), RowFormat::fp32};
  if (rows.scalar_type() != ScalarType::Byte) {
    const NumberType type = real_type(rows, "rows");
    require_size(width, "the width of the rows", dim, "that of the queries");
    if (type == NumberType::fp16) table.format = RowFormat::fp16;
    if (type == NumberType::bf16) table.format = RowFormat::bf16;
    return table;
  }
  table.scale_bias_last = 1;
  table.scale_bias_bytes = width - 8 == dim ? 8 : 4;
  for (const auto& [per_byte, format] :
       {std::pair{1, RowFormat::int8}, {2, RowFormat::int4}, {4, RowFormat::int2}}) {
    table.format = format;
    if (dim % per_byte == 0 && width - table.scale_bias_bytes == dim / per_byte) return table;
  }
  fail("rows of ", width, " bytes are no quantized rows of ", dim,
       " values, which the queries have");
}

// A matrix, or with a layout of one feature the flat weights of a module, read where they lie.
struct StoredRows {
  StoredRows(const Tensor& rows, const OptionalTensor& layout, int64_t dim, bool is_scanned = false)
      : tensor(rows) {
    require(dim > 0, "the queries must have 1 or more columns, not ", dim);
    if (layout) {
      require_dtype(rows, "rows", ScalarType::Byte);
      const Tensor dense = fbgemm_gpu::contiguous(*layout);
      const auto features = features_of(dense);
      require(features.size() == 1, "layout must describe 1 table, not ", features.size());
      table = features[0];
      require_size(table.dim, "the width of the rows", dim, "that of the queries");
      bytes = bytes_of(tensor = fbgemm_gpu::contiguous(rows), features);
      return;
    }
    table = format_of(rows, dim);
    const Rows own(rows, rows.size(1), is_double() ? INT64_MAX : rows.size(1));
    table.stride = own.stride * rows.element_size();
    if (is_scanned) {
      strided = own.strided;
    } else if (own.strided) {
      tensor = fbgemm_gpu::contiguous(rows);
    }
    bytes = {data<uint8_t>(tensor), size_t(table.rows * table.stride)};
  }

  bool is_double() const { return tensor.scalar_type() == ScalarType::Double; }
  ScalarType sum_dtype() const { return is_double() ? ScalarType::Double : ScalarType::Float; }

  // A matrix of factors, in the type of the sums.
  Tensor widened(const Tensor& given, const char* name) const {
    require_dims(given, name, 2);
    is_double() ? require_dtype(given, name, ScalarType::Double) : void(float_type(given, name));
    return as_dtype(given, sum_dtype());
  }

  Tensor tensor;
  Feature table;
  std::span<uint8_t> bytes;
  std::shared_ptr<const fbgemm_cpu::StridedArray> strided;
};

// The rows of `ids`, [N, K], as N bags. The table kernels have no FP64, which takes each_pair().
class ChosenRows {
 public:
  // The vectors of the `count` bags are `stride` apart.
  ChosenRows(const Tensor& ids, const Feature& table, int64_t count, int64_t stride)
      : ids_(ids, "ids"), offsets_(count + 1), block_{0, count, 0, stride} {
    require_dims(ids, "ids", 2);
    require_size(ids.size(0), "ids.size(0)", count, "the number of queries");
    for (int64_t i = 0, k = ids.size(1); i < std::ssize(offsets_); ++i) offsets_[i] = i * k;
    batch = {{&table, 1}, ids_, {offsets_.data(), std::ssize(offsets_)}};
    batch.blocks = {&block_, 1}, batch.blocks_may_overlap = true;
  }

  // Runs a table kernel, or for FP64 calls term(pair, place in its bag's vector, place in the
  // table).
  template <class Kernel, class Term>
  void run(bool is_double, Kernel kernel, Term term) const {
    if (!is_double) {
      try {
        return kernel();
      } catch (const fbgemm_cpu::Error&) {
        check_ids();
        throw;
      }
    }
    check_ids();
    const int64_t dim = batch.features[0].dim;
    for (int64_t i = 0; i < ids_.size; ++i) {
      for (int64_t d = 0; d < dim; ++d)
        term(i, i / offsets_[1] * block_.stride + d, ids_[i] * dim + d);
    }
  }

  fbgemm_cpu::Batch batch;

 private:
  void check_ids() const {
    const int64_t rows = batch.features[0].rows;
    for (int64_t i = 0; i < ids_.size; ++i) {
      require(ids_[i] >= 0 && ids_[i] < rows, "ids[", i, "] is ", ids_[i], ", outside [0, ", rows,
              ")");
    }
  }

  Argument ids_;
  std::vector<int64_t> offsets_;
  fbgemm_cpu::Block block_;
};

// The FP64 loops add to their output.
Tensor sums_for(const StoredRows& rows, const std::vector<int64_t>& sizes) {
  const Tensor sums = empty(sizes, rows.sum_dtype());
  if (rows.is_double()) std::fill_n(data<double>(sums), sums.numel(), 0.0);
  return sums;
}

int64_t width_of(const Tensor& queries) {
  require_dims(queries, "queries", 2);
  return queries.size(1);
}

std::tuple<Tensor, Tensor> top_k(const Tensor& queries, const Tensor& stored,
                                 const OptionalTensor& layout, int64_t k,
                                 const OptionalTensor& exclude, const OptionalTensor& offsets) {
  const StoredRows rows(stored, layout, width_of(queries), true);
  require(!rows.is_double(), "rows cannot be torch.float64");
  require(k >= 0 && k <= rows.table.rows, "k is ", k, ", outside [0, ", rows.table.rows, "]");
  return searched(queries, k, exclude, offsets, [&](fbgemm_cpu::Search search, auto... results) {
    search.strided_rows = rows.strided.get();
    fbgemm_cpu::top_k(rows.bytes, rows.table, search, results...);
  });
}

Tensor gather_dot(const Tensor& queries, const Tensor& stored, const OptionalTensor& layout,
                  const Tensor& ids) {
  const StoredRows rows(stored, layout, width_of(queries));
  const BagVectors vectors(rows.widened(queries, "queries"));
  const ChosenRows chosen(ids, rows.table, queries.size(0), vectors.stride);
  const Tensor output = sums_for(rows, sizes_of(ids));
  const double *q = data<double>(vectors.tensor), *w = data<double>(rows.tensor);
  chosen.run(
      rows.is_double(),
      [&] {
        sample_weight_gradients(rows.bytes, chosen.batch, {q, vectors.size}, data<float>(output));
      },
      [&, out = data<double>(output)](int64_t i, int64_t at, int64_t row) {
        out[i] += q[at] * w[row];
      });
  return output;
}

Tensor to_queries(const Tensor& grad, const Tensor& stored, const OptionalTensor& layout,
                  const Tensor& ids, int64_t dim) {
  const StoredRows rows(stored, layout, dim);
  const Tensor factors = fbgemm_gpu::contiguous(rows.widened(grad, "grad"));
  require_shape(grad, "grad", sizes_of(ids));
  ChosenRows chosen(ids, rows.table, grad.size(0), dim);
  chosen.batch.sample_weights = data<float>(factors);
  const Tensor output = sums_for(rows, {grad.size(0), dim});
  const double *g = data<double>(factors), *w = data<double>(rows.tensor);
  double* out = data<double>(output);
  chosen.run(
      rows.is_double(),
      [&] { fbgemm_cpu::lookup(rows.bytes, chosen.batch, {out, output.numel()}); },
      [&](int64_t i, int64_t at, int64_t row) { out[at] += g[i] * w[row]; });
  return output;
}

Tensor to_rows(const Tensor& grad, const Tensor& queries, const Tensor& ids, int64_t height,
               ScalarType dtype) {
  const int64_t dim = width_of(queries);
  const bool is_narrow = dtype == ScalarType::Half || dtype == ScalarType::BFloat16;
  const StoredRows rows(empty({height, dim}, is_narrow ? ScalarType::Float : dtype), {}, dim);
  require_dtype(rows.tensor, "dtype", rows.sum_dtype());
  const Tensor factors = fbgemm_gpu::contiguous(rows.widened(grad, "grad"));
  const BagVectors vectors(rows.widened(queries, "queries"));
  require_shape(grad, "grad", sizes_of(ids));
  const ChosenRows chosen(ids, rows.table, queries.size(0), vectors.stride);
  const Tensor& output = rows.tensor;
  if (rows.is_double()) std::fill_n(data<double>(output), output.numel(), 0.0);
  const double *g = data<double>(factors), *q = data<double>(vectors.tensor);
  const fbgemm_cpu::ScaledVectors terms = {
      data<float>(vectors.tensor), queries.size(0),     dim, vectors.stride,
      chosen.batch.indices,        data<float>(factors)};
  chosen.run(
      rows.is_double(),
      [&] { require(add_scaled(terms, data<float>(output), height), "an id is no row"); },
      [&, out = data<double>(output)](int64_t i, int64_t at, int64_t row) {
        out[row] += g[i] * q[at];
      });
  return as_dtype(output, dtype);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fbgemm, CPU, m) {
  bind<"_top_k", top_k>(m);
  bind<"_gather_dot", gather_dot>(m);
  bind<"_gather_dot_to_queries", to_queries>(m);
  bind<"_gather_dot_to_rows", to_rows>(m);
}

}  // namespace fbgemm_gpu
