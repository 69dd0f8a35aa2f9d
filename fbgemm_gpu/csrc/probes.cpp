// The probes of the machine's limits, which fbgemm_gpu/bench reaches through ctypes.
#include "runtime/probes.h"

extern "C" [[gnu::visibility("default")]] void fbgemm_touch_regions(
    const fbgemm_cpu::Region* regions, int64_t count, int touch, int distance, int second,
    int burst) {
  fbgemm_cpu::touch_regions({regions, size_t(count)}, fbgemm_cpu::Touch(touch),
                            {distance, second, burst});
}

extern "C" [[gnu::visibility("default")]] void fbgemm_multiply_in_registers(int64_t count,
                                                                            int of_integers) {
  fbgemm_cpu::multiply_in_registers(count, of_integers);
}
