// The steps that move a request's values in and out, and that work on ids.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "fbgemm_cpu/error.h"
#include "runtime/scratch.h"
#include "serve/request.h"

namespace fbgemm_cpu::serve {

int64_t calculate(Arithmetic op, int64_t a, int64_t b, int64_t c) {
  const uint64_t wrapping = a;
  switch (op) {
    case Arithmetic::add:
      return wrapping + b;
    case Arithmetic::subtract:
      return wrapping - b;
    case Arithmetic::multiply:
      return wrapping * b;
    case Arithmetic::quotient:
    case Arithmetic::remainder: {
      require(b != 0, "the model divides the integer ", a, " by zero");
      const int64_t quotient = b == -1 ? -wrapping : a / b - (a % b != 0 && (a < 0) != (b < 0));
      return op == Arithmetic::quotient ? quotient : wrapping - uint64_t(quotient) * b;
    }
    case Arithmetic::minimum:
      return std::min(a, b);
    case Arithmetic::maximum:
      return std::max(a, b);
    case Arithmetic::less:
      return a < b;
    case Arithmetic::less_equal:
      return a <= b;
    case Arithmetic::equal:
      return a == b;
    case Arithmetic::bitwise_and:
      return a & b;
    case Arithmetic::bitwise_xor:
      return a ^ b;
    case Arithmetic::select:
      return a ? b : c;
    default:
      return static_cast<int32_t>(a);
  }
}

namespace {

void load_item(const Request& request, const Step& step, int64_t item, float* floats,
               int64_t* integers) {
  const Input& input = request.inputs[step.op];
  const int64_t run = request.plan.inputs[step.op].width / step.length;
  const auto copy = [&](const auto* from, auto* to) {
    for (int64_t i = 0; i < step.length; ++i) {
      std::copy_n(from + (i * request.items + item) * run, run, to + step.out + i * run);
    }
  };
  if (input.type == ValueType::fp32) return copy(static_cast<const float*>(input.data), floats);
  integers_of(input).visit([&](const auto* values) { copy(values, integers); });
}

template <class T, class From>
void store_runs(const Step& step, T* to, From from) {
  for (size_t run = 0; run < step.a.size(); ++run) {
    to = std::copy_n(from(step.a[run]), step.b[run], to);
  }
}

void load_ids(const Request& request, const Step& step, int64_t item, int64_t* to) {
  const int64_t port = request.plan.bags[step.op].ids;
  const int64_t* offsets = request.offsets[step.op] + step.depth * request.items;
  const int64_t count = offsets[request.items] - offsets[0];
  require(count == step.length * request.items, "feature ", step.depth, " has ", count, " ids in ",
          request.plan.inputs[port].name.c_str(), ", but the model takes ", step.length,
          " for each of ", request.items, " items");
  integers_of(request.inputs[port]).visit([&](const auto* ids) {
    std::copy_n(ids + offsets[0] + item * step.length, step.length, to);
  });
}

// Of equal values the first comes first.
void write_largest(const float* x, int64_t length, int64_t count, float* to) {
  if (count == 0) return;
  const Scratch<int32_t> order(count);
  int32_t *const first = order.data(), *const end = first + count;
  std::iota(first, end, 0);
  const auto precedes = [x](int32_t i, int32_t j) {
    if (x[i] < x[j]) return false;
    const auto rank = [x](int32_t k) { return std::pair(x[k] != x[k], -k); };
    return x[i] > x[j] || rank(i) > rank(j);
  };
  std::make_heap(first, end, precedes);
  for (int64_t i = count; i < length; ++i) {
    const float least = x[*first];
    i = std::find_if(x + i, x + length, [=](float value) { return !(value <= least); }) - x;
    if (i == length || least != least) break;
    std::pop_heap(first, end, precedes);
    end[-1] = i;
    std::push_heap(first, end, precedes);
  }
  std::sort_heap(first, end, precedes);
  for (int64_t i = 0; i < count; ++i) to[i] = x[order[i]], to[count + i] = order[i];
}

}  // namespace

void run_scalar_step(const Request& request, const Step& step, const Rows& rows) {
  for (int64_t item = 0; item < rows.count; ++item) {
    float* floats = rows.floats + item * rows.float_stride;
    int64_t* integers = rows.integers + item * rows.integer_stride;
    const auto value = [&](int64_t place) { return &rows.value(item, place); };
    const auto integer = [&](int64_t place) { return &rows.integer(item, place); };
    if (step.kind == Kind::load) {
      load_item(request, step, rows.first + item, floats, integers);
    } else if (step.kind == Kind::store) {
      const Output& output = request.outputs[step.op];
      const int64_t first = (rows.first + item) * request.plan.outputs[step.op].width;
      output.type == ValueType::fp32
          ? store_runs(step, static_cast<float*>(output.data) + first, value)
          : store_runs(step, static_cast<int64_t*>(output.data) + first, integer);
    } else if (step.kind == Kind::ids) {
      load_ids(request, step, rows.first + item, integers + step.out);
    } else if (step.kind == Kind::pick) {
      for (size_t i = 0; i < step.b.size(); ++i) {
        const int64_t index = *integer(step.b[i]);
        require(index >= 0 && index < step.length, "the model picks index ", index,
                ", out of range for a dimension of size ", step.length);
        const int64_t place = step.a[i * step.length + index];
        if (step.op) {
          integers[step.out + i] = *integer(place);
        } else {
          floats[step.out + i] = *value(place);
        }
      }
    } else {
      for (size_t i = 0; i < step.a.size(); ++i) {
        if (step.kind == Kind::order) {
          write_largest(value(step.a[i]), step.length, step.depth,
                        floats + step.out + 2 * i * step.depth);
        } else if (step.kind == Kind::integer) {
          integers[step.out + i] = calculate(Arithmetic(step.op), *integer(step.a[i]),
                                             *integer(step.b[i]), *integer(step.c[i]));
        } else if (step.kind == Kind::to_floats) {
          floats[step.out + i] = *integer(step.a[i]);
        } else {
          // What no integer can hold becomes one that no table has.
          const float x = *value(step.a[i]);
          integers[step.out + i] = std::abs(x) < 0x1p63f ? static_cast<int64_t>(x) : INT64_MIN;
        }
      }
    }
  }
}

}  // namespace fbgemm_cpu::serve
