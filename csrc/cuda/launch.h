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

// Every schedule is a choice among the phases of one kernel.
struct Launch {
  Plan plan;
  bool reduces, publishes, collects, finalizes, maps;
  void* mailboxes;                // a partial per channel and member, and one for their total
  int parts;                      // to collect: the team's members, or the ranks
  const int64_t* batches_before;  // a copy of the counter, which the kernel changes

  // The rest follows from those. The host works it out, since a small launch takes as long as its
  // instructions do.
  int side_bytes;                   // per pack
  int slot_bytes, side_slot_bytes;  // for the whole block
  int kept_slots, turning_slots;    // of the ring; the second is a power of two
  bool lends_data;                  // the loan covers slots that are in use
  bool keeps_data;                  // and the map will need them
  bool lanes_are_channels;          // a pack holds adjacent channels of one position

  int active_threads;
  uint32_t items, slabs;
  int steps;                    // of the threads that have most
  uint32_t last_items;          // in that last step
  int last_channels;            // of the last slab
  uint32_t last_width;          // the packs of a row that reach into it
  uint64_t slab_elements;       // from a slab's start to the next
  uint32_t row_gap;             // packs between a row's end and the next row, unless ragged
  int64_t elements, positions;  // of the tensor, and of its mask
  int64_t whole_packs;          // that can be copied as such: none, if an input is misaligned
  Divisor by_width, by_slab_channels, by_team, by_stride;
  Divisor by_inner;  // of no meaning with one channel per slab

  int entries, entry_gap;  // per channel, and from the end of its plane to its next
  Divisor by_helpers;      // adjacent threads per channel: a power of two, or whole warps
  int collectors;          // those of them that collect, a power of two
};

void work_out(Launch& launch, const Job& job, bool aligned);

template <class Direction>
struct Arguments {
  Launch launch;
  Direction problem;
};

template <class Direction>
using Kernel = void (*)(Arguments<Direction>);

// The first three test for no option at each step. In backward they serve batch statistics only.
enum class Variant : uint8_t {
  plain,  // no activation, and no residual
  relu,
  add_relu,  // in backward, with gates and the residual's gradient
  general,   // any activation and options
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
