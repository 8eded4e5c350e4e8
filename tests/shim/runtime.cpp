// Takes the place of csrc/cuda/runtime.cpp, and of the CPU back end, which is never reached.
#include "cuda/runtime.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "cpu/backend.h"
#include "cuda/cards.h"
#include "cuda/pool_launch.h"
#include "fibres.h"

namespace bnext::cuda {
namespace {

// Small enough that tests of a few thousand elements overflow the ring and take several rounds.
constexpr Limits miniature{4, 23 << 10, 22 << 10, 64 << 10, 4, true, 64};

// Tests set these through the C functions below.
const Limits* card = &miniature;
bool refuses_teams = false;
std::string launch_log;
std::multimap<int, std::string> omitted;  // line and file

// The driver's rules, which are written here apart from the planner's.
bool fits(const Grid& grid) {
  const int reserved = card->shared_per_sm - card->shared_per_block;
  const int per_sm = std::min<int>(
      card->max_threads / grid.threads,
      card->shared_per_sm / (round_up(grid.shared_bytes, reserved ? 128 : 256) + reserved));
  if (grid.schedule == Schedule::cluster) return per_sm && grid.team <= card->max_cluster;
  if (grid.schedule == Schedule::grid) return int64_t(grid.blocks) <= per_sm * card->sm_count;
  return per_sm;
}

// Torch's deterministic mode fills new memory with the very bits of an empty mailbox.
template <class Direction>
void soil_mailboxes(const Arguments<Direction>& arguments) {
  const Launch& launch = arguments.launch;
  std::memset(launch.exchange.mailboxes, 0x41,
              (launch.exchange.parts + 1) * arguments.problem.shape.channels * 16);
}
void soil_mailboxes(const Tiles&) {}
void soil_mailboxes(const PoolLaunch&) {}

}  // namespace

std::vector<std::string> architectures() { return {"emulated"}; }
bool is_emulated() { return true; }
int current_device() { return 0; }
const Limits& require_kernels(int) { return *card; }

template <class Argument>
bool launch_kernel(void (*kernel)(Argument), const Argument& argument, const Grid& grid,
                   const Context&) {
  // These kernels' blocks are the same on every card, and larger than the miniature's.
  constexpr bool fixed = std::is_same_v<Argument, Tiles> || std::is_same_v<Argument, PoolLaunch>;
  if (!(fixed && card == &miniature) && !fits(grid))
    throw std::logic_error("the plan does not fit the device");
  shim::Grid fibres{grid.blocks, grid.threads, grid.shared_bytes, shim::Scope::block, 1};
  if (grid.schedule == Schedule::cluster) {
    fibres.widest_barrier = shim::Scope::cluster;
    fibres.blocks_together = grid.team;
  } else if (grid.schedule == Schedule::grid) {
    fibres.widest_barrier = shim::Scope::grid;
    fibres.blocks_together = grid.blocks;
    soil_mailboxes(argument);
  }
  const bool refused = refuses_teams && fibres.widest_barrier != shim::Scope::block;
  if (card != &miniature) {
    launch_log += std::string(schedule_names[int(grid.schedule)]) + " " +
                  std::to_string(grid.blocks) + " " + std::to_string(grid.threads) + " " +
                  std::to_string(grid.shared_bytes) + " " + std::to_string(refused) + "\n";
  }
  if (!refused) shim::run(fibres, [&] { kernel(argument); });
  return !refused;
}

template bool launch_kernel(Kernel<Forward>, const Arguments<Forward>&, const Grid&,
                            const Context&);
template bool launch_kernel(Kernel<Backward>, const Arguments<Backward>&, const Grid&,
                            const Context&);
template bool launch_kernel(PoolKernel, const PoolLaunch&, const Grid&, const Context&);
template bool launch_kernel(Transposer, const Tiles&, const Grid&, const Context&);

void copy_on_device(void* to, const void* from, int64_t bytes, const Context&) {
  std::memcpy(to, from, bytes);
}

// tests/emulator.py calls these through ctypes, and describes them.
#pragma GCC visibility push(default)
extern "C" {

bool emulate_card(const char* name, int sm_count, bool refuses) {
  // Plans are remembered by the address of their limits.
  static std::map<std::pair<const Limits*, int>, Limits> scaled;
  const Limits* const real = name ? find_card(name) : nullptr;
  card = &miniature;
  refuses_teams = refuses;
  launch_log.clear();
  if (!real) return false;
  Limits limits = *real;
  if (sm_count) {
    limits.sm_count = sm_count;
    limits.l2_bytes = real->l2_bytes / real->sm_count * sm_count;
    limits.max_cluster = std::min(real->max_cluster, sm_count);
  }
  card = &(scaled[{real, sm_count}] = limits);
  return true;
}

const char* emulated_launches() { return launch_log.c_str(); }

void omit_line(const char* file, int line) { omitted.emplace(line, file); }
void restore_lines() { omitted.clear(); }

}  // extern "C"
#pragma GCC visibility pop

}  // namespace bnext::cuda

bool bnext::shim::is_omitted(const char* file, int line) {
  const auto [first, last] = cuda::omitted.equal_range(line);
  return std::any_of(first, last,
                     [&](const auto& each) { return std::strstr(file, each.second.c_str()); });
}

namespace bnext::cpu {

[[noreturn]] static void absent() {
  throw std::logic_error("the emulated module has no CPU kernels");
}

void run(const Forward&, int) { absent(); }
void run(const Backward&, int) { absent(); }
void run(const Pooling&, int) { absent(); }
void run(const Transposition&, int) { absent(); }
int64_t gate_bytes(const Shape&, DType) { absent(); }
std::vector<std::string> instruction_sets() { return {}; }
std::string instruction_set() { absent(); }
void use_instruction_set(const std::string&) { absent(); }

}  // namespace bnext::cpu
