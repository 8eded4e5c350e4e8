// Lists the plans that fit the device, and takes the one with the least estimated cost.
#include "cuda/plan.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <stdexcept>
#include <vector>

namespace bnext::cuda {

Overrides overrides;

namespace {

constexpr int warp_threads = 32;
// The driver takes this much shared memory from every block, from sm_80 on.
constexpr int reserved_per_block = 1024;
// Leaves room to number the items of a last, partial step in 31 bits.
constexpr int64_t most_items = INT32_MAX - (1 << 24);
constexpr int64_t largest_team = 1 << 14;

using Choices = std::vector<int64_t>;

Choices distinct(Choices choices) {
  std::sort(choices.begin(), choices.end());
  choices.erase(std::unique(choices.begin(), choices.end()), choices.end());
  return choices;
}

class Planner {
 public:
  Planner(const Job& job, const Limits& limits, const Overrides& forced)
      : job_(job), limits_(limits), forced_(forced) {
    // The smallest ring, a residual and the scratch take up to 256 bytes per thread.
    most_threads_ =
        std::min(limits.max_threads, limits.shared_per_block / 256 / warp_threads * warp_threads);
  }

  // Whole packs per run where the shape allows. Under 64 bytes a run wastes memory's bursts.
  Choices slab_widths() const {
    if (forced_.slab_channels) return {forced_.slab_channels};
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
    Choices counts = forced_.threads ? Choices{forced_.threads} : Choices{128, 256, 512};
    for (int64_t& threads : counts) {
      threads = std::max<int64_t>({threads, tiling.period, tiling.slab_channels});
      threads = std::min<int64_t>(round_up(threads, warp_threads), most_threads_);
    }
    for (const int64_t threads : distinct(counts)) {
      for (const Schedule schedule : schedules()) {
        Plan plan{};
        plan.tiling = tiling;
        plan.schedule = schedule;
        plan.threads = threads;
        consider_teams(plan);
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
    if (forced_.schedule) return {allows(*forced_.schedule) ? *forced_.schedule : Schedule::stream};
    std::vector<Schedule> allowed;
    for (const Schedule each :
         {Schedule::block, Schedule::cluster, Schedule::grid, Schedule::stream}) {
      if (allows(each)) allowed.push_back(each);
    }
    return allowed;
  }

  int least_slots() const { return job_.reduces ? reduce_depth(job_.backward) : map_depth; }
  int slot_bytes(const Plan& plan) const {
    return plan.threads * streams(job_.backward) * pack_bytes;
  }

  // Sets what follows from the number of slots.
  Plan with_slots(Plan plan, int slots) const {
    const int real = std::max(job_.element_bytes, 4);
    const int partial = job_.backward ? backward_partial_rows : forward_partial_rows;
    constexpr int coefficients = 5;
    plan.slots = slots;
    plan.scratch_bytes = round_up(
        real * std::max(plan.threads * partial, plan.tiling.slab_channels * coefficients), 128);
    plan.shared_bytes =
        plan.scratch_bytes + plan.threads * map_depth * job_.side_bytes + slots * slot_bytes(plan);
    plan.blocks_per_sm =
        std::clamp(limits_.shared_per_sm / (plan.shared_bytes + reserved_per_block), 1,
                   limits_.max_threads / plan.threads);
    return plan;
  }

  int slots_that_fit(const Plan& plan, int blocks_per_sm) const {
    const int room = blocks_per_sm == 1
                         ? limits_.shared_per_block
                         : limits_.shared_per_sm / blocks_per_sm - reserved_per_block;
    return (room - with_slots(plan, 0).shared_bytes) / slot_bytes(plan);
  }

  void consider_teams(Plan plan) {
    const int64_t slabs = plan.tiling.slabs;
    const int most_per_sm = with_slots(plan, least_slots()).blocks_per_sm;
    const int64_t capacity = int64_t(limits_.sm_count) * most_per_sm;
    Choices teams;
    int64_t most = std::min(largest_team, INT32_MAX / slabs);
    if (plan.schedule == Schedule::grid) {
      most = capacity;
      for (const int at_once : {1, 2, 3, 4, 6, 8, 12, 16, 32, 64}) {
        teams.push_back(capacity / divide_up(slabs, divide_up(slabs, at_once)));
      }
    } else if (plan.schedule == Schedule::cluster) {
      most = std::min<int64_t>(most, limits_.max_cluster);
      teams = {2, 3, 4, 6, 8, 12, 16};
    } else if (plan.schedule == Schedule::stream || !job_.reduces) {
      teams = {capacity / slabs, divide_up(4 * capacity, slabs)};
      const int64_t busy = divide_up(plan.tiling.items(), 2 * plan.active_threads());
      for (int64_t& team : teams) team = std::min(team, busy);
    } else {
      most = 1;
      teams = {1};
    }
    if (forced_.team) teams = {forced_.team};
    // A team of one would be the block schedule with a needless exchange.
    const int64_t least = plan.schedule == Schedule::block ? 1 : std::min<int64_t>(2, most);
    for (int64_t& team : teams) team = std::clamp(team, least, most);

    for (const int64_t team : distinct(teams)) {
      plan.team = team;
      plan.teams = plan.schedule == Schedule::grid
                       ? divide_up(slabs, divide_up(slabs, capacity / team))
                       : slabs;
      consider_slots(plan, most_per_sm);
    }
  }

  void consider_slots(const Plan& plan, int most_per_sm) {
    if (!job_.reduces || !job_.maps || plan.schedule == Schedule::stream) {
      return weigh(with_slots(plan, least_slots()));
    }
    const auto weigh_up_to = [&](int slots) {
      weigh(with_slots(plan,
                       std::max<int64_t>(least_slots(), std::min<int64_t>(slots, plan.steps()))));
    };
    // A grid's blocks must all be resident. Others may trade their neighbours for a longer ring.
    const int shared = slots_that_fit(plan, most_per_sm);
    const int alone = plan.schedule == Schedule::grid ? shared : slots_that_fit(plan, 1);
    if (forced_.slots) return weigh_up_to(std::min(forced_.slots, alone));
    weigh_up_to(shared);
    if (plan.steps() > shared && !forced_.team) weigh_up_to(alone);
  }

  void weigh(Plan plan) {
    const bool has_next_round = plan.teams < plan.tiling.slabs;
    plan.lookahead = !has_next_round ? 0 : forced_.lookahead >= 0 ? forced_.lookahead : map_depth;
    // An output that L2 can hold beside the inputs is better left there, for the next layer.
    const bool crowds_l2 = job_.shape.elements() * job_.element_bytes > limits_.l2_bytes * 0.4;
    plan.passing_stores =
        forced_.passing_stores >= 0 ? forced_.passing_stores : job_.reduces && crowds_l2;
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

Plan make_plan(const Job& job, const Limits& limits, const Overrides& forced) {
  if (!job.gated) return plan_freely(job, limits, forced);
  Planner planner(job, limits, forced);
  planner.consider(
      plan_freely(gated_backward(job.shape, job.element_bytes), limits, forced).tiling);
  return planner.best();
}

}  // namespace bnext::cuda
