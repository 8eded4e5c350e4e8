// The calls of the compiled module. _bnext.pyi describes their arguments.
#pragma once

#include "binding/tensor.h"

namespace bnext {

py::tuple forward(py::handle call, bool saves, bool gated, py::handle strides);
py::object statistics(py::handle call);
py::tuple apply(py::handle saved, bool gated);
py::tuple backward(py::handle saved, py::handle grad, py::handle needs);

py::tuple backward_over(py::handle saved, py::handle grad, py::handle needs);
int64_t gate_bytes(py::handle like, int64_t outer, int64_t channels, int64_t inner);

// An event in torch's profiler, if that is running.
Within profiled(const char* entry_point, Activation activation, bool adds);

}  // namespace bnext
