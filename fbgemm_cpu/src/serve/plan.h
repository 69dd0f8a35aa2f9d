// A plan: what a model takes and gives, its tables and layers, and its steps.
//
// It is stored as int64 words, in the order of Plan's members. A list is its size and then its
// entries, and a text a list of bytes. fbgemm_gpu/deploy/_plan/encode.py writes it.
#pragma once

#include <optional>
#include <vector>

#include "fbgemm_cpu/gemm.h"
#include "fbgemm_cpu/serve.h"
#include "serve/file.h"
#include "serve/step.h"
#include "serve/table.h"

namespace fbgemm_cpu::serve {

// The parts that every model has. Tables and weights follow.
enum Part { kPlanPart, kDescriptionPart, kConstantsPart, kFixedParts };

// Ids in bags, feature by feature, which a request brings in some of its inputs.
struct Bags {
  enum class Form : int64_t { lengths, offsets, starts, end };  // starts lack the last offset

  int64_t ids, bounds, weights;  // inputs; -1 if there are no weights
  Form form;
  int64_t first, features;  // which of the features of `bounds` these are
};

// One table's vectors for each item.
struct Lookup {
  enum class Combine : int64_t { sum, mean, max, none, end };
  enum class OnStray : int64_t { refuse, report, ignore, end };  // the last two read row 0

  int64_t table, out;
  // The ids are the item's bag of `feature`, or if `bags` is -1, the integers at `ids`.
  int64_t bags, feature;
  // They make this many equal bags. A feature's bag is cut or padded to as many vectors by
  // Combine::none, and otherwise makes one.
  int64_t count;
  Combine combine;
  OnStray on_stray;
  bool skips_pruned, is_weighted;
  int64_t padding;  // an id that is in no bag, or -1
  // With `bags`, any `weights` go by an id's position in its bag.
  Places ids, weights;
  Places changes;  // what is first done to each id of `bags`: an Arithmetic, its operand, and so on
};

struct Layer {
  enum class Arithmetic : int64_t { fp32, widened, dynamic, end };

  int64_t part, inputs, outputs;
  Arithmetic arithmetic;
  bool is_balanced;  // whether a factor for each input, to even out their sizes, ends its part
  bool relu;
  std::span<const float> bias = {}, factors = {};
  std::optional<PackedWeights> packed = {};
  const uint8_t* panels = nullptr;  // of FP32 weights: [outputs / 16][inputs][16]
};

struct Plan {
  // Throws Error unless every step stays within its rows, tables and weights.
  explicit Plan(std::span<const Bytes> parts);

  int64_t float_width, integer_width;
  std::span<const int64_t> integer_constants;
  std::vector<Port> inputs, outputs;
  std::vector<Bags> bags;
  std::vector<Table> tables;
  std::vector<Lookup> lookups;
  std::vector<Layer> layers;
  std::vector<Step> steps;

  std::span<const float> constants;
  // Estimates, which decide how a request is shared among threads.
  double nanoseconds_per_item = 0, nanoseconds_per_id = 0, weight_bytes = 0;
};

}  // namespace fbgemm_cpu::serve
