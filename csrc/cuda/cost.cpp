// Ranks the plans of one job. The constants are fitted to benchmarks/cuda_plans.py on an H100.
#include <algorithm>
#include <cmath>

#include "cuda/plan.h"

namespace bnext::cuda {
namespace {

// Costs are in units of the time that memory takes to move 16 KiB for every SM.
constexpr double unit_bytes = 16 << 10;
// A full SM's arithmetic on one pack per thread, forward and backward, and the factor for ragged
// ones.
constexpr double step_cost[] = {0.6, 1.0}, ragged_factor = 3.6;
// Its set-up and merges per slab, with one channel and with several.
constexpr double block_cost[] = {4.3, 8.2};
// With under this share of its threads an SM waits on latency, and is no quicker.
constexpr double least_share = 0.7;
constexpr double finalize_latency = 2.5;    // from the last load to the first store
constexpr double partial_latency = 8.6e-4;  // to collect one member's partial of one channel
// By schedule: a barrier, or a second launch.
constexpr double exchange_latency[] = {0, 3.7, 2.6, 8.3};
// The part of a wait that other blocks on the same SM do not hide.
constexpr double exposed_share = 0.62;
// The part of L2 that serves a second read, for free.
constexpr double usable_l2 = 0.16;
// Short runs waste part of memory's bursts and pages: packs per run, whole and ragged.
constexpr double run_waste[] = {1.3, 0.45};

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
  const double passes =
      streams(job.backward) + job.maps * (job.side_bytes ? 2 : 1) + read_again * (1 - in_l2);
  const Tiling& tiling = plan.tiling;
  const double waste = tiling.slabs == 1 ? 0 : run_waste[tiling.ragged] / tiling.width;
  return bytes * passes * (1 + waste) / (unit_bytes * limits.sm_count);
}

// Of the busiest SM.
double arithmetic_cost(const Job& job, const Limits& limits, const Plan& plan, double at_once) {
  const double blocks = double(plan.tiling.slabs) * plan.team;
  const double per_sm = std::ceil(at_once / limits.sm_count);
  const double turns = plan.blocks_per_sm == 1 || plan.schedule == Schedule::grid
                           ? std::ceil(blocks / at_once) * per_sm
                           : std::ceil(blocks / at_once * per_sm);
  const double share = std::max(double(plan.threads) / limits.max_threads, least_share / per_sm);
  const double step = step_cost[job.backward] * (plan.tiling.ragged ? ragged_factor : 1);
  return turns * share * (plan.steps() * step + block_cost[plan.tiling.slab_channels > 1]);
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
  const bool hidden = plan.blocks_per_sm > 1 && plan.schedule != Schedule::grid;
  return busy + latency * (hidden ? 1 + exposed_share * (waves - 1) : std::ceil(waves));
}

}  // namespace bnext::cuda
