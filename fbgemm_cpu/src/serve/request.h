// One request, and the steps that are not written on the vector layer.
#pragma once

#include <mutex>

#include "serve/plan.h"

namespace fbgemm_cpu::serve {

struct Request {
  const Plan& plan;
  const MappedFile* unverified;  // the file, if some of it has yet to be checked
  std::span<const Input> inputs;
  std::span<const Output> outputs;
  int64_t items;
  std::span<double> seconds;
  // For each of the plan's Bags, where each bag starts among the ids, and where the last ends.
  const int64_t* const* offsets = nullptr;

  std::mutex mutex = {};  // for `repairs` and `seconds`
  Repairs repairs = {};
};

inline Integers integers_of(const Input& input) {
  return {input.data, input.size, input.type == ValueType::int64};
}

// Checks the bounds of `bags`, and writes their `features * items + 1` offsets.
void find_offsets(const Request& request, const Bags& bags, int64_t* offsets);

void run_lookups(Request& request, std::span<const Lookup> lookups, const Rows& rows);
void run_layer(const Layer& layer, const Step& step, const Rows& rows);

int64_t calculate(Arithmetic op, int64_t a, int64_t b, int64_t c);

// Runs a `load`, a `store`, or a step whose kind is from `integer` on.
void run_scalar_step(const Request& request, const Step& step, const Rows& rows);

void run_request(Request& request);

}  // namespace fbgemm_cpu::serve
