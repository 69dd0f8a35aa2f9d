#include <cstring>

#include "fbgemm_cpu/batching.h"
#include "fbgemm_cpu/error.h"
#include "fbgemm_cpu/strided.h"
#include "runtime/parallel.h"
#include "sparse/segments.h"

namespace fbgemm_cpu {
namespace {

// One request's segments of one feature, which stay together.
struct Piece {
  const char* from;
  int64_t to, bytes, copies;
};

void copy(const Piece* pieces, int64_t count, int64_t total_bytes, void* output) {
  if (total_bytes == 0 || count == 0) return;
  const auto kernel = FBGEMM_DISPATCH(repeat);
  parallel_ranges(count, total_bytes / count + 64, [=](int64_t begin, int64_t end) {
    for (const Piece& piece : std::span(pieces + begin, end - begin)) {
      kernel(piece.from, piece.bytes, piece.bytes * piece.copies,
             static_cast<char*>(output) + piece.to);
    }
  });
}

// A Piece's place, counted in segments.
struct Span {
  int64_t request, input, inputs, output, outputs;
};

// Calls body(number, span) for each feature and request, in the output's order.
template <class Body>
void for_each_span(RequestLayout layout, int64_t features, const Body& body) {
  const int64_t requests = layout.batch_offsets.size - 1;
  for (int64_t feature = 0, number = 0; feature < features && requests > 0; ++feature) {
    for (int64_t request = 0; request < requests; ++request) {
      const int64_t first = layout.batch_offsets[request];
      const int64_t outputs = layout.batch_offsets[request + 1] - first;
      const int64_t inputs = layout.broadcast ? 1 : outputs;
      const int64_t input = (layout.broadcast ? request : first) * features + feature * inputs;
      body(number++, Span{request, input, inputs, feature * layout.columns + first, outputs});
    }
  }
}

int64_t checked_product(int64_t a, int64_t b) {
  int64_t product = 0;
  require(!__builtin_mul_overflow(a, b, &product), "the output would exceed 2^63 bytes");
  return product;
}

int64_t count_features(int64_t segments, int64_t per_feature, const char* name) {
  require(per_feature ? segments % per_feature == 0 : segments == 0, name, " has ", segments,
          " segments, which is no multiple of the ", per_feature, " of one feature");
  return per_feature ? segments / per_feature : 0;
}

}  // namespace

int64_t RequestLayout::checked_inputs() const {
  require(batch_offsets.size > 0, "batch_offsets must not be empty");
  require_rising(batch_offsets, "batch_offsets");
  require(batch_offsets[0] == 0, "batch_offsets[0] must be 0, not ", batch_offsets[0]);
  const int64_t candidates = batch_offsets[batch_offsets.size - 1];
  require(candidates <= columns, "batch_offsets ends at ", candidates,
          ", but the batch holds only ", columns);
  return broadcast ? batch_offsets.size - 1 : candidates;
}

void reorder_items(RequestLayout layout, Items input, const Allocate<>& output) {
  const int64_t features = count_features(input.size, layout.checked_inputs(), "cat_ad_lengths");
  const int64_t requests = layout.batch_offsets.size - 1, bytes = input.item_bytes;
  const int64_t size = checked_product(features, layout.columns);
  char* out = static_cast<char*>(output(size));
  const Scratch<Piece> pieces(checked_product(features, requests));
  for_each_span(layout, features, [&](int64_t number, Span span) {
    pieces[number] = {static_cast<const char*>(input.data) + span.input * bytes,
                      span.output * bytes, span.inputs * bytes,
                      layout.broadcast ? span.outputs : 1};
  });
  copy(pieces.data(), features * requests, size * bytes, out);
  const int64_t used = layout.batch_offsets[requests];
  for (int64_t feature = 0; feature < features && used < layout.columns; ++feature) {
    std::memset(out + (feature * layout.columns + used) * bytes, 0,
                (layout.columns - used) * bytes);
  }
}

void reorder_segments(RequestLayout layout, Integers input_offsets, Integers output_offsets,
                      std::span<const Items> inputs, const Allocate<>& output,
                      const StridedArray* strided) {
  const int64_t per_feature = layout.checked_inputs(), requests = layout.batch_offsets.size - 1;
  require(input_offsets.size > 0 && output_offsets.size > 0, "offsets must not be empty");
  require_rising(input_offsets, "offsets");
  const int64_t features = count_features(input_offsets.size - 1, per_feature, "offsets");
  const int64_t segments = checked_product(features, layout.columns);
  require(output_offsets.size - 1 == segments || features == 0, "reordered_offsets has ",
          output_offsets.size - 1, " segments, but must have ", segments);
  const bool joined = inputs.size() == 1;
  require(!inputs.empty() && (joined || int64_t(inputs.size()) == requests), "there are ",
          inputs.size(), " arrays of values for ", requests, " requests");
  // Where a request's values start among all of them.
  const auto start_of = [&](int64_t request) {
    return input_offsets[(layout.broadcast ? request : layout.batch_offsets[request]) * features];
  };
  for (size_t i = 0, total = 0; i < inputs.size(); total += inputs[i++].size) {
    const int64_t end = start_of(joined ? requests : i + 1) - total;
    require(joined || start_of(i) == int64_t(total), "offsets starts request ", i, " at ",
            start_of(i), ", but the values before it end at ", total);
    require(end <= inputs[i].size, "offsets ends at ", end, ", but values holds only ",
            inputs[i].size);
  }
  const int64_t bytes = inputs[0].item_bytes;
  const Scratch<Piece> pieces(checked_product(features, requests));
  int64_t size = 0;
  const auto require_offset = [&](int64_t at) {
    require(output_offsets[at] == size, "reordered_offsets[", at, "] is ", output_offsets[at],
            ", but the segments before it hold ", size);
  };
  for_each_span(layout, features, [&](int64_t number, Span span) {
    const int64_t base = joined ? 0 : start_of(span.request);
    const int64_t begin = input_offsets[span.input] - base;
    const int64_t end = input_offsets[span.input + span.inputs] - base;
    const Items& input = inputs[joined ? 0 : span.request];
    const int64_t copies = layout.broadcast ? span.outputs : 1;
    pieces[number] = {static_cast<const char*>(input.data) + begin * bytes,
                      checked_product(size, bytes), (end - begin) * bytes, copies};
    require_offset(span.output);
    require(!__builtin_add_overflow(size, checked_product(end - begin, copies), &size),
            "the output would exceed 2^63 items");
    require_offset(span.output + span.outputs);
  });
  void* out = output(size);
  if (!strided) return copy(pieces.data(), features * requests, size * bytes, out);
  const int64_t count = features * requests;
  parallel_ranges(count, size * bytes / (count + 1) + 64, [&](int64_t begin, int64_t end) {
    for (const Piece& piece : std::span(&pieces[begin], end - begin)) {
      for (int64_t i = 0; i < piece.copies && piece.bytes; ++i) {
        strided->gather(piece.from, piece.bytes / bytes, bytes, bytes,
                        static_cast<char*>(out) + piece.to + i * piece.bytes, bytes);
      }
    }
  });
}

}  // namespace fbgemm_cpu
