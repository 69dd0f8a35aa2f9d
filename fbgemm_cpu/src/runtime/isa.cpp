#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "fbgemm_cpu/error.h"
#include "fbgemm_cpu/runtime.h"
#include "runtime/system.h"

namespace fbgemm_cpu {
namespace {

#ifdef __aarch64__
constexpr std::array kNames = {"portable", "neon"};
constexpr const char* kChoices = "portable or neon";
#else
constexpr std::array kNames = {"portable", "avx2", "avx512"};
constexpr const char* kChoices = "portable, avx2 or avx512";
#endif

std::atomic<Isa>& active() {
  static std::atomic<Isa> isa = [] {
    const char* forced = std::getenv("FBGEMM_ISA");
    return forced && *forced ? std::min(isa_named(forced), best_isa()) : best_isa();
  }();
  return isa;
}

std::atomic<bool>& extensions_allowed() {
  static std::atomic<bool> allowed = [] {
    const char* setting = std::getenv("FBGEMM_ISA_EXTENSIONS");
    return !setting || std::string_view(setting) != "0";
  }();
  return allowed;
}

#ifdef __x86_64__
bool has_amx_and_permission() {
  constexpr unsigned kBf16TileAndInt8 = 1 << 22 | 1 << 24 | 1 << 25;
  unsigned a = 0, b = 0, c = 0, d = 0;
  __get_cpuid_count(7, 0, &a, &b, &c, &d);
  return (d & kBf16TileAndInt8) == kBf16TileAndInt8 && may_use_tiles();
}
#endif

bool has_extension([[maybe_unused]] Isa isa, [[maybe_unused]] Extension extension) {
#ifdef __x86_64__
  if (extension == Extension::amx) {
    if (isa != Isa::avx512) return false;
    static const bool has_amx = has_amx_and_permission();
    return has_amx;
  }
  // Asked once, as CPUID traps in a virtual machine. Older compilers have no names for these.
  static const unsigned features = [] {
    unsigned a = 0, b = 0, c = 0, d = 0;
    __get_cpuid_count(7, 1, &a, &b, &c, &d);
    return a;
  }();
  constexpr unsigned kAvxVnni = 1 << 4, kAvx512Bf16 = 1 << 5;
  if (extension == Extension::bf16) return isa == Isa::avx512 && (features & kAvx512Bf16);
  if (isa == Isa::avx512) return __builtin_cpu_supports("avx512vnni");
  return isa == Isa::avx2 && (features & kAvxVnni);
#elif defined(__aarch64__)
  static const bool has_dot_product = has_arm_dot_product();
  return isa == Isa::neon && extension == Extension::dot_product && has_dot_product;
#else
  return false;
#endif
}

}  // namespace

const char* name_of(Isa isa) { return kNames.at(static_cast<size_t>(isa)); }

Isa isa_named(std::string_view name) {
  const auto found = std::find(kNames.begin(), kNames.end(), name);
  require(found != kNames.end(), "FBGEMM_ISA must be ", kChoices, ", not '", name, "'");
  return static_cast<Isa>(found - kNames.begin());
}

Isa best_isa() {
#ifdef __aarch64__
  return Isa::neon;
#elif defined(__x86_64__)
  // Every processor with these three has F16C, which older compilers cannot ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi2")) {
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return avx512 ? Isa::avx512 : Isa::avx2;
  }
#endif
  return Isa::portable;
}

Isa active_isa() { return active().load(std::memory_order_relaxed); }

void limit_isa(Isa highest) { active() = std::min(highest, best_isa()); }

bool uses_extension(Extension extension) {
  return extensions_allowed().load(std::memory_order_relaxed) &&
         has_extension(active_isa(), extension);
}

bool allow_extensions(bool allowed) { return extensions_allowed().exchange(allowed); }

}  // namespace fbgemm_cpu
