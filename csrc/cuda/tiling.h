// How a tensor is cut into slabs of channels, and each slab into rows of 16-byte packs.
#pragma once

#include "problem.h"

namespace bnext::cuda {

inline constexpr int pack_bytes = 16;

constexpr int64_t divide_up(int64_t value, int64_t by) { return (value + by - 1) / by; }
constexpr int64_t round_up(int64_t value, int64_t to) { return divide_up(value, to) * to; }

// A slab is `rows` runs of memory, `pitch` elements apart. A run is covered by `width` aligned
// packs, and the packs of a slab, row after row, are its items. Threads take items in turn.
//
// Each lane of a thread must stay in one channel. With one channel per slab any thread count does
// that; otherwise the count is a multiple of `period`.
struct Tiling {
  int slab_channels;
  int64_t slabs;
  // Outer indices per row. Over 1 only in a slab of all channels, to make a row whole packs.
  int fold;
  int64_t rows, pitch, width;
  int period;
  bool ragged;  // some packs reach outside their run

  constexpr int64_t items() const { return rows * width; }
};

// As near to `wanted_channels` per slab as blocks of `max_threads` allow.
Tiling make_tiling(const Shape& shape, int element_bytes, int64_t wanted_channels, int max_threads);

}  // namespace bnext::cuda
