// How a problem is cut into work. Pure functions of the shape, with no instruction set in them.
#pragma once

#include <cstdint>

#include "problem.h"

namespace bnext::cpu {

// The most elements that any build handles in one step. Cuts within a row are multiples of it.
inline constexpr int64_t widest_pack = 32;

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
  bool planar;
  int64_t rows;
  int64_t width;     // planar: elements in a segment. Otherwise: columns
  int64_t segments;  // per plane
  int64_t fold;
  int64_t band;    // rows that a kernel call takes together
  int64_t blocks;  // ranges of rows that are summed apart, and then added in order

  // Gates take one bit per element, and each plane or row starts a new byte.
  constexpr int64_t gate_pitch() const { return round_up(planar ? shape.inner : width, 8); }
  constexpr int64_t gate_bytes() const {
    return (planar ? shape.outer * shape.channels : rows) * gate_pitch() / 8;
  }
  constexpr int64_t columns_per_channel() const { return fold * shape.inner; }
};

Layout make_layout(const Shape& shape, bool masked);

// Channels are walked in groups. `by_channel` gives each worker its own channels, and it finishes a
// group while that is in cache. Otherwise the workers share out (block, group) pairs, and meet
// between the passes.
struct Plan {
  Layout layout;
  int threads;  // the size of the pool
  int workers;  // how many of them have work
  bool by_channel;
  int64_t blocks;  // the layout's, if there is anything to sum
  int64_t group;   // the most channels in a group
  int64_t unit;    // groups start at multiples of this

  // Calls use(channels, blocks) for each piece of one worker's share, first to last or last to
  // first.
  template <class Use>
  __attribute__((always_inline)) void for_each_piece(int worker, bool reversed, Use&& use) const {
    const Range all{0, layout.shape.channels};
    const Range channels = by_channel ? all.part(worker, workers, unit) : all;
    const int64_t groups = ceil_div(channels.size(), group);
    const Range items =
        by_channel ? Range{0, groups} : Range{0, groups * blocks}.part(worker, workers);
    for (int64_t i = 0; i < items.size(); ++i) {
      const int64_t item = reversed ? items.end - 1 - i : items.begin + i;
      const int64_t block = item / groups;
      use(channels.part(item % groups, groups, unit),
          by_channel ? Range{0, blocks} : Range{block, block + 1});
    }
  }

  constexpr Range rows_of(int64_t block) const { return Range{0, layout.rows}.part(block, blocks); }
};

// `sums` says whether the call has a reducing pass.
Plan make_plan(const Layout& layout, DType dtype, bool sums, int threads);

}  // namespace bnext::cpu
