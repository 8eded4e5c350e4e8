// Ranks the plans of one job. The constants are fitted to benchmarks/cuda_plans.py on an H100.
#include <algorithm>
#include <cmath>

#include "cuda/plan.h"

namespace bnext::cuda {
namespace {

// Costs are in units of the time that memory takes to move 16 KiB for every SM.
constexpr double unit_bytes = 16 << 10;

// A full SM's arithmetic on one pack per thread: forward and backward.
constexpr double step_cost[] = {0.23, 0.44};
// Factors on that, for elements of over two bytes, for checks, and for ragged packs besides.
constexpr double wide_factor = 0.77, checked_factor = 2.5, ragged_factor = 0.94;
// Its set-up and merges per slab: of one channel, of channels-last ones, and of several planes.
constexpr double slab_cost[] = {2.5, 6.5, 8.3};
// A lone warp's time per step: forward and backward.
constexpr double step_latency[] = {0.42, 0.51};

// From the last load to the first store, with one channel and with several.
constexpr double finalize_latency[] = {2.2, 2.5};
// By schedule: a barrier, mailboxes, or a second launch.
constexpr double exchange_latency[] = {0, 1.5, 2.6, 3.9};
// To collect one member's partial of one channel, and to have the total relayed instead.
constexpr double partial_latency = 0.0016, relay_latency = 5.9;
// The part of a later slab's latency that nothing hides: when blocks are replaced, and when they
// persist; each with an SM to themselves, and with neighbours.
constexpr double exposed_share[] = {1.8, 1.8, 0.8, 0.85};
// The part of the last slabs' traffic that overlaps nothing, since it only writes.
constexpr double unmixed_share = 0.012;

// The part of L2 that serves a second read, for free.
constexpr double usable_l2 = 0.0012;
// Short runs waste part of memory's bursts and pages: packs per run, whole and ragged.
constexpr double run_waste[] = {1.2, 8.1};

double memory_cost(const Job& job, const Limits& limits, const Plan& plan, double waves) {
  const double bytes = double(job.shape.elements()) * job.element_bytes;
  const bool streams_twice = plan.schedule == Schedule::stream;
  const double kept =
      streams_twice ? 0 : std::min(1., plan.slots / double(std::max<int64_t>(plan.steps(), 1)));
  const double both = job.reduces && job.maps;
  const double read_again = both * (1 - kept) * streams(job.backward);
  const double pending = read_again * bytes / (streams_twice ? 1 : waves);
  const double in_l2 = std::min(1., usable_l2 * limits.l2_bytes / std::max(pending, 1.));
  const double passes = streams(job.backward) + job.maps * (job.side_bytes ? 2 : 1) +
                        read_again * (1 - in_l2) + both * unmixed_share * kept / waves;
  const Tiling& tiling = plan.tiling;
  const double waste = tiling.slabs == 1 ? 0 : run_waste[tiling.ragged] / tiling.width;
  return bytes * passes * (1 + waste) / (unit_bytes * limits.sm_count);
}

double work_factor(const Job& job, const Plan& plan) {
  return (job.element_bytes > 2 ? wide_factor : 1) * (plan.checked ? checked_factor : 1) *
         (plan.tiling.ragged ? ragged_factor : 1);
}

// Of a full SM on one slab.
double arithmetic_cost(const Job& job, const Plan& plan) {
  const int kind = plan.tiling.slab_channels == 1 ? 0 : job.shape.inner == 1 ? 1 : 2;
  return plan.steps() * step_cost[job.backward] * work_factor(job, plan) + slab_cost[kind];
}

double slab_latency(const Plan& plan) {
  const int channels = plan.tiling.slab_channels;
  const double collecting = plan.relays
                                ? relay_latency * divide_up(plan.team, warp_threads * parts_at_once)
                                : partial_latency * plan.team * channels;
  return finalize_latency[channels > 1] + exchange_latency[int(plan.schedule)] +
         (plan.schedule == Schedule::block ? 0 : collecting);
}

}  // namespace

double estimate_cost(const Job& job, const Limits& limits, const Plan& plan) {
  const double teams =
      std::min<double>(plan.teams, teams_that_fit(limits, plan, plan.blocks_per_sm));
  const double waves = plan.tiling.slabs / teams;
  const double per_sm = std::ceil(teams * plan.team / limits.sm_count);
  const bool persists = plan.rounds() > 1;
  // The slabs that the busiest SM works on.
  const double turns = persists ? std::ceil(waves) * per_sm : std::ceil(waves * per_sm);
  const double bounds[] = {
      memory_cost(job, limits, plan, waves),
      turns * plan.threads / limits.max_threads * arithmetic_cost(job, plan),
      std::ceil(waves) * plan.steps() * step_latency[job.backward] * work_factor(job, plan)};
  // They overlap, though not perfectly.
  double cubes = 0;
  for (const double bound : bounds) cubes += bound * bound * bound;
  const double exposed = exposed_share[2 * persists + (per_sm > 1)];
  return std::cbrt(cubes) + slab_latency(plan) * (1 + exposed * (waves - 1));
}

}  // namespace bnext::cuda
