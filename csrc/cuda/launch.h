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
    return {value, uint32_t((((uint64_t(1) << shift) - value) << 32) / value + 1), shift};
  }
  constexpr uint32_t quotient(uint32_t n) const {
    return (uint32_t(uint64_t(n) * multiplier >> 32) + n) >> shift;
  }
  constexpr uint32_t remainder(uint32_t n) const { return n - quotient(n) * value; }
};

// Every schedule is a choice among the phases of one kernel: reduce, publish, wait, collect,
// finalize, map.
struct Launch {
  Plan plan;
  bool reduces, finalizes, maps;
  void* publishes;       // optional: a partial per member and channel
  const void* collects;  // optional: those of `parts` members, or the ranks' table
  int parts;
  const int64_t* batches_before;  // a copy of the counter, which the kernel changes

  bool aligned;  // every element tensor starts on a pack
  int side_bytes;
  int kept_slots, shared_slots;  // of the ring; the second is a power of two
  int active_threads;
  uint32_t row_gap;  // packs between a row's end and the next row, unless ragged
  uint32_t rounds;   // slabs per team
  Divisor by_width, by_slab_channels, by_team, by_stride;
  Divisor by_inner;  // of no meaning with one channel per slab
};

template <class Direction>
struct Arguments {
  Direction problem;
  Launch launch;
};

template <class Direction>
using Kernel = void (*)(Arguments<Direction>);

enum class Variant : uint8_t {
  plain,    // no activation
  clamp,    // relu and relu6
  general,  // any activation
  checked,  // any activation, with a predicate per lane: masks, ragged packs, misaligned pointers,
            // and tensors whose packs cannot be numbered in 32 bits
};

// Defined in instances.cu, which is compiled once per dtype.
template <class Direction, DType dtype>
Kernel<Direction> find_kernel(Variant variant);

}  // namespace bnext::cuda
