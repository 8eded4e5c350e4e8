// Turns a problem into a plan, and the plan into one or two launches.
#include "cuda/backend.h"

#include <algorithm>
#include <array>
#include <map>

#include "cuda/runtime.h"

namespace bnext::cuda {
namespace {

template <class... Pointers>
bool start_on_packs(Pointers... pointers) {
  return (reinterpret_cast<uintptr_t>(pointers) | ...) % pack_bytes == 0;
}

bool is_aligned(const Forward& problem) {
  return start_on_packs(problem.x, problem.residual, problem.y);
}

bool is_aligned(const Backward& problem) {
  return start_on_packs(problem.x, problem.residual, problem.grad, problem.grad_x,
                        problem.grad_residual);
}

Job make_job(const Forward& problem) {
  return {problem.shape,
          element_bytes(problem.dtype),
          false,
          problem.batch_stats && problem.stage != Stage::apply,
          problem.stage != Stage::reduce,
          problem.gates != nullptr,
          problem.residual ? pack_bytes : 0};
}

Job make_job(const Backward& problem) {
  return {problem.shape,
          element_bytes(problem.dtype),
          true,
          problem.stage == Stage::whole ? problem.needs_sums() : problem.stage == Stage::reduce,
          problem.stage != Stage::reduce && problem.needs_map(),
          problem.gates != nullptr,
          problem.gates      ? gate_word_bytes
          : problem.residual ? pack_bytes
                             : 0};
}

// Planning takes longer than a small layer does. The GIL guards the cache.
Plan plan_for(const Job& job, int device) {
  constexpr size_t most_remembered = 4096;
  using Key = std::array<int64_t, 18>;
  static std::map<Key, Plan> remembered;
  const Overrides& forced = overrides;
  const Key key = {job.shape.outer,
                   job.shape.channels,
                   job.shape.inner,
                   job.element_bytes,
                   job.backward,
                   job.reduces,
                   job.maps,
                   job.gated,
                   job.side_bytes,
                   int(job.widest),
                   device,
                   forced.schedule ? int(*forced.schedule) : -1,
                   forced.slab_channels,
                   forced.team,
                   forced.threads,
                   forced.slots,
                   forced.lookahead,
                   forced.passing_stores};
  if (const auto found = remembered.find(key); found != remembered.end()) return found->second;
  const Plan plan = make_plan(job, require_kernels(device), forced);
  if (remembered.size() >= most_remembered) remembered.clear();
  return remembered[key] = plan;
}

template <class Direction>
Kernel<Direction> choose_kernel(const Direction& problem, const Launch& launch) {
  const bool checked =
      problem.mask || launch.plan.tiling.ragged || !launch.aligned ||
      problem.shape.elements() * element_bytes(problem.dtype) / pack_bytes > UINT32_MAX;
  const Variant variant = checked                                               ? Variant::checked
                          : problem.activation.kind == ActivationKind::identity ? Variant::plain
                          : problem.activation.is_clamp()                       ? Variant::clamp
                                                                                : Variant::general;
  switch (problem.dtype) {
    case DType::f64: return find_kernel<Direction, DType::f64>(variant);
    case DType::f32: return find_kernel<Direction, DType::f32>(variant);
    case DType::f16: return find_kernel<Direction, DType::f16>(variant);
    default: return find_kernel<Direction, DType::bf16>(variant);
  }
}

template <class Direction>
bool start(const Direction& problem, Launch launch, const Context& context) {
  const Plan& plan = launch.plan;
  launch.aligned = is_aligned(problem);
  launch.shared_slots =
      launch.reduces ? reduce_depth(std::is_same_v<Direction, Backward>) : map_depth;
  launch.kept_slots = launch.reduces ? plan.slots - launch.shared_slots : 0;
  launch.active_threads = plan.active_threads();
  launch.row_gap =
      plan.tiling.pitch * element_bytes(problem.dtype) / pack_bytes - plan.tiling.width;
  launch.rounds = divide_up(plan.tiling.slabs, plan.teams);
  launch.by_width = Divisor::of(plan.tiling.width);
  launch.by_slab_channels = Divisor::of(plan.tiling.slab_channels);
  launch.by_team = Divisor::of(plan.team);
  launch.by_stride = Divisor::of(plan.team * launch.active_threads);
  launch.by_inner = Divisor::of(plan.tiling.slab_channels > 1 ? problem.shape.inner : 1u << 31);
  return launch_kernel(choose_kernel(problem, launch), Arguments<Direction>{problem, launch},
                       context);
}

// The kernel's blocks read the counter at different times, while one of them adds to it.
const int64_t* counter_to_copy(const Forward& problem) {
  return problem.cumulative && problem.stage != Stage::reduce ? problem.counter : nullptr;
}
const int64_t* counter_to_copy(const Backward&) { return nullptr; }

template <class Direction>
bool execute(const Direction& problem, const Job& job, const Plan& plan, Context& context) {
  Launch launch{};
  launch.plan = plan;
  launch.reduces = job.reduces;
  launch.finalizes = true;
  launch.maps = job.maps;
  launch.side_bytes = job.side_bytes;

  const int64_t* counter = counter_to_copy(problem);
  const int64_t counter_bytes = counter ? 32 : 0;
  const int64_t partial_bytes =
      plan.schedule == Schedule::block
          ? 0
          : plan.team * (job.backward ? backward_partial_rows : forward_partial_rows) *
                problem.shape.channels * std::max(job.element_bytes, 4);
  char* workspace = nullptr;
  if (counter || partial_bytes) {
    workspace = static_cast<char*>(context.workspace(counter_bytes + partial_bytes));
  }
  if (counter) {
    copy_on_device(workspace, counter, sizeof *counter, context);
    launch.batches_before = reinterpret_cast<const int64_t*>(workspace);
  }
  if (partial_bytes) {
    launch.collects = launch.publishes = workspace + counter_bytes;
    launch.parts = plan.team;
  } else if (problem.stage == Stage::apply) {
    launch.collects = problem.partials;
    launch.parts = problem.ranks;
  }
  if (plan.schedule != Schedule::stream) return start(problem, launch, context);

  Launch first = launch, second = launch;
  first.collects = nullptr;
  first.finalizes = first.maps = false;
  second.publishes = nullptr;
  second.reduces = false;
  if (!job.maps) second.plan.team = 1;
  return start(problem, first, context) && start(problem, second, context);
}

template <class Direction>
void plan_and_execute(const Direction& problem, Context& context) {
  Job job = make_job(problem);
  if (!job.reduces && !job.maps && problem.stage == Stage::whole) return;
  Plan plan = plan_for(job, context.device);
  // A grid that needs every SM would wait for the collective that it should overlap.
  if (plan.schedule == Schedule::grid && context.shares_device()) {
    job.widest = Schedule::cluster;
    plan = plan_for(job, context.device);
  }
  if (execute(problem, job, plan, context)) return;
  job.widest = Schedule::block;
  execute(problem, job, plan_for(job, context.device), context);
}

}  // namespace

int64_t gate_bytes(const Shape& shape, DType dtype, int device) {
  const Tiling tiling = plan_for(gated_backward(shape, element_bytes(dtype)), device).tiling;
  return round_up(tiling.slabs * tiling.items(), gate_word_bytes);
}

void run(const Forward& problem, Context& context) { plan_and_execute(problem, context); }
void run(const Backward& problem, Context& context) { plan_and_execute(problem, context); }

}  // namespace bnext::cuda
