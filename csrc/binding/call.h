// Python's `Call` and `Saved`, which arrive as tuples. bnext/call.py describes their fields.
#pragma once

#include "binding/tensor.h"

namespace bnext {

// Python checks these against its own when it imports the module.
inline constexpr const char* call_fields[] = {
    "x",       "weight",      "bias",     "residual", "mask",        "running_mean", "running_var",
    "counter", "batch_stats", "momentum", "eps",      "save_memory", "fusion",       "gather"};
inline constexpr const char* saved_fields[] = {"call", "stats", "gates", "strides"};

// The handles are borrowed from the tuple.
struct Call {
  py::handle x, weight, bias, residual, mask, running_mean, running_var, counter;
  bool batch_stats;
  std::optional<double> momentum;
  double eps;
  bool save_memory;
  Activation activation;
  py::handle gather;

  static Call of(py::handle tuple);
};

struct Saved {
  Call call;
  py::handle stats, gates, strides;

  static Saved of(py::handle tuple);
};

// Which gradients are wanted.
struct Needs {
  bool x, weight, bias, residual;

  static Needs of(py::handle tuple);
};

std::vector<std::string> activations();

}  // namespace bnext
