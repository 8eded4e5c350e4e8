#include "cuda/launch.h"

#include <algorithm>
#include <cmath>

namespace bnext::cuda {

void work_out(Launch& launch, const Job& job, bool aligned) {
  const Plan& plan = launch.plan;
  const Tiling& tiling = plan.tiling;
  const int share = plan.threads / tiling.slab_channels;
  int helpers = share / warp_threads * warp_threads;
  if (!helpers) helpers = 1 << std::ilogb(share);
  launch.collectors = 1;
  while (launch.collectors < std::min(helpers, warp_threads) &&
         launch.collectors * parts_at_once < launch.parts) {
    launch.collectors *= 2;
  }

  launch.side_bytes = job.side_bytes;
  launch.slot_bytes = plan.threads * streams(job.backward) * pack_bytes;
  launch.side_slot_bytes = plan.threads * job.side_bytes;
  launch.kept_slots = launch.reduces ? plan.kept_slots(job.backward) : 0;
  launch.turning_slots = !launch.reduces && job.side_bytes ? side_depth : ring_depth(job.backward);
  launch.lends_data = plan.steps() * launch.slot_bytes > plan.memory.loan;
  launch.keeps_data = launch.lends_data && launch.maps;

  launch.active_threads = plan.active_threads();
  launch.items = tiling.items();
  launch.slabs = tiling.slabs;
  launch.steps = plan.steps();
  launch.last_items = tiling.items() - (plan.steps() - 1) * plan.team * launch.active_threads;
  launch.last_channels = job.shape.channels - (tiling.slabs - 1) * tiling.slab_channels;
  launch.last_width =
      tiling.ragged ? tiling.width : tiling.width * launch.last_channels / tiling.slab_channels;
  launch.slab_elements = tiling.slab_channels * job.shape.inner;
  launch.lanes_are_channels = job.shape.inner == 1 && tiling.fold == 1 && !tiling.ragged;
  launch.entries = launch.active_threads / tiling.width * tiling.fold * job.shape.inner;
  launch.entry_gap =
      (tiling.fold > 1 ? launch.slab_elements : tiling.width * pack_bytes / job.element_bytes) -
      job.shape.inner;
  launch.row_gap = tiling.pitch * job.element_bytes / pack_bytes - tiling.width;
  launch.elements = job.shape.elements();
  launch.positions = job.shape.per_channel();
  launch.whole_packs = aligned ? launch.elements * job.element_bytes / pack_bytes : 0;

  launch.by_width = Divisor::of(tiling.width);
  launch.by_slab_channels = Divisor::of(tiling.slab_channels);
  launch.by_team = Divisor::of(plan.team);
  launch.by_stride = Divisor::of(plan.team * launch.active_threads);
  launch.by_inner = Divisor::of(tiling.slab_channels > 1 ? job.shape.inner : 1u << 31);
  launch.by_helpers = Divisor::of(helpers);
}

}  // namespace bnext::cuda
