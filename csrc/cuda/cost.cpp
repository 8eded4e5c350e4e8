// A plan costs a soft maximum of three bounds (memory, arithmetic, and one thread's chain of
// steps), plus the pauses between each slab's reduce and its map. A wave is the slabs that run at
// once.
#include "cuda/cost.h"

#include <algorithm>
#include <cmath>

namespace bnext::cuda {
namespace {

constexpr double unit_bytes = 16 << 10;

double memory_cost(const Job& job, const Limits& limits, const Plan& plan, double waves,
                   const CostConstants& fitted) {
  const double bytes = double(job.shape.elements()) * job.element_bytes;
  const bool streams_twice = plan.schedule == Schedule::stream;
  const double kept =
      streams_twice ? 0 : std::min(1., plan.slots / double(std::max<int64_t>(plan.steps(), 1)));
  const double both = job.reduces && job.maps;
  const double read_again = both * (1 - kept) * streams(job.backward);
  const double pending = read_again * bytes / (streams_twice ? 1 : waves);
  const double reread_for_free =
      std::min(1., fitted.free_reread * limits.l2_bytes / std::max(pending, 1.));
  const double passes = streams(job.backward) + job.maps * (job.side_bytes ? 2 : 1) +
                        read_again * (1 - reread_for_free) +
                        both * fitted.kept_penalty * kept / waves;
  const Tiling& tiling = plan.tiling;
  const double waste = tiling.slabs == 1 ? 0 : fitted.run_waste[tiling.ragged] / tiling.width;
  return bytes * passes * (1 + waste) / (unit_bytes * limits.sm_count);
}

double work_factor(const Job& job, const Plan& plan, const CostConstants& fitted) {
  return (job.element_bytes > 2 ? fitted.wide_factor : 1) *
         (plan.checked ? fitted.checked_factor : 1) *
         (plan.tiling.ragged ? fitted.ragged_factor : 1);
}

// For one slab on a full SM.
double arithmetic_cost(const Job& job, const Plan& plan, const CostConstants& fitted) {
  const int kind = plan.tiling.slab_channels == 1 ? 0 : job.shape.inner == 1 ? 1 : 2;
  return plan.steps() * fitted.step_cost[job.backward] * work_factor(job, plan, fitted) +
         fitted.slab_cost[kind];
}

double slab_latency(const Plan& plan, const CostConstants& fitted) {
  const int channels = plan.tiling.slab_channels;
  const double collecting =
      plan.relays ? fitted.relay_latency * divide_up(plan.team, warp_threads * parts_at_once)
                  : fitted.partial_latency * plan.team * channels;
  const double finalizing = fitted.finalize_latency[channels > 1];
  if (plan.schedule == Schedule::block) return finalizing;
  return finalizing + fitted.exchange_latency[int(plan.schedule) - 1] + collecting;
}

}  // namespace

double estimate_cost(const Job& job, const Limits& limits, const Plan& plan,
                     const CostConstants& fitted) {
  const double teams =
      std::min<double>(plan.teams, teams_that_fit(limits, plan, plan.blocks_per_sm));
  const double waves = plan.tiling.slabs / teams;
  const double per_sm = std::ceil(teams * plan.team / limits.sm_count);
  const bool persists = plan.rounds() > 1;
  // The slabs that the busiest SM works on.
  const double turns = persists ? std::ceil(waves) * per_sm : std::ceil(waves * per_sm);
  const double bounds[] = {
      memory_cost(job, limits, plan, waves, fitted),
      turns * plan.threads / limits.max_threads * arithmetic_cost(job, plan, fitted),
      std::ceil(waves) * plan.steps() * fitted.step_latency[job.backward] *
          work_factor(job, plan, fitted)};
  // They overlap, though not perfectly: hence the soft maximum.
  double cubes = 0;
  for (const double bound : bounds) cubes += bound * bound * bound;
  const double later = fitted.later_pause_factor[!persists ? 0 : per_sm > 1 ? 2 : 1];
  return std::cbrt(cubes) + slab_latency(plan, fitted) * (1 + later * (waves - 1));
}

}  // namespace bnext::cuda
