// What the products ask of each instruction set.
#pragma once

#include "gemm/layout.h"
#include "runtime/dispatch.h"

namespace fbgemm_cpu {

// Products advance through the outputs a block of four panels at a time.
constexpr int kBlockPanels = 4;
constexpr int kBlockColumns = kBlockPanels * kPanelColumns;
constexpr int kMostTileRows = 6;

// A few rows of the input, times one block of weights.
struct Tile {
  const char* input;
  int64_t input_stride;  // in bytes, like every stride here
  const uint8_t* weights;
  int64_t panel_stride;
  int64_t lines;        // of each panel
  int64_t group_lines;  // int4: the lines of codes in a group
  int rows, panels;
  uint32_t* sums;  // [rows][kBlockColumns] of int32 or FP32
  bool resume;     // adds to `sums` rather than starting from zero
  // Weights that a later tile needs: each line of work prefetches the next `ahead_step` bytes.
  const uint8_t* ahead;
  int64_t ahead_step;
};

// How a kernel wants the rows of its input.
enum class InputForm {
  bytes,         // uint8
  signed_bytes,  // int8, each 128 below its code
  shorts,        // int16, each four in the order 0, 2, 1, 3
  crosswise,     // the same, for widened weights, and with RowTerms::excess
  floats,        // FP32
  bf16,          // BF16
  nibbles,       // FP32: for each group its sum, then its values, divided as int4's kernel needs
};

struct TileKernel {
  void (*multiply)(const Tile&);
  InputForm form;
  int rows;   // the most in a tile
  int words;  // how many 32-bit words of an input row meet one line
  // Fewer rows than this cost as much, so tiles and blocks are cut at its multiples.
  int row_step = 1;
  void (*release)() = nullptr;  // if set, a thread calls it after its last tile
};

// Weights to be decoded into panels of FP32, a line to each input.
struct Expansion {
  const uint8_t* weights;
  int64_t panel_stride;
  WeightFormat format;
  int64_t group_size;
  const int32_t* zero_points;
  int panels;
  int64_t first_input, inputs;
  float* to;  // [panels][inputs][kPanelColumns]
};

// What the epilogue needs to know of an input row.
struct RowTerms {
  float scale = 1;
  int32_t zero_point = 0;
  uint32_t sum = 0;     // of its codes less their zero point, if the weights have zero points
  uint32_t excess = 0;  // what the kernel adds to each of its sums
};

// Turns sums into results. The arrays have an entry for each output, and may be null.
struct Epilogue {
  Matrix output;
  const float* scales = nullptr;
  const int32_t* code_sums = nullptr;  // marks the sums as integers
  const int32_t* zero_points = nullptr;
  const int32_t* integer_bias = nullptr;
  const float* bias = nullptr;
  bool relu = false;
  Quantization quantization = {};
};

// The part of the output that some sums, kBlockColumns to a row, belong to.
struct Patch {
  int64_t row, column;
  int rows, columns;
};

// uint8 × int8.
FBGEMM_PER_ISA(TileKernel integer_kernel(int headroom, bool has_many_rows));

// For InputForm::crosswise: int8 weights as int16, so that the job's "inputs" are pairs of them.
// A line for each panel follows, with each output's sum of the products of neighbouring weights.
FBGEMM_PER_ISA(void widen_weights(const Expansion& job));
FBGEMM_PER_ISA(uint32_t sum_of_pair_products(const uint8_t* codes, int64_t count));

// Floats × weights as they are packed. int8 weights must have no zero points.
FBGEMM_PER_ISA(TileKernel float_kernel(WeightFormat format, ElementType input));

// Floats × an Expansion.
FBGEMM_PER_ISA(TileKernel expanded_kernel());
FBGEMM_PER_ISA(void expand_weights(const Expansion& expansion));

// Rewrites `count` codes, a multiple of 4, in an integer `form`.
FBGEMM_PER_ISA(void reform_codes(const uint8_t* codes, int64_t count, InputForm form, void* to));
FBGEMM_PER_ISA(uint32_t sum_of_codes(const uint8_t* codes, int64_t count));

// Rewrites whole groups of values as InputForm::nibbles.
FBGEMM_PER_ISA(void reform_for_nibbles(const float* values, int64_t count, int64_t group_size,
                                       float* to));

FBGEMM_PER_ISA(void finish_patch(const Epilogue& epilogue, const uint32_t* sums,
                                 const RowTerms* terms, Patch patch));

}  // namespace fbgemm_cpu
