// The gradients of the commonest operators, for eager calls that are too small to repay Python.
// They repeat those in ops/, which serve compilers, `torch.func` and all other operators.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "kernel.h"

namespace fbgemm_gpu::aten {

struct Formula;

// Null for an operator that has none here.
const Formula* formula_of(std::string_view name);

// Runs the operator on the stack's arguments, and records it for a backward pass.
void record(const Formula& formula, const c10::OperatorHandle& op, Values& stack);

}  // namespace fbgemm_gpu::aten
