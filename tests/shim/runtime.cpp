// Takes the place of csrc/cuda/runtime.cpp, and of the CPU back end, which is never reached.
#include "cuda/runtime.h"

#include <cstring>

#include "cpu/backend.h"
#include "fibres.h"

namespace bnext::cuda {

// Small enough that tests of a few thousand elements overflow the ring and take several rounds.
constexpr Limits pretend{4, 18 << 10, 17 << 10, 64 << 10, 4, true, 64};

std::vector<std::string> architectures() { return {"emulated"}; }
bool is_emulated() { return true; }
int current_device() { return 0; }
const Limits& require_kernels(int) { return pretend; }

template <class Direction>
bool launch_kernel(Kernel<Direction> kernel, const Arguments<Direction>& arguments,
                   const Context&) {
  const Plan& plan = arguments.launch.plan;
  shim::Grid grid{plan.teams * plan.team, plan.threads, plan.shared_bytes, shim::Scope::block, 1};
  bool fits = plan.threads <= pretend.max_threads && plan.shared_bytes <= pretend.shared_per_block;
  if (plan.schedule == Schedule::cluster) {
    grid.widest_barrier = shim::Scope::cluster;
    grid.blocks_together = plan.team;
    fits = fits && plan.team <= pretend.max_cluster;
  } else if (plan.schedule == Schedule::grid) {
    grid.widest_barrier = shim::Scope::grid;
    grid.blocks_together = grid.blocks;
    const int per_sm = divide_up(grid.blocks, pretend.sm_count);
    fits = fits && per_sm * plan.threads <= pretend.max_threads &&
           per_sm * plan.shared_bytes <= pretend.shared_per_sm;
  }
  if (!fits) throw std::logic_error("the plan does not fit the device");
  shim::run(grid, [&] { kernel(arguments); });
  return true;
}

template bool launch_kernel(Kernel<Forward>, const Arguments<Forward>&, const Context&);
template bool launch_kernel(Kernel<Backward>, const Arguments<Backward>&, const Context&);

void copy_on_device(void* to, const void* from, int64_t bytes, const Context&) {
  std::memcpy(to, from, bytes);
}

}  // namespace bnext::cuda

namespace bnext::cpu {

[[noreturn]] static void absent() {
  throw std::logic_error("the emulated module has no CPU kernels");
}

void run(const Forward&, int) { absent(); }
void run(const Backward&, int) { absent(); }
void transpose(const void*, void*, int64_t, int64_t, int64_t, DType, int) { absent(); }
int64_t gate_bytes(const Shape&, DType) { absent(); }
std::vector<std::string> instruction_sets() { return {}; }
std::string instruction_set() { absent(); }
void use_instruction_set(const std::string&) { absent(); }

}  // namespace bnext::cpu
