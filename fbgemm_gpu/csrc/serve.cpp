// fbgemm_cpu::Model for fbgemm_gpu/deploy/_serving/runner.py. A call through ctypes releases the
// GIL, and costs less than the dispatcher would.
#include "fbgemm_cpu/serve.h"

#include <new>
#include <vector>

#define FBGEMM_MODEL_EXPORT extern "C" [[gnu::visibility("default")]]

namespace {

using fbgemm_cpu::Model;

enum ModelStatus { kModelDone, kModelFailed, kModelWarned };
thread_local std::string model_message;

template <class Body>
int with_model_status(Body body) {
  try {
    return body();
  } catch (const std::bad_alloc&) {
    model_message = "out of memory";
  } catch (const std::exception& error) {
    model_message = error.what();
  }
  return kModelFailed;
}

}  // namespace

// Why this thread's last call failed, or what it warns of.
FBGEMM_MODEL_EXPORT const char* fbgemm_model_message() { return model_message.c_str(); }

FBGEMM_MODEL_EXPORT int fbgemm_model_open(const char* path, Model** model) {
  return with_model_status([&] { return *model = new Model(path), kModelDone; });
}

// `parts` has each one's address and size.
FBGEMM_MODEL_EXPORT int fbgemm_model_view(const uintptr_t* parts, int count, Model** model) {
  return with_model_status([&] {
    std::vector<std::span<const uint8_t>> spans;
    for (int i = 0; i < count; ++i) {
      spans.emplace_back(reinterpret_cast<const uint8_t*>(parts[2 * i]), parts[2 * i + 1]);
    }
    return *model = new Model(spans), kModelDone;
  });
}

FBGEMM_MODEL_EXPORT void fbgemm_model_close(Model* model) { delete model; }

FBGEMM_MODEL_EXPORT const char* fbgemm_model_description(const Model* model, size_t* size) {
  *size = model->description().size();
  return model->description().data();
}

FBGEMM_MODEL_EXPORT int fbgemm_model_save(const Model* model, const char* path) {
  return with_model_status([&] { return model->save(path), kModelDone; });
}

FBGEMM_MODEL_EXPORT int fbgemm_model_has_tables_of(const Model* model, const char* module) {
  return model->has_tables_of(module);
}

FBGEMM_MODEL_EXPORT int fbgemm_model_apply(Model* model, const char* module, const uint8_t* delta,
                                           size_t size) {
  return with_model_status(
      [&] { return model->apply(module, fbgemm_cpu::Delta({delta, size})), kModelDone; });
}

// One block of words, which is what ctypes passes fastest: the inputs and then the outputs follow.
struct ModelCall {
  const Model* model;
  size_t inputs, outputs;
  double* seconds;
  size_t steps;
};
static_assert(sizeof(fbgemm_cpu::Input) == 24 && sizeof(fbgemm_cpu::Output) == 24);

FBGEMM_MODEL_EXPORT int fbgemm_model_run(const ModelCall* call) {
  return with_model_status([&] {
    const auto* inputs = reinterpret_cast<const fbgemm_cpu::Input*>(call + 1);
    const auto* outputs = reinterpret_cast<const fbgemm_cpu::Output*>(inputs + call->inputs);
    const fbgemm_cpu::Repairs repairs = call->model->run(
        {inputs, call->inputs}, {outputs, call->outputs}, {call->seconds, call->steps});
    if (repairs.count == 0) return kModelDone;
    model_message = repairs.first + " (" + std::to_string(repairs.count) + " in this request)";
    return kModelWarned;
  });
}
