// How a problem is cut into work. Pure functions of the shape, with no instruction set in them.
#pragma once

#include <cstdint>

#include "problem.h"

namespace bnext::cpu {

// The most elements that any build handles in one step. Cuts within a row are multiples of it.
inline constexpr int64_t widest_pack = 32;
inline constexpr int64_t cache_line = 64;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

struct Range {
  int64_t begin, end;

  constexpr int64_t size() const { return end - begin; }

  // One of `parts` near-equal pieces, cut at multiples of `unit` from `begin`.
  constexpr Range part(int64_t index, int64_t parts, int64_t unit = 1) const {
    if (parts == 1) return *this;
    const int64_t units = ceil_div(size(), unit);
    const int64_t first = begin + units * index / parts * unit;
    const int64_t last = begin + units * (index + 1) / parts * unit;
    return {first < end ? first : end, last < end ? last : end};
  }
};

// A tensor is walked as rows, in one of two ways.
//
// Planar: a vector's lanes run along one channel's plane. A row is one segment of every plane of
// one sample. Otherwise the tensor is a matrix whose every column belongs to one channel, and the
// lanes are columns. A row is then `fold` samples side by side; the last may hold fewer.
//
// The layout fixes the order of every sum and of the gate bits, so the thread count has no part in
// it. Nor can a channel's result depend on which other channels are walked with it.
struct Layout {
  Shape shape;
  int64_t element_bytes;
  int64_t streaming_bytes;  // a worker's share of a call's tensors, from which to bypass the cache
  bool planar;
  int64_t rows = 0;
  int64_t width = 0;     // planar: elements in a segment. Otherwise: columns
  int64_t segments = 1;  // per plane
  int64_t fold = 1;
  int64_t band = 1;          // rows that a kernel call takes together
  int64_t blocks = 1;        // ranges of rows that are summed apart, and then added as a tree
  int64_t unit = 1;          // channels are split only at multiples of this, which start a pack
  int64_t widest_group = 0;  // the most channels that are walked together

  // Gates take one bit per element, and each plane or row starts a new byte.
  constexpr int64_t gate_pitch() const { return round_up(planar ? shape.inner : width, 8); }
  constexpr int64_t gate_bytes() const {
    return (planar ? shape.outer * shape.channels : rows) * gate_pitch() / 8;
  }
  constexpr int64_t tensor_bytes() const { return shape.elements() * element_bytes; }
  // Whether every plane or row starts a cache line, if the tensor does.
  constexpr bool is_aligned() const {
    return (planar ? shape.inner : width) * element_bytes % cache_line == 0;
  }
  constexpr int64_t columns_per_channel() const { return fold * shape.inner; }
};

// `only_maps` is for a call that reads x once, writes y and touches no other element tensor.
Layout make_layout(const Shape& shape, DType dtype, bool only_maps = false);

// The workers form a grid: each has one part of the channels and one part of the blocks, and walks
// its channels in groups. With one part of blocks, a worker finishes each group while that is in
// cache, and waits for nobody. Otherwise the workers meet between the passes.
struct Plan {
  Layout layout;
  int threads;  // the size of the pool
  int channel_parts, block_parts;
  int64_t blocks;  // the layout's, if there is anything to sum
  int64_t group;   // the most channels in a group
  bool streams;    // whether outputs are too large to be worth keeping in cache

  constexpr int workers() const { return channel_parts * block_parts; }
  constexpr Range channels_of(int worker) const {
    return Range{0, layout.shape.channels}.part(worker % channel_parts, channel_parts, layout.unit);
  }
  constexpr Range blocks_of(int worker) const {
    return Range{0, blocks}.part(worker / channel_parts, block_parts);
  }
  constexpr Range rows_of(Range range) const {
    return {layout.rows * range.begin / blocks, layout.rows * range.end / blocks};
  }
  // Whether one worker has all of these blocks.
  constexpr bool is_undivided(Range range) const {
    const auto owner = [&](int64_t block) { return ((block + 1) * block_parts - 1) / blocks; };
    return owner(range.begin) == owner(range.end - 1);
  }

  template <class Use>
  __attribute__((always_inline)) void for_each_group(int worker, Use&& use) const {
    const Range channels = channels_of(worker);
    const int64_t groups = ceil_div(channels.size(), group);
    for (int64_t i = 0; i < groups; ++i) use(channels.part(i, groups, layout.unit));
  }
};

// What the planner needs to know of a call, besides its layout.
struct Load {
  bool sums;    // there is a reducing pass
  bool smooth;  // the activation takes an exponential
  int tensors;  // how many element tensors are read or written
};

Plan make_plan(const Layout& layout, const Load& load, int threads);

}  // namespace bnext::cpu
