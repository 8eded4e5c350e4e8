// The CUDA planner's functions for tests and tuning.
#pragma once

#include <pybind11/pybind11.h>

namespace bnext {

void define_cuda_planner(pybind11::module_& module);

}  // namespace bnext
