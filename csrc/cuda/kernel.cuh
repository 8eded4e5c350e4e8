// The one kernel. A Pass supplies the arithmetic, and the Launch says which phases run.
#pragma once

#include "cuda/exchange.cuh"
#include "cuda/ring.cuh"

namespace bnext::cuda {

// A thread sums this many steps about one pivot before it merges them into its total.
inline constexpr int steps_per_run = 32;

template <class Pass>
class SlabWork {
  using Partial = typename Pass::Partial;
  // Aligned for the widest load.
  struct alignas(sizeof(Partial) % pack_bytes ? alignof(Partial) : pack_bytes) Published {
    Partial partial;
  };
  using Tile = typename Pass::Tile;
  static constexpr int lanes = Pass::lanes;

 public:
  BNEXT_DEVICE SlabWork(const Pass& pass, const Tile& slab, uint32_t member)
      : pass_(pass),
        launch_(pass.launch),
        slab_(slab),
        member_(member),
        ring_(launch_, slab, pass.sources(), ring_memory()) {}

  // Up to the point where the team's members need one another.
  BNEXT_DEVICE void before_barrier() {
    if (launch_.reduces)
      ring_.start_reduce();
    else if (launch_.maps)
      ring_.start_map();
    if (!launch_.reduces) return read_channel();
    total_ = reduce();
    if (launch_.publishes && has_channel()) {
      static_cast<Published*>(launch_.publishes)[member_ * all_channels() + channel()] = {total_};
    }
    if (launch_.maps) ring_.start_map();
  }

  BNEXT_DEVICE void prefetch(const Tile& next) const { ring_.prefetch(next); }

  BNEXT_DEVICE void after_barrier() {
    if (launch_.collects) {
      total_ = merge_per_channel(
          launch_, slab_.channels, launch_.parts, scratch(),
          [&](int channel, int part) { return collect(slab_.first_channel + channel, part); });
    }
    typename Pass::ForMap own{}, per_lane[lanes];
    if (has_channel()) own = pass_.finalize(channel(), read_, total_, member_ == 0);
    if (!launch_.maps) return;
    broadcast(slab_, own, scratch(), per_lane);
    BNEXT_NO_UNROLL
    for (int step = slab_.steps - 1; step >= 0; --step) {
      pass_.map(per_lane, ring_.next_to_map(step), slab_);
      ring_.done_mapping(step);
    }
  }

 private:
  BNEXT_DEVICE Partial reduce() {
    typename Pass::ForReduce per_lane[lanes];
    if constexpr (Pass::backward) {
      read_channel();
      broadcast(slab_, {read_.affine}, scratch(), per_lane);
    }
    Partial totals[lanes] = {};
    for (int step = 0; step < slab_.steps;) {
      const int end = slab_.steps - step < steps_per_run ? slab_.steps : step + steps_per_run;
      Partial run[lanes] = {};
      pass_.begin_run(run, ring_.next_to_reduce(step), end - step);
      BNEXT_NO_UNROLL
      for (; step < end; ++step) {
        pass_.reduce(run, per_lane, ring_.next_to_reduce(step), slab_);
        ring_.done_reducing(step);
      }
      BNEXT_UNROLL
      for (int lane = 0; lane < lanes; ++lane) totals[lane] = merge(totals[lane], run[lane]);
    }
    // Not kept from before the loop, which needs the registers.
    read_channel();
    return merge_lanes(launch_, slab_, totals, ring_memory(), scratch());
  }

  BNEXT_DEVICE void read_channel() {
    read_ = has_channel() ? pass_.read_channel(channel(), member_ == 0) : typename Pass::Channel{};
  }

  BNEXT_DEVICE Partial collect(int64_t channel, int part) const {
    if (pass_.problem.stage == Stage::apply) {
      return Column<Partial, typename Pass::Real>::read(launch_.collects, all_channels(), channel,
                                                        part);
    }
    return static_cast<const Published*>(launch_.collects)[part * all_channels() + channel].partial;
  }

  BNEXT_DEVICE bool has_channel() const { return int(thread_index()) < slab_.channels; }
  BNEXT_DEVICE int64_t channel() const { return slab_.first_channel + thread_index(); }
  BNEXT_DEVICE int64_t all_channels() const { return pass_.problem.shape.channels; }
  BNEXT_DEVICE Partial* scratch() const { return reinterpret_cast<Partial*>(shared_memory()); }
  BNEXT_DEVICE char* ring_memory() const { return shared_memory() + launch_.plan.scratch_bytes; }

  const Pass& pass_;
  const Launch& launch_;
  const Tile& slab_;
  const uint32_t member_;
  Ring<Tile, Pass::backward> ring_;
  typename Pass::Channel read_{};
  Partial total_{};
};

template <class Pass>
BNEXT_KERNEL(max_block_threads)
void batch_norm(BNEXT_KERNEL_PARAMETER Arguments<typename Pass::Direction> arguments) {
  const Launch& launch = arguments.launch;
  const Plan& plan = launch.plan;
  const Pass pass{{}, arguments.problem, launch};
  const uint32_t member = launch.by_team.remainder(block_index());
  int64_t index = launch.by_team.quotient(block_index());
  // In a grid's last round some teams may have an empty slab. They still join the barrier.
  for (uint32_t round = 0; round < launch.rounds; ++round, index += plan.teams) {
    const typename Pass::Tile slab(pass.problem, launch, index, member);
    SlabWork<Pass> work(pass, slab, member);
    work.before_barrier();
    if (plan.schedule == Schedule::cluster) cluster_barrier();
    if (plan.schedule == Schedule::grid) {
      work.prefetch({pass.problem, launch, index + plan.teams, member});
      grid_barrier();
    }
    if (launch.finalizes) work.after_barrier();
  }
}

}  // namespace bnext::cuda
