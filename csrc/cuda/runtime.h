// What the back end needs of the CUDA runtime. The tests' shim has a second implementation.
#pragma once

#include "cuda/backend.h"
#include "cuda/launch.h"

namespace bnext::cuda {

// False, with nothing queued, if the device cannot hold the plan's cluster or grid after all.
template <class Direction>
bool launch_kernel(Kernel<Direction> kernel, const Arguments<Direction>& arguments,
                   const Context& context);

void copy_on_device(void* to, const void* from, int64_t bytes, const Context& context);

}  // namespace bnext::cuda
