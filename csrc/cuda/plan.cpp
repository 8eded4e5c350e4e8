#include "cuda/plan.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

namespace bnext::cuda {

Overrides overrides;

namespace {

constexpr int reserved_shared_per_block = 1024;

int scratch_bytes(const Job& job, const Tiling& tiling, int threads) {
  const int real = job.element_bytes == 8 ? 8 : 4;
  const int partial = job.backward ? backward_partial_rows : forward_partial_rows;
  return round_up(real * std::max(threads * partial, tiling.slab_channels * 5), 128);
}

int fixed_bytes(const Job& job, const Tiling& tiling, int threads) {
  return scratch_bytes(job, tiling, threads) + threads * map_depth * job.side_bytes;
}

int slot_bytes(const Job& job, int threads) { return threads * streams(job.backward) * pack_bytes; }

int block_threads_limit(const Limits& limits) {
  // The smallest ring, a residual and the scratch take up to 256 bytes per thread.
  return std::min(limits.max_threads, limits.shared_per_block / 256 / 32 * 32);
}

}  // namespace

Tiling choose_tiling(const Job& job, const Limits& limits, const Overrides& forced) {
  const Shape& shape = job.shape;
  const int lanes = pack_bytes / job.element_bytes;
  const int64_t plane_bytes = shape.inner * job.element_bytes;
  const int group = lanes / std::gcd<int64_t>(shape.inner, lanes);
  int64_t wanted = round_up(divide_up(128, plane_bytes), group);
  if (wanted * shape.inner > 256 * lanes) wanted = 1;
  if (shape.channels * plane_bytes % 32 != 0 && shape.channels * plane_bytes <= 1024) wanted = shape.channels;
  return make_tiling(shape, job.element_bytes, forced.slab_channels ? forced.slab_channels : wanted,
                     block_threads_limit(limits));
}

Plan make_plan(const Job& job, const Limits& limits, const Overrides& forced) {
  Plan plan{};
  const Tiling& tiling = plan.tiling = choose_tiling(job, limits, forced);
  if (tiling.items() > INT32_MAX - (1 << 24)) throw std::length_error("too large");
  const int64_t bytes = tiling.items() * pack_bytes * streams(job.backward);
  plan.schedule = bytes < 100000 ? Schedule::block : bytes < 1600000 ? Schedule::cluster : Schedule::grid;
  if (forced.has_schedule) plan.schedule = forced.schedule;
  if (plan.schedule == Schedule::cluster && limits.max_cluster == 1) plan.schedule = Schedule::stream;
  if (plan.schedule == Schedule::grid && !limits.cooperative) plan.schedule = Schedule::stream;
  if (!job.reduces) plan.schedule = Schedule::block;

  plan.threads = forced.threads ? forced.threads : plan.schedule == Schedule::grid ? 512 : 256;
  plan.threads = std::min<int64_t>(round_up(std::max({plan.threads, tiling.period, tiling.slab_channels}), 32), block_threads_limit(limits));
  const int fixed = fixed_bytes(job, tiling, plan.threads), slot = slot_bytes(job, plan.threads);
  const int least = job.reduces ? reduce_depth(job.backward) : map_depth;
  const int per_sm = std::clamp(limits.shared_per_sm / (fixed + least * slot + reserved_shared_per_block), 1, limits.max_threads / plan.threads);
  const int fitting = (std::min(limits.shared_per_block, limits.shared_per_sm / per_sm - reserved_shared_per_block) - fixed) / slot;
  const int capacity = limits.sm_count * per_sm;
  int64_t team = divide_up(tiling.items(), int64_t(plan.active_threads()) * fitting);
  if (plan.schedule == Schedule::stream || !job.reduces) team = std::min<int64_t>(capacity / tiling.slabs, divide_up(tiling.items(), plan.threads));
  if (forced.team) team = forced.team;
  const int most = !job.reduces || plan.schedule == Schedule::stream ? 16384 : plan.schedule == Schedule::block ? 1 : plan.schedule == Schedule::cluster ? limits.max_cluster : capacity;
  plan.team = std::clamp<int64_t>(team, forced.has_schedule && !forced.team ? std::min(most, 2) : 1, most);
  plan.teams = tiling.slabs;
  if (plan.schedule == Schedule::grid) {
    plan.teams = divide_up(tiling.slabs, divide_up(tiling.slabs, capacity / plan.team));
    if (!forced.team) plan.team = capacity / plan.teams;
  }
  const bool resident = job.reduces && job.maps && plan.schedule != Schedule::stream;
  const int wanted = forced.slots ? std::min(forced.slots, (limits.shared_per_block - fixed) / slot) : fitting;
  plan.slots = resident ? std::max<int64_t>(least, std::min<int64_t>(plan.steps(), plan.schedule == Schedule::grid ? std::min(wanted, fitting) : wanted)) : least;
  plan.lookahead = forced.lookahead >= 0 ? forced.lookahead % 100 : 0;
  plan.hints = forced.lookahead >= 0 ? forced.lookahead / 100 : 0;
  plan.scratch_bytes = scratch_bytes(job, tiling, plan.threads);
  plan.shared_bytes = fixed + plan.slots * slot;
  return plan;
}

}  // namespace bnext::cuda
