/// \file
/// Instruction sets, threads and huge pages.
#pragma once

#include <cstddef>
#include <string_view>

namespace fbgemm_cpu {

/// The instruction sets that kernels are compiled for, from the lowest up. On 64-bit Arm they are
/// `portable` and `neon`.
#ifdef __aarch64__
enum class Isa { portable, neon };
#else
enum class Isa { portable, avx2, avx512 };
#endif

/// The name of `isa`, as the environment variable `FBGEMM_ISA` spells it.
const char* name_of(Isa isa);

/// The instruction set called `name`. Throws Error for an unknown name.
Isa isa_named(std::string_view name);

/// The highest instruction set that this machine runs.
Isa best_isa();

/// The instruction set in use: best_isa(), unless `FBGEMM_ISA` or limit_isa() names a lower one.
Isa active_isa();

/// Makes later calls, on every thread, use nothing above `highest`.
void limit_isa(Isa highest);

/// Instructions that only some processors of an instruction set have. Only products use them.
enum class Extension {
  dot_product,  ///< AVX-VNNI beside AVX2, AVX-512 VNNI beside AVX-512, or NEON's dot product.
  bf16,         ///< AVX-512 BF16.
  amx,  ///< AMX for int8 and BF16, beside AVX-512. Asking about it requests Linux's permission.
};

/// Whether products use `extension`: this machine has it for active_isa(), and it is allowed.
bool uses_extension(Extension extension);

/// Allows or forbids all extensions, on every thread, and returns the setting that it replaces.
/// They start out allowed, unless `FBGEMM_ISA_EXTENSIONS` is 0.
bool allow_extensions(bool allowed);

/// The number of threads that a kernel called from this thread may use.
int thread_count();

/// Makes thread_count() ask `source` instead of OpenMP.
void set_thread_count_source(int (*source)());

/// Asks for huge pages behind a buffer, which spares random lookups most of their TLB misses.
/// It works best before the memory is first touched, and does nothing outside Linux.
void advise_huge_pages(void* data, size_t bytes);

}  // namespace fbgemm_cpu
