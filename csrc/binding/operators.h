// The calls of the compiled module. _bnext.pyi describes their arguments.
#pragma once

#include "binding/tensor.h"

namespace bnext {

py::tuple forward(py::handle x, py::handle weight, py::handle bias, py::handle residual,
                  py::handle mask, py::handle running_mean, py::handle running_var,
                  py::handle counter, bool batch_stats, std::optional<double> momentum, double eps,
                  int activation, double activation_parameter, int keep, py::handle gather,
                  py::handle into_y);

py::tuple backward(py::handle grad, py::handle x, py::handle weight, py::handle bias,
                   py::handle residual, py::handle mask, py::handle stats, py::handle gates,
                   bool batch_stats, int activation, double activation_parameter, bool need_x,
                   bool need_weight, bool need_bias, bool need_residual, py::handle gather,
                   py::handle into_x, py::handle into_residual);

int64_t gate_bytes(py::handle like, int64_t outer, int64_t channels, int64_t inner);

}  // namespace bnext
