// The argument of a kernel launch, and the table of kernels.
#pragma once

#include "cuda/plan.h"

namespace bnext::cuda {

// Divides a value below 2^31 by multiplication (Granlund and Montgomery, 1994).
struct Divisor {
  uint32_t value, multiplier, shift;

  static constexpr Divisor of(uint32_t value) {
    uint32_t shift = 0;
    while ((uint64_t(1) << shift) < value) ++shift;
    return {value, uint32_t(divide_up(int64_t(1) << (31 + shift), value)), shift};
  }
  constexpr uint32_t quotient(uint32_t n) const {
    return uint32_t(uint64_t(2 * n) * multiplier >> 32) >> shift;
  }
  constexpr uint32_t remainder(uint32_t n) const { return n - quotient(n) * value; }
};

// Every schedule is a choice among the phases of one kernel, which run in this order.
struct Phases {
  bool reduces;    // sums the block's part of the slab into a partial per channel
  bool publishes;  // offers those partials to the team
  bool collects;   // merges the partials of the team, or of the ranks
  bool finalizes;  // turns each channel's total into coefficients
  bool maps;       // writes the outputs
};

struct Exchange {
  void* mailboxes;  // for each channel, one per member and then one for their total
  int parts;        // the partials to collect per channel: the team's members, or the ranks
};

struct LoanLayout {
  bool covers_data;    // it takes slots that the reduce has used
  bool restores_data;  // and the map will need what they held
};

struct SlabLayout {
  int active_threads;     // of a block; the others have no steps
  uint32_t items, count;  // packs per slab, and slabs
  int steps;              // of the threads that have most
  uint32_t last_items;    // the packs that are left for that last step
  int last_channels;      // of the last slab
  uint32_t last_width;    // the packs of a row that reach into the last slab
  uint64_t spacing;       // elements from a slab's start to the next slab's
  uint32_t row_gap;       // packs between a row's end and the next row, unless ragged
};

struct TensorSize {
  int64_t elements;
  int64_t positions;    // elements per channel, which is the size of a mask
  int64_t whole_packs;  // that can be copied as such: none, if an input is misaligned
};

struct Divisors {
  Divisor width, slab_channels, team;
  Divisor stride;  // the packs that a team takes in one step
  Divisor inner;   // of no meaning with one channel per slab
};

// How a block's threads share the merging of each channel's partials.
struct Merging {
  int entries;      // in the loan, per channel
  int entry_gap;    // the entries of other channels between two planes of one channel
  Divisor helpers;  // per channel: a power of two, or whole warps
  int collectors;   // the helpers that also collect from the team, a power of two
};

struct Launch {
  Plan plan;
  Phases phases;
  Exchange exchange;
  const int64_t* batches_before;  // a copy of the counter, which the kernel changes

  // work_out derives the rest. The host does that once, because a small launch would spend much of
  // its time on every thread doing so.

  // The ring. As a struct of their own, these change the code that nvcc makes for float32.
  int side_bytes;                   // per pack
  int slot_bytes, side_slot_bytes;  // for the whole block
  int kept_slots, turning_slots;    // the second is a power of two

  LoanLayout loan;
  bool lanes_are_channels;  // a pack holds adjacent channels of one position
  SlabLayout slab;
  TensorSize tensor;
  Divisors by;
  Merging merging;
};

void work_out(Launch& launch, const Job& job, bool aligned);

// With BNEXT_PRINT_PLANS=1, describes each different launch once on stderr.
void report(const Launch& launch, const Job& job, bool started);

template <class Direction>
struct Arguments {
  Launch launch;
  Direction problem;
};

template <class Direction>
using Kernel = void (*)(Arguments<Direction>);

// The first three have their options compiled in, so their loops do not branch on them. In backward
// they serve batch statistics only.
enum class Variant : uint8_t {
  plain,  // no activation, and no residual
  relu,
  add_relu,  // in backward, with gates and the residual's gradient
  general,   // any options, and any activation but mish and prelu
  mish,      // backward only. This and the rest take any options too
  further,   // forward only: `general`, with mish and adds_last
  prelu,
};

// A block transposes one square tile.
inline constexpr int tile_side = 64, tile_threads = 256;
// Padded, so that a column spreads over the banks.
constexpr int tile_pitch(DType dtype) { return tile_side + (element_bytes(dtype) == 2 ? 2 : 1); }

struct Tiles {
  Transposition problem;
  Divisor by_across, by_down;
};
using Transposer = void (*)(Tiles);

// Defined in instances.cu, which is compiled once per dtype.
template <class Direction, DType dtype>
Kernel<Direction> find_kernel(Variant variant, bool checked);
template <DType dtype>
Transposer find_transposer();

}  // namespace bnext::cuda
