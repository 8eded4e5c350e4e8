// Ranks the plans of one job. Only the order of their costs means anything.
#pragma once

#include "cuda/plan.h"

namespace bnext::cuda {

// The free parameters of the formula in cost.cpp, fitted to timings on an H100. A name says where
// the number acts. Its value is whatever ranked the timed plans best, and is not a measurement of
// the hardware: it also absorbs whatever the formula leaves out.
//
// benchmarks/fit_cuda_costs.py fits them again. It reads and rewrites this struct, whose members
// must all be positive doubles. Times are in units of moving 16 KiB through memory for every SM.
struct CostConstants {
  // Arithmetic per step on a full SM: forward, backward.
  double step_cost[2] = {0.23, 0.44};
  // A step's time when nothing overlaps it: forward, backward.
  double step_latency[2] = {0.42, 0.51};
  // Factors on both, for elements of over two bytes, for a checked kernel, and for ragged packs.
  double wide_factor = 0.77;
  double checked_factor = 2.5;
  double ragged_factor = 0.94;
  // Arithmetic per slab: of one channel, of several in channels-last, and of several planes.
  double slab_cost[3] = {2.5, 6.5, 8.3};

  // The pause between a slab's reduce and its map: with one channel, with several.
  double finalize_latency[2] = {2.2, 2.5};
  // Added to that pause by the schedule: cluster, grid, stream.
  double exchange_latency[3] = {1.5, 2.6, 3.9};
  // Added for each partial that a block collects, or else for each pass of a relay.
  double partial_latency = 0.0016;
  double relay_latency = 5.9;
  // A factor on the pause of each slab after the first: when new blocks take them, when a block
  // that is alone on its SM does, and when one of several does. The first is over 1 because it also
  // stands for starting a block.
  double later_pause_factor[3] = {1.8, 0.8, 0.85};

  // Extra traffic, over a run's length in packs: for whole packs, for ragged ones.
  double run_waste[2] = {1.2, 8.1};
  // These two are so small that they only decide between plans that are nearly tied.
  // The bytes per wave whose second read is free, over L2's size: 63 kB on an H100.
  double free_reread = 0.0012;
  // Extra traffic, over the bytes of one wave that stay in shared memory.
  double kept_penalty = 0.012;
};

double estimate_cost(const Job& job, const Limits& limits, const Plan& plan,
                     const CostConstants& fitted = {});

}  // namespace bnext::cuda
