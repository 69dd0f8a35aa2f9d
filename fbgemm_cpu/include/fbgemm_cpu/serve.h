/// \file
/// Runs a whole model that `fbgemm_gpu.deploy.optimize` has planned.
#pragma once

#include <cstdint>
#include <memory>
#include <ranges>
#include <span>
#include <string>
#include <type_traits>

#include "fbgemm_cpu/delta.h"
#include "fbgemm_cpu/embedding.h"

namespace fbgemm_cpu {

/// The type of an input's or an output's elements.
enum class ValueType : int64_t { fp32, int32, int64 };

/// One input or output of a request: contiguous, row-major, and in the caller's memory.
template <class Void>
struct Values {
  Void* data;      ///< The first element.
  int64_t size;    ///< The number of elements.
  ValueType type;  ///< The elements' type.

  /// A view of untyped memory.
  Values(Void* first, int64_t count, ValueType element_type)
      : data(first), size(count), type(element_type) {}

  /// A view of a vector, array or span of `float`, `int32_t` or `int64_t`.
  template <std::ranges::contiguous_range Range>
  Values(Range&& range)
      : Values(std::ranges::data(range), std::ranges::ssize(range),
               type_of(std::ranges::data(range))) {}

 private:
  static ValueType type_of(const float*) { return ValueType::fp32; }
  static ValueType type_of(const int32_t*) { return ValueType::int32; }
  static ValueType type_of(const int64_t*) { return ValueType::int64; }
};
using Input = Values<const void>;  ///< One that is only read.
using Output = Values<void>;       ///< One that is written.

/// What a model takes or gives in one place. For B items it has `width * B + extra` elements.
struct Port {
  std::string name;  ///< As in the model's `forward`, such as "dense" or "features.lengths".
  bool is_integer;   ///< An input is then int32 or int64, and an output int64. Else it is FP32.
  int64_t width;     ///< 0 for the ids of bags and for their weights, which may be any number.
  int64_t extra;     ///< 1 for offsets that end with the number of ids, or else 0.
};

/// A model, ready to serve. Any threads may call any of its functions at once.
class [[gnu::visibility("default")]] Model {
 public:
  /// Maps a file that save() wrote. Throws Error if it is cut short, damaged or of a newer version.
  ///
  /// In a file above 64 MiB, each part of a table is checked when a request first reads it, and
  /// that request throws if it is damaged.
  explicit Model(const std::string& path);

  /// Uses a plan, its description and its arrays where they lie, so they must outlive the model.
  /// apply() writes to them.
  explicit Model(std::span<const std::span<const uint8_t>> parts);

  /// Takes over from `other`, which may then only be destroyed.
  Model(Model&& other) noexcept;

  /// No request may be running.
  ~Model();

  /// What a request must bring, in order.
  std::span<const Port> inputs() const;

  /// What it gets back, in order.
  std::span<const Port> outputs() const;

  /// JSON that tells Python the model's signature and steps.
  std::string_view description() const;

  /// The number of items in a request. Throws Error unless its inputs agree on it.
  int64_t batch_size(std::span<const Input> inputs) const;

  /// Answers a request. Bad input throws Error, unless the model's tables repaired such ids.
  ///
  /// An item's result depends neither on the other items nor on the number of threads, except
  /// that int4 weights round their sums differently in large batches. If `seconds` is given, it
  /// has an entry for each step, to which the time of all threads in that step is added.
  Repairs run(std::span<const Input> inputs, std::span<const Output> outputs,
              std::span<double> seconds = {}) const;

  /// Whether apply() would find tables of `module`.
  bool has_tables_of(std::string_view module) const;

  /// Applies a delta to the tables of `module`, which is their module's path in the Python model.
  ///
  /// A request sees all of it or none. The first must be whole. Rows are converted to the format in
  /// which they are served. Throws Error, and changes nothing, if it is out of order or does not
  /// fit the tables. The file stays as it is, and other processes see no change.
  void apply(std::string_view module, const Delta& delta);

  /// Checks all of the file now, which also brings it into memory.
  void verify() const;

  /// Writes the model as deltas have left it. Whatever happens, `path` holds the old file or the
  /// whole new one.
  void save(const std::string& path) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace fbgemm_cpu
