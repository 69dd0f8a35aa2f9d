// The passes that go through a batch in order: the forward, and the sample weights' gradient.
#include <atomic>
#include <numeric>

#include "embedding/kernels.h"
#include "embedding/plan.h"
#include "embedding/table_lock.h"
#include "fbgemm_cpu/error.h"
#include "runtime/parallel.h"
#include "runtime/system.h"

namespace fbgemm_cpu {
namespace {

// A task's list of rows stays in L1 up to this many indices and items.
constexpr int64_t kTaskLoad = 4096;

// An output this large would only push the tables out of the cache before it is read.
constexpr int64_t kBypassBytes = 4 << 20;

// Splits the items into tasks of about equal load, the load being their number plus their indices.
class Tasks {
 public:
  explicit Tasks(const Plan& plan) : plan_(plan) {
    const int64_t total = load_before(plan.end_item());
    double bytes = 0;
    for (const Stretch& s : plan.stretches()) {
      bytes += double(load_before(s.end) - load_before(s.first)) * (s.feature->stride + 64);
    }
    threads = bytes < 4 * kTaskBytes ? 1 : thread_count();
    const double worthwhile = std::min<double>(threads * 8, bytes / kTaskBytes);
    count = std::max<int64_t>(divide_up(total, kTaskLoad), threads > 1 ? worthwhile : 0);
    load_ = count ? divide_up(total, count) : 0;
  }

  int64_t first_item(int64_t task) const {
    if (task == 0 || task == count) return task ? plan_.end_item() : plan_.first_item();
    int64_t low = plan_.first_item(), high = plan_.end_item();
    while (low < high) {
      const int64_t middle = low + (high - low) / 2;
      if (load_before(middle) < task * load_) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

  int threads;
  int64_t count;

 private:
  int64_t load_before(int64_t item) const {
    const int64_t first = plan_.first_item();
    return item - first + plan_.position(item) - plan_.position(first);
  }

  const Plan& plan_;
  int64_t load_;
};

// Calls body(bags, place, stride, position) on each part of the batch: `place` and `stride` are
// those of its output vectors, and `position` is that of bags.rows[0] among the indices.
template <class Body>
void for_each_bag_list(Plan& plan, const uint8_t* weights, const Body& body) {
  const Batch& batch = plan.batch;
  const Tasks tasks(plan);
  const auto find = FBGEMM_DISPATCH(find_rows);
  std::atomic<bool> has_strays = false;
  parallel_tasks(tasks.count, tasks.threads, [&](int64_t task) {
    const int64_t first = tasks.first_item(task), end = tasks.first_item(task + 1);
    const int64_t origin = plan.position(first), indices = plan.position(end) - origin;
    const Scratch<RowPointer> rows(indices + kLookahead);
    const Scratch<int64_t> bounds(end - first + 1);
    // One list for all features lets prefetching run on from each to the next.
    plan.for_each_part(first, end, [&](const Stretch& stretch, int64_t from, int64_t to) {
      const int64_t begin = plan.position(from);
      if (!find(weights, *stretch.feature, batch, begin, plan.position(to),
                &rows[begin - origin])) {
        has_strays.store(true, std::memory_order_relaxed);
      }
    });
    std::fill_n(&rows[indices], kLookahead, indices ? rows[indices - 1] : weights);
    for (int i = 0; i < kFarthest; ++i) prefetch_line(rows[i]);
    if (plan.is_pooled) {
      plan.offsets.visit([&](const auto* offsets) {
        std::transform(offsets + first, offsets + end + 1, bounds.data(),
                       [origin](int64_t offset) { return offset - origin; });
      });
    } else {
      std::iota(bounds.data(), bounds.data() + indices + 1, int64_t{0});
    }
    const float* factors = batch.sample_weights ? batch.sample_weights + origin : nullptr;
    plan.for_each_part(first, end, [&](const Stretch& stretch, int64_t from, int64_t to) {
      const BagList bags{stretch.feature,       rows.data(), factors,
                         &bounds[from - first], to - from,   batch.pooling == Pooling::mean};
      body(bags, stretch.place_of(from), stretch.stride, origin);
    });
  });
  if (has_strays) plan.report_indices();
}

// An array with `bytes` for each index gets zeros for those that are in no bag.
void clear_unused(const Plan& plan, void* output, int64_t bytes) {
  const int64_t begin = plan.position(plan.first_item()), end = plan.position(plan.end_item());
  char* data = static_cast<char*>(output);
  std::fill(data, data + begin * bytes, 0);
  std::fill(data + end * bytes, data + plan.batch.indices.size * bytes, 0);
}

}  // namespace

Repairs lookup(std::span<const uint8_t> weights, const Batch& batch, FloatArray output) {
  Plan plan(batch, weights.size(), output.size);
  const int64_t size = size_of(output.type);
  if (!plan.is_pooled) clear_unused(plan, output.data, batch.features[0].dim * size);
  const bool is_large = output.type == FloatType::fp32 && output.size * size >= kBypassBytes &&
                        is_resident(static_cast<char*>(output.data) + output.size * size / 2);
  const auto pool = FBGEMM_DISPATCH(pool_bags), copy = FBGEMM_DISPATCH(copy_rows),
             decode = FBGEMM_DISPATCH(decode_rows);
  const RowFormat as_output = output.type == FloatType::fp32   ? RowFormat::fp32
                              : output.type == FloatType::fp16 ? RowFormat::fp16
                                                               : RowFormat::bf16;
  const TableLock lock(weights.data(), TableLock::reader);
  const auto body = [&](const BagList& bags, int64_t place, int64_t stride, int64_t) {
    char* data = static_cast<char*>(output.data) + place * size;
    const bool fills_lines =
        (reinterpret_cast<uintptr_t>(data) | stride * size | bags.feature->dim * size) % 64 == 0;
    const auto kernel = plan.is_pooled ? pool : bags.feature->format == as_output ? copy : decode;
    kernel(bags, {data, output.type, stride * size, is_large && fills_lines});
  };
  for_each_bag_list(plan, weights.data(), body);
  return std::move(plan.reporter.repairs);
}

Repairs lookup_stored(std::span<const uint8_t> weights, const Batch& batch,
                      std::span<uint8_t> output) {
  check_layout(batch.features, weights.size());
  require(batch.pooling == Pooling::none, "rows can be copied as stored only without pooling");
  const int64_t bytes = batch.features[0].row_bytes();
  for (const Feature& feature : batch.features) {
    require(feature.format == batch.features[0].format && feature.row_bytes() == bytes,
            "rows can be copied as stored only from tables of one format, but table ",
            feature.table, " differs from the first");
  }
  Plan plan(batch, weights.size(), output.size(), bytes);
  clear_unused(plan, output.data(), bytes);
  const TableLock lock(weights.data(), TableLock::reader);
  const auto body = [&](const BagList& bags, int64_t place, int64_t, int64_t) {
    FBGEMM_DISPATCH(copy_rows)(bags,
                               {reinterpret_cast<char*>(output.data()) + place, {}, bytes, false});
  };
  for_each_bag_list(plan, weights.data(), body);
  return std::move(plan.reporter.repairs);
}

void sample_weight_gradients(std::span<const uint8_t> weights, const Batch& batch,
                             ConstFloatArray gradient, float* output) {
  Plan plan(batch, weights.size(), gradient.size);
  require(plan.is_pooled, "per_sample_weights need a pooling_mode, not NONE");
  require(gradient.type == FloatType::fp32, "the gradient must be FP32");
  clear_unused(plan, output, sizeof(float));
  const auto dot = FBGEMM_DISPATCH(dot_bags);
  const TableLock lock(weights.data(), TableLock::reader);
  const auto body = [&](const BagList& bags, int64_t place, int64_t stride, int64_t position) {
    dot(bags, static_cast<const float*>(gradient.data) + place, stride, output + position);
  };
  for_each_bag_list(plan, weights.data(), body);
}

}  // namespace fbgemm_cpu
