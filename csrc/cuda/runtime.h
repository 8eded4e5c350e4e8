// What the back end needs of the CUDA runtime. The tests' shim has a second implementation.
#pragma once

#include "cuda/backend.h"
#include "cuda/launch.h"

namespace bnext::cuda {

struct Grid {
  uint32_t blocks;
  int threads, shared_bytes;
  Schedule schedule;
  int team;
};

// False, with nothing queued, if the device cannot hold the cluster or grid after all.
template <class Argument>
bool launch_kernel(void (*kernel)(Argument), const Argument& argument, const Grid& grid,
                   const Context& context);

void copy_on_device(void* to, const void* from, int64_t bytes, const Context& context);

}  // namespace bnext::cuda
