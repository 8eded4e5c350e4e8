// Ranks the plans of one job. The constants are starting values, reasoned from the kernels'
// instruction counts and not yet fitted: benchmarks/cuda_plans.py shows what they leave on a card.
#include <algorithm>
#include <cmath>

#include "cuda/plan.h"

namespace bnext::cuda {
namespace {

// Costs are in units of the time that memory takes to move 16 KiB for every SM.
constexpr double unit_bytes = 16 << 10;
constexpr double step_cost = 0.27;      // a full SM's arithmetic on one pack per thread and tensor
constexpr double block_cost = 2;        // its set-up and merges, per slab
constexpr double finalize_latency = 2;  // from the last load to the first store
constexpr double partial_latency = 3e-4;  // to collect one member's partial of one channel
// By schedule: a barrier, or a second launch.
constexpr double exchange_latency[] = {0, 1.4, 2.7, 4};
// L2 keeps a copy in each of two partitions, and also holds the output.
constexpr double usable_l2 = 0.4;
constexpr double l2_read_cost = 0.4;  // against a read from memory

double blocks_at_once(const Limits& limits, const Plan& plan) {
  double room = plan.schedule == Schedule::grid ? plan.teams * plan.team
                                                : limits.sm_count * plan.blocks_per_sm;
  if (plan.schedule == Schedule::cluster && plan.team > 2) {
    // A cluster stays within one group of SMs, and not every group is full.
    const int groups = std::max(1, limits.sm_count * 9 / 10 / limits.max_cluster);
    room = groups * (limits.max_cluster * plan.blocks_per_sm / plan.team) * plan.team;
  }
  return std::min(room, double(plan.tiling.slabs) * plan.team);
}

double memory_cost(const Job& job, const Limits& limits, const Plan& plan, double waves) {
  const double bytes = double(job.shape.elements()) * job.element_bytes;
  const double kept = plan.schedule == Schedule::stream
                          ? 0
                          : std::min(1., plan.slots / double(std::max<int64_t>(plan.steps(), 1)));
  const double read_again = job.reduces && job.maps ? (1 - kept) * streams(job.backward) : 0;
  const double pending = read_again * bytes / (plan.schedule == Schedule::stream ? 1 : waves);
  const double in_l2 = std::min(1., usable_l2 * limits.l2_bytes / std::max(pending, 1.));
  const double passes = streams(job.backward) + job.maps * (job.side_bytes ? 2 : 1) +
                        read_again * (1 - in_l2 + in_l2 * l2_read_cost);
  // Short runs waste part of memory's bursts and pages.
  const Tiling& tiling = plan.tiling;
  const double waste = tiling.slabs == 1 ? 0 : (tiling.ragged ? 2. : 1.) / tiling.width;
  return bytes * passes * (1 + waste) / (unit_bytes * limits.sm_count);
}

// Of the busiest SM.
double arithmetic_cost(const Job& job, const Limits& limits, const Plan& plan, double at_once) {
  const double blocks = double(plan.tiling.slabs) * plan.team;
  const double per_sm = std::ceil(at_once / limits.sm_count);
  const double turns = plan.blocks_per_sm == 1 || plan.schedule == Schedule::grid
                           ? std::ceil(blocks / at_once) * per_sm
                           : std::ceil(blocks / at_once * per_sm);
  // With under half its threads an SM waits on latency, and is no quicker.
  const double share = std::max(double(plan.threads) / limits.max_threads, 0.5 / per_sm);
  const double step = step_cost * (streams(job.backward) + 1) * (plan.tiling.ragged ? 2 : 1);
  return turns * share * (plan.steps() * step + block_cost);
}

}  // namespace

double estimate_cost(const Job& job, const Limits& limits, const Plan& plan) {
  const double at_once = blocks_at_once(limits, plan);
  const double waves = double(plan.tiling.slabs) * plan.team / at_once;
  // The two overlap, though not perfectly.
  const double busy = std::cbrt(std::pow(memory_cost(job, limits, plan, waves), 3) +
                                std::pow(arithmetic_cost(job, limits, plan, at_once), 3));
  double latency = finalize_latency + exchange_latency[int(plan.schedule)];
  if (plan.schedule != Schedule::block)
    latency += partial_latency * plan.team * plan.tiling.slab_channels;
  // Blocks that share an SM hide most of one another's waits.
  const bool hidden = plan.blocks_per_sm > 1 && plan.schedule != Schedule::grid;
  return busy + latency * (hidden ? 1 + 0.2 * (waves - 1) : std::ceil(waves));
}

}  // namespace bnext::cuda
