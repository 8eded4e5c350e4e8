// Python's `Call` and `Saved`, which arrive as tuples. bnext/call.py describes their fields.
#pragma once

#include "binding/tensor.h"

namespace bnext {

// Python checks these against its own when it imports the module.
inline constexpr const char* call_fields[] = {
    "x",       "weight",      "bias",     "residual", "mask",        "running_mean", "running_var",
    "counter", "batch_stats", "momentum", "eps",      "save_memory", "fusion",       "gather"};
inline constexpr const char* saved_fields[] = {"call", "stats", "gates", "strides"};

// What an `EagerFusion` has beyond a `Fusion`.
struct Extras {
  bool adds_last = false;
  py::handle slope = Py_None;
};

// The handles are borrowed from the tuple.
struct Call {
  py::handle x, weight, bias, residual, mask, running_mean, running_var, counter;
  bool batch_stats;
  std::optional<double> momentum;
  double eps;
  bool save_memory;
  Activation activation;
  py::handle gather;
  Extras extras;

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
  bool slope;  // an optional fifth item

  static Needs of(py::handle tuple);
};

std::vector<std::string> activations();

}  // namespace bnext
