// Lists the plans that fit the device, and takes the one with the least estimated cost.
#include "cuda/plan.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <stdexcept>
#include <utility>
#include <vector>

#include "cuda/cost.h"

namespace bnext::cuda {

Overrides overrides;

namespace {

// The driver takes this much shared memory from every block, from sm_80 on.
constexpr int reserved_per_block = 1024;
// And hands it out in multiples of up to this.
constexpr int shared_unit = 256;
// Leaves room to number the items of a last, partial step in 31 bits.
constexpr int64_t most_items = INT32_MAX - (1 << 24);
constexpr int64_t largest_team = 1 << 14;

using Choices = std::vector<int64_t>;

// The forced value if there is one.
Choices unless_forced(int forced, Choices choices) {
  return forced >= 0 ? Choices{forced} : choices;
}

Choices distinct(Choices choices) {
  std::sort(choices.begin(), choices.end());
  choices.erase(std::unique(choices.begin(), choices.end()), choices.end());
  return choices;
}

class Planner {
 public:
  Planner(const Job& job, const Limits& limits, const Overrides& forced)
      : job_(job), limits_(limits), forced_(forced) {
    // The most shared memory that a thread can need: 256 bytes for the shortest ring, its side data
    // and its lane table, and one channel's cell and outbox.
    const int per_thread = 256 + (stats_rows + 1) * job.real_bytes() + job.partial_bytes();
    most_threads_ = std::min(limits.max_threads,
                             limits.shared_per_block / per_thread / warp_threads * warp_threads);
  }

  // The channels per slab to try, in whole packs per run where the shape allows. A narrow slab
  // wastes part of each burst from memory, but leaves more slabs to share out.
  Choices slab_widths() const {
    if (forced_.slab_channels >= 0) return {forced_.slab_channels};
    const Shape& shape = job_.shape;
    const int lanes = pack_bytes / job_.element_bytes;
    const int group = lanes / std::gcd<int64_t>(shape.inner, lanes);
    const int64_t plane_bytes = shape.inner * job_.element_bytes;
    Choices widths;
    for (const int bytes : {32, 64, 128, 256, 512}) {
      widths.push_back(std::min(round_up(divide_up(bytes, plane_bytes), group), shape.channels));
    }
    if (plane_bytes >= 64) widths.push_back(1);
    if (plane_bytes < 1024) widths.push_back(2 * group);
    if (shape.channels * plane_bytes <= 4096) widths.push_back(shape.channels);
    return distinct(widths);
  }

  void consider_width(int64_t slab_channels) {
    consider(make_tiling(job_.shape, job_.element_bytes, slab_channels, most_threads_));
  }

  void consider(const Tiling& tiling) {
    if (tiling.items() > most_items || tiling.slabs > INT32_MAX) return;
    Choices counts = unless_forced(forced_.threads, {64, 128, 256, 512});
    for (int64_t& threads : counts) {
      threads = std::max<int64_t>({threads, tiling.period, tiling.slab_channels});
      threads = std::min<int64_t>(round_up(threads, warp_threads), most_threads_);
    }
    for (const int64_t threads : distinct(counts)) {
      for (const Schedule schedule : schedules()) {
        Plan plan{};
        plan.tiling = tiling;
        plan.schedule = schedule;
        plan.checked = job_.irregular || tiling.ragged || job_.element_bytes == 8 ||
                       job_.shape.elements() * job_.element_bytes / pack_bytes > UINT32_MAX;
        plan.threads = threads;
        consider_sharing(plan);
      }
    }
  }

  Plan best() const {
    if (!best_) {
      throw std::length_error(
          "the input is too large for bnext's CUDA kernels: a few adjacent channels may hold up to "
          "31 GiB. Split the batch");
    }
    return *best_;
  }

 private:
  bool allows(Schedule schedule) const {
    if (schedule == Schedule::cluster) return limits_.max_cluster > 1 && job_.widest >= schedule;
    if (schedule == Schedule::grid) return limits_.cooperative && job_.widest >= schedule;
    return true;
  }

  std::vector<Schedule> schedules() const {
    if (!job_.reduces) return {Schedule::block};
    if (const auto forced = Schedule(forced_.schedule); forced_.schedule >= 0)
      return {allows(forced) ? forced : Schedule::stream};
    std::vector<Schedule> allowed;
    for (const Schedule each :
         {Schedule::block, Schedule::cluster, Schedule::grid, Schedule::stream}) {
      if (allows(each)) allowed.push_back(each);
    }
    return allowed;
  }

  int least_slots() const {
    return job_.reduces || !job_.side_bytes ? ring_depth(job_.backward) : side_depth;
  }
  int loan_slots(const Plan& plan) const {
    const int bytes = pack_bytes / job_.element_bytes * job_.partial_bytes();
    const bool borrows = job_.reduces && plan.tiling.slab_channels > 1;
    return borrows ? bytes / pack_bytes / streams(job_.backward) : 0;
  }

  SharedMemory lay_out(const Plan& plan, int slots, int64_t steps) const {
    const int slot_bytes = plan.threads * streams(job_.backward) * pack_bytes;
    const int channels = plan.tiling.slab_channels;
    SharedMemory memory{};
    const auto take = [&](int bytes) { return std::exchange(memory.bytes, memory.bytes + bytes); };
    take(slots * slot_bytes);
    memory.loan = memory.bytes - loan_slots(plan) * slot_bytes;
    memory.side = take((job_.backward ? slots : side_depth) * plan.threads * job_.side_bytes);
    memory.warps = take(2 * channels * warp_threads <= plan.threads
                            ? plan.threads / warp_threads * job_.partial_bytes()
                            : 0);
    memory.outbox = take(plan.schedule == Schedule::cluster ? channels * job_.partial_bytes() : 0);
    memory.table = take(table_offset(channels) * job_.real_bytes());
    memory.lanes =
        take(plan.checked ? std::min<int64_t>(steps, steps_per_run) * plan.threads * 2 : 0);
    return memory;
  }

  int blocks_that_fit(const Plan& plan, const SharedMemory& memory) const {
    return std::clamp(
        limits_.shared_per_sm / int(round_up(memory.bytes, shared_unit) + reserved_per_block), 1,
        limits_.max_threads / plan.threads);
  }

  int slots_that_fit(const Plan& plan, int blocks_per_sm) const {
    const int room = blocks_per_sm == 1
                         ? limits_.shared_per_block
                         : limits_.shared_per_sm / blocks_per_sm / shared_unit * shared_unit -
                               reserved_per_block;
    const int none = lay_out(plan, 0, plan.steps()).bytes;
    return (room - none) / (lay_out(plan, 1, plan.steps()).bytes - none);
  }

  // Tries as many blocks per SM as fit, and one block with all the SM's shared memory for its ring.
  void consider_sharing(const Plan& plan) {
    const int most = blocks_that_fit(plan, lay_out(plan, least_slots(), steps_per_run));
    Choices counts = unless_forced(forced_.blocks_per_sm, {most, job_.reduces ? 1 : most});
    for (int64_t& count : counts) count = std::clamp<int64_t>(count, 1, most);
    for (const int64_t blocks_per_sm : distinct(counts)) consider_teams(plan, blocks_per_sm);
  }

  void consider_teams(Plan plan, int blocks_per_sm) {
    const int64_t slabs = plan.tiling.slabs, capacity = int64_t(limits_.sm_count) * blocks_per_sm;
    // The fewest teams that need no more rounds than `teams` would.
    const auto balanced = [&](int64_t teams) { return divide_up(slabs, divide_up(slabs, teams)); };
    const bool streams = plan.schedule == Schedule::stream || !job_.reduces;
    Choices sizes{1};
    int64_t most = std::min(largest_team, INT32_MAX / slabs);
    if (plan.schedule == Schedule::grid) {
      most = std::min<int64_t>(capacity, 2 * limits_.sm_count);  // each member is a mailbox to read
      for (int64_t teams = 1; teams <= capacity / 2; teams += divide_up(teams, 3)) {
        sizes.push_back(capacity / balanced(teams));
      }
    } else if (plan.schedule == Schedule::cluster) {
      most = std::min<int64_t>(most, limits_.max_cluster);
      sizes = {2, 3, 4, 6, 8, 12, 16};
    } else if (streams) {
      sizes = {capacity / slabs, divide_up(4 * capacity, slabs)};
      const int64_t busy = divide_up(plan.tiling.items(), 2 * plan.active_threads());
      for (int64_t& size : sizes) size = std::min(size, busy);
    } else {
      most = 1;
    }
    sizes = unless_forced(forced_.team, sizes);
    // A team of one would be the block schedule with a needless exchange.
    const int64_t least = plan.schedule == Schedule::block ? 1 : std::min<int64_t>(2, most);
    for (int64_t& size : sizes) size = std::clamp(size, least, most);

    for (const int64_t size : distinct(sizes)) {
      plan.team = size;
      const int64_t resident = balanced(teams_that_fit(limits_, plan, blocks_per_sm));
      // A grid's blocks must all be resident.
      const bool persists = plan.schedule == Schedule::grid || forced_.persists == 1;
      for (const int64_t teams :
           distinct({!streams && persists ? resident : slabs,
                     streams || (!persists && forced_.persists == 0) ? slabs : resident})) {
        plan.teams = teams;
        consider_ring(plan, blocks_per_sm);
      }
    }
  }

  void consider_ring(Plan plan, int blocks_per_sm) {
    const bool keeps = job_.reduces && job_.maps && plan.schedule != Schedule::stream;
    int64_t slots = std::min<int64_t>(keeps ? plan.steps() + loan_slots(plan) : 0,
                                      slots_that_fit(plan, blocks_per_sm));
    if (forced_.slots >= 0) slots = std::min<int64_t>(slots, forced_.slots);
    plan.slots = std::max<int64_t>(slots, least_slots());
    plan.memory = lay_out(plan, plan.slots, plan.steps());
    plan.blocks_per_sm = blocks_that_fit(plan, plan.memory);

    const auto choose = [](int forced, int64_t chosen) { return forced >= 0 ? forced : chosen; };
    if (plan.rounds() > 1) {
      const int64_t quarter = divide_up(std::min<int64_t>(plan.steps(), plan.slots), 4);
      plan.refill = std::min<int64_t>(choose(forced_.refill, quarter),
                                      keeps ? plan.kept_slots(job_.backward) : 0);
      plan.lookahead = std::min(choose(forced_.lookahead, quarter), plan.steps());
    }
    plan.relays = plan.schedule == Schedule::grid &&
                  choose(forced_.relays,
                         plan.team * plan.tiling.slab_channels > parts_at_once * plan.threads);
    // An output that L2 can hold beside the inputs is better left there, for the next layer.
    const bool crowds_l2 = job_.shape.elements() * job_.element_bytes > limits_.l2_bytes * 0.4;
    plan.passing_stores = choose(forced_.passing_stores, job_.reduces && crowds_l2);
    const double cost = estimate_cost(job_, limits_, plan);
    if (best_ && cost >= best_cost_) return;
    best_ = plan;
    best_cost_ = cost;
  }

  const Job& job_;
  const Limits& limits_;
  const Overrides& forced_;
  int most_threads_;
  std::optional<Plan> best_;
  double best_cost_ = 0;
};

Plan plan_freely(const Job& job, const Limits& limits, const Overrides& forced) {
  Planner planner(job, limits, forced);
  for (const int64_t width : planner.slab_widths()) planner.consider_width(width);
  return planner.best();
}

}  // namespace

int64_t teams_that_fit(const Limits& limits, const Plan& plan, int blocks_per_sm) {
  if (plan.schedule != Schedule::cluster || plan.team <= 2)
    return std::max(1, limits.sm_count * blocks_per_sm / plan.team);
  // A cluster stays within one GPC, the hardware's group of SMs. Some GPCs have SMs disabled, so
  // this counts on nine tenths of the card.
  const int groups = std::max(1, limits.sm_count * 9 / 10 / limits.max_cluster);
  return groups * (limits.max_cluster * blocks_per_sm / plan.team);
}

Plan make_plan(const Job& job, const Limits& limits, const Overrides& forced) {
  if (!job.gated) return plan_freely(job, limits, forced);
  Planner planner(job, limits, forced);
  planner.consider(
      plan_freely(gated_backward(job.shape, job.element_bytes), limits, forced).tiling);
  return planner.best();
}

}  // namespace bnext::cuda
