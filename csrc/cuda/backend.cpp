// Turns a problem into a plan, and the plan into one or two launches.
#include "cuda/backend.h"

#include <array>
#include <cstring>
#include <map>

#include "cuda/pool_launch.h"
#include "cuda/runtime.h"

#define BNEXT_TARGET host
#include "math/activations.h"

namespace bnext::cuda {
namespace {

template <class... Pointers>
bool start_on_packs(Pointers... pointers) {
  return (reinterpret_cast<uintptr_t>(pointers) | ...) % pack_bytes == 0;
}

bool is_aligned(const Forward& problem) { return start_on_packs(problem.x, problem.residual); }
bool is_aligned(const Backward& problem) {
  return start_on_packs(problem.x, problem.residual, problem.grad);
}

// They are, unless Python code has intercepted their allocation.
bool has_aligned_outputs(const Forward& problem) { return start_on_packs(problem.y); }
bool has_aligned_outputs(const Backward& problem) {
  return start_on_packs(problem.grad_x, problem.grad_residual);
}

template <class Direction>
Job make_job(const Direction& problem) {
  constexpr bool backward = std::is_same_v<Direction, Backward>;
  Job job{problem.shape,
          uint8_t(element_bytes(problem.dtype)),
          backward,
          problem.reduces(),
          problem.maps(),
          problem.gates != nullptr,
          0};
  job.side_bytes = backward && problem.gates ? gate_word_bytes : problem.residual ? pack_bytes : 0;
  job.irregular = problem.mask || !is_aligned(problem);
  return job;
}

// Planning takes longer than a small layer does. The GIL guards the cache.
Plan plan_for(const Job& job, int device) {
  constexpr size_t most_remembered = 4096;
  const struct {
    Job job;
    Overrides forced;
    int device;
    const Limits* limits;  // the emulator's one device has several
  } question{job, overrides, device, &require_kernels(device)};
  static_assert(std::has_unique_object_representations_v<decltype(question)>, "it has padding");
  std::array<uint64_t, sizeof question / sizeof(uint64_t)> key;
  std::memcpy(key.data(), &question, sizeof question);
  static std::map<decltype(key), Plan> remembered;
  if (const auto found = remembered.find(key); found != remembered.end()) return found->second;
  const Plan plan = make_plan(job, *question.limits, overrides);
  if (remembered.size() >= most_remembered) remembered.clear();
  return remembered[key] = plan;
}

template <class Use>
auto with_dtype(DType dtype, Use use) {
  switch (dtype) {
    case DType::f64: return use(std::integral_constant<DType, DType::f64>{});
    case DType::f32: return use(std::integral_constant<DType, DType::f32>{});
    case DType::f16: return use(std::integral_constant<DType, DType::f16>{});
    default: return use(std::integral_constant<DType, DType::bf16>{});
  }
}

bool is_mish(const Problem& problem) {
  return host::Listed(problem.activation.kind) == host::Listed::mish;
}

Variant simplest_variant(const Forward& problem) {
  if (problem.adds_last || is_mish(problem)) return Variant::further;
  if (problem.gates && !problem.residual) return Variant::general;
  if (problem.activation.kind == ActivationKind::relu)
    return problem.residual ? Variant::add_relu : Variant::relu;
  const bool plain = problem.activation.kind == ActivationKind::identity && !problem.residual;
  return plain ? Variant::plain : Variant::general;
}

Variant simplest_variant(const Backward& problem) {
  const ActivationKind kind = problem.activation.kind;
  if (is_mish(problem)) return Variant::mish;
  if (!problem.batch_stats || !problem.grad_x || problem.residual) return Variant::general;
  if (problem.gates && problem.grad_residual) return Variant::add_relu;
  if (problem.gates || problem.grad_residual) return Variant::general;
  return kind == ActivationKind::identity ? Variant::plain
         : kind == ActivationKind::relu   ? Variant::relu
                                          : Variant::general;
}

template <class Direction>
Kernel<Direction> choose_kernel(const Direction& problem, const Plan& plan) {
  const Variant variant = problem.negative_slope.data ? Variant::prelu : simplest_variant(problem);
  return with_dtype(problem.dtype, [&](auto dtype) {
    return find_kernel<Direction, dtype.value>(variant, plan.checked);
  });
}

template <class Direction>
bool start(const Direction& problem, const Job& job, Launch launch, const Context& context) {
  const Plan& plan = launch.plan;
  work_out(launch, job, is_aligned(problem));
  const Grid grid{plan.teams * plan.team, plan.threads, plan.memory.bytes, plan.schedule,
                  plan.team};
  const bool started = launch_kernel(choose_kernel(problem, plan),
                                     Arguments<Direction>{launch, problem}, grid, context);
  report(launch, job, started);
  return started;
}

// The kernel's blocks read the counter at different times, while one of them adds to it.
const int64_t* counter_to_copy(const Forward& problem) {
  return problem.reads_counter() ? problem.counter : nullptr;
}
const int64_t* counter_to_copy(const Backward&) { return nullptr; }

template <class Direction>
bool execute(const Direction& problem, const Job& job, const Plan& plan, Context& context) {
  Launch launch{};
  launch.plan = plan;
  launch.phases.reduces = job.reduces;
  launch.phases.publishes = plan.schedule != Schedule::block;
  launch.phases.collects = launch.phases.publishes || problem.stage == Stage::apply;
  launch.phases.finalizes = true;
  launch.phases.maps = job.maps;
  launch.exchange.parts = problem.stage == Stage::apply ? problem.ranks : plan.team;

  const int64_t* counter = counter_to_copy(problem);
  const int64_t counter_bytes = counter ? 32 : 0;
  const int64_t mailbox_bytes = plan.schedule >= Schedule::grid
                                    ? (plan.team + 1) * job.shape.channels * job.partial_bytes()
                                    : 0;
  if (counter || mailbox_bytes) {
    char* const workspace = static_cast<char*>(context.workspace(counter_bytes + mailbox_bytes));
    launch.batches_before = reinterpret_cast<const int64_t*>(workspace);
    launch.exchange.mailboxes = workspace + counter_bytes;
    if (counter) copy_on_device(workspace, counter, sizeof *counter, context);
  }
  if (plan.schedule != Schedule::stream) return start(problem, job, launch, context);

  Launch first = launch, second = launch;
  first.phases.collects = first.phases.finalizes = first.phases.maps = false;
  second.phases.reduces = second.phases.publishes = false;
  if (!job.maps) second.plan.team = 1;
  return start(problem, job, first, context) && start(problem, job, second, context);
}

template <class Direction>
void plan_and_execute(const Direction& problem, Context& context) {
  if (!has_aligned_outputs(problem)) throw std::runtime_error("an output is misaligned");
  Job job = make_job(problem);
  if (job.backward && !job.reduces && !job.maps && problem.stage == Stage::whole) return;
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

void run(const Transposition& problem, Context& context) {
  const int64_t across = divide_up(problem.shape.inner, tile_side);
  const int64_t down = divide_up(problem.shape.channels, tile_side);
  const Grid grid{uint32_t(problem.shape.outer * down * across), tile_threads,
                  tile_side * tile_pitch(problem.dtype) * element_bytes(problem.dtype),
                  Schedule::block, 1};
  launch_kernel(
      with_dtype(problem.dtype, [](auto dtype) { return find_transposer<dtype.value>(); }),
      Tiles{problem, Divisor::of(across), Divisor::of(down)}, grid, context);
}

void run(const Pooling& problem, Context& context) {
  if (problem.shape.elements() >> 31) throw std::invalid_argument("the pool's input is too large");
  const int per_pack = pack_bytes / element_bytes(problem.dtype);
  const bool packs = problem.dtype != DType::f64 && problem.depth % per_pack == 0 &&
                     start_on_packs(problem.from, problem.to, problem.taps);
  const int lanes = packs ? per_pack : 1;
  const int64_t down = problem.backward ? problem.cells_down() : problem.pooled_height;
  const int64_t across = problem.backward ? problem.cells_across() : problem.pooled_width;
  const int64_t deep = problem.depth / lanes, items = problem.images * down * across * deep;
  const PoolLaunch launch{problem,           uint32_t(items),
                          Divisor::of(down), Divisor::of(across),
                          Divisor::of(deep), Divisor::of(problem.shape.channels)};
  const PoolKernel kernel = with_dtype(
      problem.dtype, [&](auto dtype) { return find_pool_kernel<dtype.value>(problem, lanes); });
  const Grid grid{uint32_t(divide_up(items, pool_threads)), pool_threads, 0, Schedule::block, 1};
  launch_kernel(kernel, launch, grid, context);
}

void run(const Forward& problem, Context& context) { plan_and_execute(problem, context); }
void run(const Backward& problem, Context& context) { plan_and_execute(problem, context); }

}  // namespace bnext::cuda
