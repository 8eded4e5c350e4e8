// The one kernel. A Pass supplies the arithmetic, and the Launch says which phases run.
// docs/cuda-kernels.md defines the words that this folder uses.
#pragma once

#include "cuda/ring.cuh"
#include "cuda/team.cuh"

namespace bnext::cuda {

// One thread's work. Its team goes from slab to slab, in rounds.
template <class Pass>
class Worker {
  using Real = typename Pass::Real;
  using Partial = typename Pass::Partial;
  using Channel = typename Pass::Channel;
  using Tile = typename Pass::Tile;
  using Slots = Ring<Tile, Pass::backward>;
  static constexpr int lanes = Pass::lanes;

 public:
  BNEXT_DEVICE explicit Worker(const Pass& pass)
      : pass_(pass),
        launch_(pass.launch),
        plan_(pass.launch.plan),
        member_(launch_.by.team.remainder(block_index())),
        table_(launch_) {}

  BNEXT_DEVICE void run() {
    uint32_t index = launch_.by.team.quotient(block_index());
    const Tile first = tile(index);
    wait_for_previous_kernel();
    const uint32_t arrival = team().begin(index);
    if (launch_.phases.reduces)
      slots(first).start_reduce(0);
    else if (launch_.phases.maps)
      slots(first).start_map();
    // Speakers load their channel's parameters a slab ahead, to hide the wait for memory.
    Channel read = read_channel(first);
    BNEXT_NO_UNROLL
    for (bool first_round = true;; first_round = false) {
      const Tile slab = tile(index);
      index += plan_.teams;
      Partial total{};
      if (launch_.phases.reduces) total = reduce(slab, index, read, first_round);
      if (launch_.phases.collects) total = team().collect(slab, first_round, arrival);
      if (launch_.phases.finalizes) finalize(slab, read, total);
      team().used_total();
      const Tile next = slab.other(index);
      read = read_channel(next);
      if (launch_.phases.maps) map(slab, next);
      team().end_round();
      if (!next.channels) return;
      slots(next).start_reduce(plan_.refill);
      block_barrier();  // the next round overwrites the channel table
    }
  }

 private:
  BNEXT_DEVICE Tile tile(uint32_t index) const { return {pass_.problem, launch_, index, member_}; }
  BNEXT_DEVICE Slots slots(const Tile& slab) const { return {slab, pass_.sources()}; }

  BNEXT_DEVICE Team<Partial, Real> team() const { return {pass_.problem, launch_, member_}; }

  BNEXT_DEVICE Channel read_channel(const Tile& slab) const {
    const Role role(launch_);
    if (!role.speaks(slab)) return {};
    return pass_.read_channel(slab.first_channel + role.channel, member_ == 0);
  }

  BNEXT_DEVICE void finalize(const Tile& slab, const Channel& read, const Partial& total) const {
    const Role role(launch_);
    if (!role.speaks(slab)) return;
    table_.put(role.channel,
               pass_.finalize(slab.first_channel + role.channel, read, total, member_ == 0));
  }

  // Whether the map can use the lane table as the reduce left it. That needs all steps to fit in
  // the table, and to be in kept slots, which the map visits in the reduce's order.
  BNEXT_DEVICE bool has_one_run(const Tile& slab) const {
    return launch_.phases.reduces && slab.steps <= steps_per_run &&
           slab.steps <= launch_.kept_slots;
  }

  static BNEXT_DEVICE int end_of_run(const Tile& slab, int step) {
    return least(slab.steps, step + steps_per_run);
  }

  // Sums the block's part of the slab, publishes each channel's partial, and returns it to that
  // channel's speaker.
  BNEXT_DEVICE Partial reduce(const Tile& slab, uint32_t next, Channel& read,
                              bool first_round) const {
    const Slots ring = slots(slab);
    const LaneTable<Tile> lane_table(slab);
    const int refilled = first_round ? 0 : plan_.refill;
    typename Pass::ForReduce per_lane[lanes];
    if constexpr (Pass::backward) {
      if (const Role role(launch_); role.speaks(slab)) table_.put(role.channel, read);
      table_.spread(slab, per_lane);
    }
    Partial totals[lanes] = {};
    BNEXT_NO_UNROLL
    for (int step = 0; step < slab.steps;) {
      const int begin = step, end = end_of_run(slab, step);
      if (first_round || !has_one_run(slab) || !lane_table.is_regular())
        lane_table.fill(begin, end, [](int turn) { return turn; });
      auto run = pass_.begin_run(ring.next_to_reduce(step, {}).x, end - step);
      BNEXT_NO_UNROLL
      do {
        pass_.reduce(run, per_lane, ring.next_to_reduce(step, lane_table[step]));
        ring.done_reducing(step, refilled);
      } while (++step < end);
      if (begin == 0) {
        BNEXT_UNROLL
        for (int lane = 0; lane < lanes; ++lane) totals[lane] = run.of[lane].centred();
      } else {
        BNEXT_UNROLL
        for (int lane = 0; lane < lanes; ++lane) totals[lane] = merge(totals[lane], run.of[lane]);
      }
    }
    if (launch_.phases.maps) ring.start_map();
    if (plan_.lookahead) ring.prefetch(slab.other(next));

    const Role role(launch_);
    const auto merge_and_publish = [&](const Partial& share) {
      const Partial total = merge_helpers(launch_, role, share);
      team().publish(slab, total);
      // Fetched back from the table, so that it takes no registers during the loop above.
      if constexpr (Pass::backward)
        read = role.speaks(slab) ? table_.template get<Channel>(role.channel) : Channel{};
      return total;
    };
    if (plan_.tiling.slab_channels == 1) return merge_and_publish(merge(totals));
    Loan<Partial, lanes, streams(Pass::backward)> loan(launch_);
    loan.take(totals);
    const Partial total = merge_and_publish(loan.merge_share(slab, role));
    loan.give_back();
    return total;
  }

  BNEXT_DEVICE void map(const Tile& slab, const Tile& next) const {
    const Slots ring = slots(slab);
    const LaneTable<Tile> lane_table(slab);
    typename Pass::ForMap per_lane[lanes];
    table_.spread(slab, per_lane);
    const int refill = least(plan_.refill, next.steps);
    BNEXT_NO_UNROLL
    for (int turn = 0; turn < slab.steps;) {
      const int end = Pass::checked ? end_of_run(slab, turn) : slab.steps;
      if (!has_one_run(slab))
        lane_table.fill(turn, end, [&](int each) { return ring.step_to_map(each); });
      const auto map_until = [&](int stop, auto turning) {
        BNEXT_NO_UNROLL
        for (; turn < stop; ++turn) {
          pass_.map(per_lane, ring.template next_to_map<turning.value>(turn, lane_table[turn]));
          ring.template done_mapping<turning.value>(turn, next, refill);
        }
      };
      map_until(least(ring.turning_steps(), end), std::true_type{});
      map_until(end, std::false_type{});
    }
  }

  const Pass& pass_;
  const Launch& launch_;
  const Plan& plan_;
  const uint32_t member_;
  const ChannelTable<Real> table_;
};

template <class Pass>
BNEXT_KERNEL(max_block_threads)
void batch_norm(BNEXT_KERNEL_PARAMETER Arguments<typename Pass::Direction> arguments) {
  const Pass pass{{}, arguments.problem, arguments.launch};
  Worker<Pass>(pass).run();
}

}  // namespace bnext::cuda
