// The planners' functions for tests and tuning.
#pragma once

#include <pybind11/pybind11.h>

namespace bnext {

void define_cpu_planner(pybind11::module_& module);
void define_cuda_planner(pybind11::module_& module);

}  // namespace bnext
