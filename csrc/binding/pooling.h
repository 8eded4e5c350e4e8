// The entry points of a max-pool after a batch norm. _bnext.pyi describes them.
#pragma once

#include "binding/tensor.h"

namespace bnext {

void pool(py::handle call, py::handle stats, int size, int padding, py::handle y, py::handle taps);
void unpool(py::handle grad, py::handle taps, int size, int padding, py::handle full_grad);

}  // namespace bnext
