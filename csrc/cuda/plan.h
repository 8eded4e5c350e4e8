// Chooses how a call runs, from its shape and the device's limits. Pure host code.
#pragma once

#include <optional>

#include "cuda/tiling.h"

namespace bnext::cuda {

struct Limits {
  int sm_count;
  int shared_per_sm, shared_per_block;  // bytes
  int l2_bytes;
  int max_cluster;   // blocks; 1 without clusters
  bool cooperative;  // a grid may span the device and synchronise
  int max_threads;   // per block, and per SM: the kernels may use 128 registers
};

inline constexpr int max_block_threads = 512;
// A pack has one byte of gates, fetched as part of the smallest asynchronous copy.
inline constexpr int gate_word_bytes = 4;

// A team of blocks shares a slab. The schedule says how its members exchange their partials.
enum class Schedule : uint8_t {
  block,    // no exchange: a team of one, or nothing to reduce
  cluster,  // a thread block cluster
  grid,     // a cooperative launch, whose teams go from slab to slab in step
  stream,   // two launches, so the second reads its input again
};
inline constexpr const char* schedule_names[] = {"block", "cluster", "grid", "stream"};

struct Job {
  Shape shape;
  int element_bytes;
  bool backward;
  bool reduces, maps;
  bool gated;                        // the order of the gates follows the tiling
  int side_bytes;                    // per pack, of the residual or the gates
  Schedule widest = Schedule::grid;  // the widest barrier that may be used
};

// The job whose tiling all gated jobs share.
constexpr Job gated_backward(const Shape& shape, int element_bytes) {
  return {shape, element_bytes, true, true, true, true, gate_word_bytes};
}

// Each thread keeps its packs in a ring in shared memory. A slot holds one pack of x, and in
// backward one of the gradient. These many slots are being loaded while the thread works.
constexpr int streams(bool backward) { return backward ? 2 : 1; }
constexpr int reduce_depth(bool backward) { return backward ? 4 : 8; }
inline constexpr int map_depth = 4;

struct Plan {
  Tiling tiling;
  Schedule schedule;
  int team;       // blocks per slab
  int64_t teams;  // slabs in progress
  int threads;    // per block
  int slots;      // per thread; what does not fit is read twice
  int lookahead;  // steps of the next slab to fetch into L2 while a grid waits at its barrier
  int scratch_bytes, shared_bytes;
  int blocks_per_sm;
  bool passing_stores;  // the output leaves L2 first, to spare what will be read again

  constexpr int active_threads() const { return threads / tiling.period * tiling.period; }
  constexpr int64_t steps() const {
    return divide_up(tiling.items(), int64_t(team) * active_threads());
  }
};

// For tests and tuning. Values are clamped to what the device can run.
struct Overrides {
  std::optional<Schedule> schedule;
  int slab_channels = 0, team = 0, threads = 0, slots = 0, lookahead = -1, passing_stores = -1;
};
extern Overrides overrides;

// The cheapest by estimate_cost. All gated jobs of one shape and dtype get the same tiling.
// Throws std::length_error for a slab of over 2^31 packs.
Plan make_plan(const Job& job, const Limits& limits, const Overrides& forced);

// Only its order among the plans of one job means anything.
double estimate_cost(const Job& job, const Limits& limits, const Plan& plan);

}  // namespace bnext::cuda
