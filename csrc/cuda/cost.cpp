// How long a plan takes.
#include <algorithm>
#include <cmath>

#include "cuda/plan.h"

namespace bnext::cuda {

double estimate_time(const Job& job, const Limits& limits, const Plan& plan) {
  const Tiling& tiling = plan.tiling;
  const double blocks = double(tiling.slabs) * plan.team;
  const bool grid = plan.schedule == Schedule::grid;
  const double at_once = grid ? plan.teams * plan.team : std::min<double>(blocks, limits.sm_count * plan.blocks_per_sm);
  const double waves = blocks / at_once;
  const double steps = std::max<double>(plan.steps(), 1);
  const double reads = streams(job.backward), side = job.side_bytes ? 1 : 0;
  const double again = !job.reduces || !job.maps ? 0 : plan.schedule == Schedule::stream ? 1 : std::max(0., 1 - plan.slots / steps);
  const double bytes = double(job.shape.elements()) * job.element_bytes;
  const double missed = std::max(0., 1 - 0.4 * limits.l2_bytes / std::max(1., again * reads * bytes / waves));
  const double run_bytes = tiling.slabs == 1 ? 1e9 : tiling.width * pack_bytes;
  const double moved = reads + job.maps * (1 + side) + again * reads * (0.4 + 0.6 * missed);
  const double memory = bytes * moved * (1 + (tiling.ragged ? 32 : 16) / run_bytes) / (22e3 * limits.sm_count);
  const double per_sm = grid ? std::ceil(waves) * std::ceil(at_once / limits.sm_count) : std::ceil(blocks / limits.sm_count);
  const double work = per_sm * std::max(plan.threads, 256 / plan.blocks_per_sm) / 512 * (steps * 0.2 * (reads + 1) * (tiling.ragged ? 2 : 1) + 1.5);
  const double exchange = plan.schedule == Schedule::block ? 0 : (plan.schedule == Schedule::cluster ? 1 : grid ? 2 : 3) + 2e-4 * plan.team * tiling.slab_channels;
  const double exposed = grid || plan.blocks_per_sm == 1 ? std::ceil(waves) : 1 + 0.2 * (waves - 1);
  return std::cbrt(std::pow(memory, 3) + std::pow(work, 3)) + exposed * (1.5 + exchange);
}

}  // namespace bnext::cuda
