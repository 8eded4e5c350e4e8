#include "binding/planner.h"
namespace bnext { void define_cuda_planner(pybind11::module_&) {} }
