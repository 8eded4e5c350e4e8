#include "cuda/launch.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <set>
#include <string>

namespace bnext::cuda {

void work_out(Launch& launch, const Job& job, bool aligned) {
  const Plan& plan = launch.plan;
  const Tiling& tiling = plan.tiling;
  const int share = plan.threads / tiling.slab_channels;
  int helpers = share / warp_threads * warp_threads;
  if (!helpers) helpers = 1 << std::ilogb(share);
  launch.merging.collectors = 1;
  while (launch.merging.collectors < std::min(helpers, warp_threads) &&
         launch.merging.collectors * parts_at_once < launch.exchange.parts) {
    launch.merging.collectors *= 2;
  }

  launch.side_bytes = job.side_bytes;
  launch.slot_bytes = plan.threads * streams(job.backward) * pack_bytes;
  launch.side_slot_bytes = plan.threads * job.side_bytes;
  launch.kept_slots = launch.phases.reduces ? plan.kept_slots(job.backward) : 0;
  launch.turning_slots =
      !launch.phases.reduces && job.side_bytes ? side_depth : ring_depth(job.backward);
  launch.loan.covers_data = plan.steps() * launch.slot_bytes > plan.memory.loan;
  launch.loan.restores_data = launch.loan.covers_data && launch.phases.maps;

  launch.slab.active_threads = plan.active_threads();
  launch.slab.items = tiling.items();
  launch.slab.count = tiling.slabs;
  launch.slab.steps = plan.steps();
  launch.slab.last_items =
      tiling.items() - (plan.steps() - 1) * plan.team * launch.slab.active_threads;
  launch.slab.last_channels = job.shape.channels - (tiling.slabs - 1) * tiling.slab_channels;
  launch.slab.last_width = tiling.ragged
                               ? tiling.width
                               : tiling.width * launch.slab.last_channels / tiling.slab_channels;
  launch.slab.spacing = tiling.slab_channels * job.shape.inner;
  launch.lanes_are_channels = job.shape.inner == 1 && tiling.fold == 1 && !tiling.ragged;
  launch.merging.entries =
      launch.slab.active_threads / tiling.width * tiling.fold * job.shape.inner;
  launch.merging.entry_gap =
      (tiling.fold > 1 ? launch.slab.spacing : tiling.width * pack_bytes / job.element_bytes) -
      job.shape.inner;
  launch.slab.row_gap = tiling.pitch * job.element_bytes / pack_bytes - tiling.width;
  launch.tensor.elements = job.shape.elements();
  launch.tensor.positions = job.shape.per_channel();
  launch.tensor.whole_packs = aligned ? launch.tensor.elements * job.element_bytes / pack_bytes : 0;

  launch.by.width = Divisor::of(tiling.width);
  launch.by.slab_channels = Divisor::of(tiling.slab_channels);
  launch.by.team = Divisor::of(plan.team);
  launch.by.stride = Divisor::of(plan.team * launch.slab.active_threads);
  launch.by.inner = Divisor::of(tiling.slab_channels > 1 ? job.shape.inner : 1u << 31);
  launch.merging.helpers = Divisor::of(helpers);
}

void report(const Launch& launch, const Job& job, bool started) {
  static const bool wanted = [] {
    const char* const value = std::getenv("BNEXT_PRINT_PLANS");
    return value && value == std::string("1");
  }();
  if (!wanted) return;
  const Plan& plan = launch.plan;
  std::string line = job.backward ? "bnext: backward" : "bnext: forward";
  const auto add = [&](const char* name, int64_t value) {
    line.append(" ").append(name).append("=").append(std::to_string(value));
  };
  add("outer", job.shape.outer);
  add("channels", job.shape.channels);
  add("inner", job.shape.inner);
  add("element_bytes", job.element_bytes);
  line.append(" schedule=").append(schedule_names[int(plan.schedule)]);
  add("slab_channels", plan.tiling.slab_channels);
  add("team", plan.team);
  add("teams", plan.teams);
  add("threads", plan.threads);
  add("steps", plan.steps());
  add("slots", plan.slots);
  add("shared_bytes", plan.memory.bytes);
  add("checked", plan.checked);
  add("reduces", launch.phases.reduces);
  add("maps", launch.phases.maps);
  add("refused", !started);
  static std::set<std::string> printed;  // the GIL guards it
  if (printed.insert(line).second) std::fprintf(stderr, "%s\n", line.c_str());
}

}  // namespace bnext::cuda
