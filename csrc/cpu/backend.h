// The CPU back end, as the binding sees it.
#pragma once

#include <string>
#include <vector>

#include "pool_problem.h"
#include "problem.h"

namespace bnext::cpu {

// These run without the GIL, on up to `threads` threads. They may throw std::bad_alloc, before they
// change any buffer. The first of y, grad_x and grad_residual that is given may be the same memory
// as one of the inputs.
void run(const Forward& problem, int threads);
void run(const Backward& problem, int threads);

// Of at least one element.
void run(const Transposition& problem, int threads);
void run(const Pooling& problem, int threads);

int64_t gate_bytes(const Shape& shape, DType dtype);

// The builds that this processor can run, best first.
std::vector<std::string> instruction_sets();
std::string instruction_set();
// Throws std::invalid_argument for a name that instruction_sets() does not list.
void use_instruction_set(const std::string& name);

}  // namespace bnext::cpu
