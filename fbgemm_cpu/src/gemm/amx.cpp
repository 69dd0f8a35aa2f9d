#include "gemm/amx.h"

namespace fbgemm_cpu {
namespace {

#ifdef __x86_64__
// In assembly, since GCC's intrinsics do not tell the compiler which memory they read.
template <InputForm Form>
struct Amx {
  static void configure(const AmxShapes& shapes) { asm volatile("ldtilecfg %0" ::"m"(shapes)); }
  static void release() { asm volatile("tilerelease"); }

  template <int Register>
  static void zero() {
    asm volatile("tilezero %%tmm%c0" ::"i"(Register));
  }

  template <int Register>
  static void load(const void* from, int64_t stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(Register)
                 : "memory");
  }

  template <int Register>
  static void stream(const void* from, int64_t stride) {
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(Register)
                 : "memory");
  }

  template <int Register>
  static void store(void* to, int64_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(Register) : "memory");
  }

  template <int Sums, int Input, int Weights>
  static void multiply_add() {
    if constexpr (Form == InputForm::bf16) {
      asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Input), "i"(Weights));
    } else {
      asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Input), "i"(Weights));
    }
  }
};
#endif

std::optional<TileKernel> kernel_of_this_machine([[maybe_unused]] InputForm form) {
#ifdef __x86_64__
  if (uses_extension(Extension::amx)) {
    return form == InputForm::bf16 ? AmxKernel<Amx<InputForm::bf16>>::of(form)
                                   : AmxKernel<Amx<InputForm::bytes>>::of(form);
  }
#endif
  return std::nullopt;
}

}  // namespace

std::optional<TileKernel> (*find_amx_kernel)(InputForm) = kernel_of_this_machine;

}  // namespace fbgemm_cpu
