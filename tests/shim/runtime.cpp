// Takes the place of csrc/cuda/runtime.cpp, and of the CPU back end, which is never reached.
#include "cuda/runtime.h"

#include <cstring>

#include "cpu/backend.h"
#include "fibres.h"

namespace bnext::cuda {

// Small enough that tests of a few thousand elements overflow the ring and take several rounds.
constexpr Limits pretend{4, 23 << 10, 22 << 10, 64 << 10, 4, true, 64};

std::vector<std::string> architectures() { return {"emulated"}; }
bool is_emulated() { return true; }
int current_device() { return 0; }
const Limits& require_kernels(int) { return pretend; }

// Torch's deterministic mode fills new memory with the very bits of an empty mailbox.
template <class Direction>
static void soil_mailboxes(const Arguments<Direction>& arguments) {
  const Launch& launch = arguments.launch;
  std::memset(launch.mailboxes, 0x41, (launch.parts + 1) * arguments.problem.shape.channels * 16);
}
static void soil_mailboxes(const Tiles&) {}

template <class Argument>
bool launch_kernel(void (*kernel)(Argument), const Argument& argument, const Grid& grid,
                   const Context&) {
  shim::Grid fibres{grid.blocks, grid.threads, grid.shared_bytes, shim::Scope::block, 1};
  bool fits = std::is_same_v<Argument, Tiles> || (grid.threads <= pretend.max_threads &&
                                                  grid.shared_bytes <= pretend.shared_per_block);
  if (grid.schedule == Schedule::cluster) {
    fibres.widest_barrier = shim::Scope::cluster;
    fibres.blocks_together = grid.team;
    fits = fits && grid.team <= pretend.max_cluster;
  } else if (grid.schedule == Schedule::grid) {
    fibres.widest_barrier = shim::Scope::grid;
    fibres.blocks_together = grid.blocks;
    const int per_sm = divide_up(grid.blocks, pretend.sm_count);
    fits = fits && per_sm * grid.threads <= pretend.max_threads &&
           per_sm * grid.shared_bytes <= pretend.shared_per_sm;
    soil_mailboxes(argument);
  }
  if (!fits) throw std::logic_error("the plan does not fit the device");
  shim::run(fibres, [&] { kernel(argument); });
  return true;
}

template bool launch_kernel(Kernel<Forward>, const Arguments<Forward>&, const Grid&,
                            const Context&);
template bool launch_kernel(Kernel<Backward>, const Arguments<Backward>&, const Grid&,
                            const Context&);
template bool launch_kernel(Transposer, const Tiles&, const Grid&, const Context&);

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
void run(const Transposition&, int) { absent(); }
int64_t gate_bytes(const Shape&, DType) { absent(); }
std::vector<std::string> instruction_sets() { return {}; }
std::string instruction_set() { absent(); }
void use_instruction_set(const std::string&) { absent(); }

}  // namespace bnext::cpu
