// Chooses how a call runs, from its shape and the device's limits. Pure host code.
#pragma once

#include "cuda/tiling.h"

namespace bnext::cuda {

struct Limits {
  int sm_count;
  int shared_per_sm, shared_per_block;  // bytes
  int l2_bytes;
  int max_cluster;            // blocks; 1 without clusters
  bool cooperative;           // a grid may span the device and synchronise
  int max_threads;            // per block, and per SM: the kernels may use 128 registers
  bool starts_early = false;  // a launch may overlap the end of the stream's previous kernel
};

inline constexpr int warp_threads = 32, max_block_threads = 512;
// A pack has one byte of gates, but the smallest asynchronous copy takes this many.
inline constexpr int gate_word_bytes = 4;

// A team of blocks shares a slab. The schedule says how its members exchange their partials.
enum class Schedule : uint8_t {
  block,    // no exchange: a team of one, or nothing to reduce
  cluster,  // a thread block cluster
  grid,     // a cooperative launch
  stream,   // two launches, so the second reads its input again
};
inline constexpr const char* schedule_names[] = {"block", "cluster", "grid", "stream"};

struct Job {
  Shape shape;
  uint8_t element_bytes;
  bool backward;
  bool reduces, maps;
  bool gated;                        // the order of the gates follows the tiling
  uint8_t side_bytes;                // per pack, of the residual or the gates
  bool irregular = false;            // it has a mask, or a misaligned input
  Schedule widest = Schedule::grid;  // no cluster or grid beyond this; stream is always allowed

  // The size of the type that the kernels compute in.
  constexpr int real_bytes() const { return element_bytes < 4 ? 4 : element_bytes; }
  // The room for a partial of either direction, which is a whole number of packs.
  constexpr int partial_bytes() const { return forward_partial_rows * real_bytes(); }
};

// The gates lie in the tiling's order, so forward and backward must agree on it. Both take the
// tiling that is best for this job.
constexpr Job gated_backward(const Shape& shape, uint8_t element_bytes) {
  return {shape, element_bytes, true, true, true, true, gate_word_bytes};
}

// The packs in one slot of a thread's ring: one of x, and in backward one of the gradient.
constexpr int streams(bool backward) { return backward ? 2 : 1; }
// The slots that are being loaded while the thread works.
constexpr int ring_depth(bool backward) { return backward ? 4 : 8; }
// Takes ring_depth's place while a forward maps with a residual, which loads two packs per step.
inline constexpr int side_depth = 4;
// A thread sums this many steps about one pivot before it merges them into its total.
inline constexpr int steps_per_run = 32;
// A thread loads this many of its team's partials together.
inline constexpr int parts_at_once = 5;
// Where a channel's cell starts in the channel table, in Reals. A gap after every 8 cells spreads
// them over the banks of shared memory.
constexpr uint32_t table_offset(uint32_t channel) { return channel * stats_rows + channel / 8; }

// Offsets in a block's shared memory, which starts with the ring.
struct SharedMemory {
  int loan;  // the end of the ring
  int side, warps, outbox, table, lanes;
  int bytes;
};

struct Plan {
  Tiling tiling;
  Schedule schedule;
  // A predicate per lane: for masks, ragged packs, misaligned inputs, and tensors whose packs
  // cannot be numbered in 32 bits.
  bool checked;
  bool relays;          // one warp of a grid's team merges a channel for all its members
  bool passing_stores;  // L2 evicts the output first, to keep what will be read again
  int team;             // blocks per slab
  uint32_t teams;       // with fewer than there are slabs, each takes several in turn
  int threads;          // per block
  int slots;            // per thread; what does not fit is read twice
  int refill;           // steps of the next slab that the map starts to load
  int lookahead;        // further steps of it to fetch into L2 before the map
  int blocks_per_sm;
  SharedMemory memory;

  constexpr int active_threads() const { return threads / tiling.period * tiling.period; }
  constexpr int64_t steps() const {
    return divide_up(tiling.items(), int64_t(team) * active_threads());
  }
  constexpr int64_t rounds() const { return divide_up(tiling.slabs, teams); }
  // The slots that each hold one step from the reduce to the map.
  constexpr int kept_slots(bool backward) const {
    return steps() <= slots ? steps() : slots - ring_depth(backward);
  }
};

// For tests and tuning; -1 leaves the choice to the planner. Values are clamped to what the device
// can run.
struct Overrides {
  int schedule = -1, slab_channels = -1, team = -1, threads = -1, blocks_per_sm = -1, slots = -1;
  int persists = -1, refill = -1, lookahead = -1, relays = -1, passing_stores = -1;
};
extern Overrides overrides;

// The cheapest by cost.h. All gated jobs of one shape and dtype get the same tiling.
// Throws std::length_error for a slab of over 2^31 packs.
Plan make_plan(const Job& job, const Limits& limits, const Overrides& forced);

// How many teams the device holds at once, with this many blocks on each SM.
int64_t teams_that_fit(const Limits& limits, const Plan& plan, int blocks_per_sm);

}  // namespace bnext::cuda
