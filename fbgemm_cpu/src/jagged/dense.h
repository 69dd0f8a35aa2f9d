// One thread's arithmetic on dense blocks of any floating-point type, which jagged kernels are
// made of. FP32 has the tuned loops; narrower types pass through them, and FP64 has simple ones.
#pragma once

#include "fbgemm_cpu/jagged_math.h"
#include "runtime/dispatch.h"
#include "runtime/scratch.h"

namespace fbgemm_cpu {

// The rows that multiply() handles at once: parts of a product are best a multiple of this.
constexpr int64_t kTileRows = 6;

// How a product is written.
struct Update {
  double scale = 1;
  bool accumulate = false;
  const float* bias = nullptr;  // a row to add in place of c. For FP32, and 2 columns or more
};

// c = a * b, for a row-major c. How c is cut into ranges of rows changes none of its bits.
void multiply(View a, View b, View c, Update update = {});

// These take row-major blocks with one stride. The result may be the first argument.
void softmax_columns(View values, View output);
void softmax_columns_backward(View grad_output, View output, View grad);

// Zeroes a row-major block.
void zero(View block);

// Between blocks of one shape and orientation. They have one type, or else one of them is FP32.
void copy_block(View from, View to);

// The block itself, or a dense stand-in, which load() fills and store() returns. A strided block
// needs one, and so do FP16 and BF16, which get FP32, unless the type is to be kept.
class Staged : public View {
 public:
  explicit Staged(View block, bool keeps_type = false) : View(block), original_(block) {
    if (size_of(type) == 2 && !keeps_type) type = NumberType::fp32;
    if (type == block.type && !strided) return;
    data = scratch_.emplace(rows * columns * size_of(type)).data(), strided = nullptr;
    column_stride == 1 ? row_stride = columns : column_stride = rows;
  }

  const View& load() const {
    if (scratch_) copy_block(original_, *this);
    return *this;
  }

  void store() const {
    if (scratch_) copy_block(*this, original_);
  }

 private:
  View original_;
  std::optional<Scratch<char>> scratch_;
};

// The FP32 loops.
FBGEMM_PER_ISA(void multiply_tiles(const View& a, const View& b, const View& c, Update));
FBGEMM_PER_ISA(void multiply_dots(const View& a, const View& b, const View& c, Update));
FBGEMM_PER_ISA(void softmax_floats(const View& values, float* output));
FBGEMM_PER_ISA(void softmax_floats_backward(const View& grad_output, const float* output,
                                            float* grad));

// Copies an FP32 block to rows that are `width` apart, with room for whole squares of lanes.
FBGEMM_PER_ISA(void pack_rows(const View& block, float* packed, int64_t width));

// Between row-major blocks, one of which is FP32.
FBGEMM_PER_ISA(void convert_floats(const View& from, const View& to));
FBGEMM_PER_ISA(void add_floats(const void* terms, FloatType type, int64_t count, float* sums));

// results = x * results, or x + results.
FBGEMM_PER_ISA(void combine_floats(const void* x, FloatType type, int64_t count, bool multiplies,
                                   void* results));

}  // namespace fbgemm_cpu
