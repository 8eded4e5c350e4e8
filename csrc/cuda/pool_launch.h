// The argument of a max-pool's kernels.
#pragma once

#include "cuda/launch.h"
#include "pool_problem.h"

namespace bnext::cuda {

inline constexpr int pool_threads = 256;

struct PoolLaunch {
  Pooling problem;
  uint32_t items;  // one per thread: (images, down, across, depth / lanes)
  Divisor by_down, by_across, by_depth, by_channels;
};
using PoolKernel = void (*)(PoolLaunch);

// Compiled with instances.cu. `lanes` is 1, or those of a pack of any dtype but float64.
template <DType dtype>
PoolKernel find_pool_kernel(const Pooling& problem, int lanes);

}  // namespace bnext::cuda
