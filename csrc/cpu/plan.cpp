#include "cpu/plan.h"

#include <algorithm>
#include <numeric>

#include "cpu/knob.h"

namespace bnext::cpu {
namespace {

// Keeps a lane's float32 sum to a few hundred terms.
constexpr int64_t longest_segment = 4096;
// Enough to balance the largest machines; each block costs a partial sum per channel.
constexpr int64_t most_blocks = 256;
// Below this, waking a thread costs more than it saves.
#define elements_per_worker KNOB(PER_WORKER, 16384)
// A group's coefficients and sums stay in the first two cache levels.
#define most_columns KNOB(COLUMNS, 2048)
constexpr int64_t most_planes = 128;
// A group of each of up to four tensors stays in a 1 MB second-level cache between the passes.
#define group_bytes KNOB(GROUP, 128 << 10)
// Shorter contiguous reads defeat the hardware prefetcher.
#define shortest_read KNOB(READ, 4096)

int64_t power_of_two_below(int64_t limit) {
  int64_t power = 1;
  while (2 * power <= limit) power *= 2;
  return power;
}

// Short planes waste lanes, but columns need each coefficient repeated, which takes many samples to
// repay. A mask is cheap to read along a plane.
bool walks_planes(const Shape& shape, bool masked) {
  if (shape.inner == 1) return false;
  return shape.inner >= (masked ? 16 : KNOB(PLANE, 32)) || shape.inner > 2 * shape.outer;
}

// How many samples to put side by side, so that few lanes are idle at the end of a row.
int64_t choose_fold(int64_t width, int64_t samples, bool masked) {
  const int64_t limit = std::min(1024 / width, samples / 16);
  const int64_t exact = widest_pack / std::gcd(width, widest_pack);
  if (exact <= limit && (!masked || width < 128)) return exact;
  int64_t fold = 1;
  while (fold < limit && 8 * round_up(fold * width, widest_pack) > 9 * fold * width) ++fold;
  return fold;
}

// Whether the busiest worker has at most an eighth more than the average.
bool divides_well(int64_t items, int64_t workers) {
  return 8 * ceil_div(items, workers) * workers <= 9 * items;
}

}  // namespace

Layout make_layout(const Shape& given, bool masked) {
  Shape shape = given;
  if (shape.channels == 1) shape = {1, 1, shape.per_channel()};
  if (shape.per_channel() == 0) shape = {0, shape.channels, 1};

  Layout layout{shape, walks_planes(shape, masked), 0, 0, 1, 1, 1, 1};
  int64_t blocks;
  if (layout.planar) {
    layout.segments = ceil_div(shape.inner, longest_segment);
    layout.width = round_up(ceil_div(shape.inner, layout.segments), widest_pack);
    layout.segments = ceil_div(shape.inner, layout.width);
    layout.rows = shape.outer * layout.segments;
    // Many channels divide the work by themselves.
    blocks = std::min({layout.rows, shape.per_channel() / 2048, 2048 / shape.channels});
  } else {
    const int64_t sample = shape.channels * shape.inner;
    layout.fold = choose_fold(sample, shape.outer, masked);
    layout.width = layout.fold * sample;
    layout.rows = ceil_div(shape.outer, layout.fold);
    layout.band =
        std::max<int64_t>(KNOB(BAND, 4), KNOB(TILE, 2048) / round_up(layout.width, widest_pack));
    // The partial sums are 2 rows per block.
    blocks = std::min(layout.rows / (layout.width > 1024 ? 128 : 32), shape.elements() / 16384);
  }
  layout.blocks = power_of_two_below(std::min(blocks, most_blocks));
  return layout;
}

Plan make_plan(const Layout& layout, DType dtype, bool sums, int threads) {
  const Shape& shape = layout.shape;
  const int64_t plane_bytes = shape.inner * element_bytes(dtype);
  const int64_t unit = layout.planar     ? 1
                       : layout.fold > 1 ? shape.channels
                                         : widest_pack / std::gcd(shape.inner, widest_pack);
  const int64_t units = ceil_div(shape.channels, unit);
  const int64_t widest =
      layout.planar ? most_planes : std::max(unit, most_columns / shape.inner / unit * unit);
  const int64_t narrowest = round_up(ceil_div(shortest_read, plane_bytes), unit);
  int64_t workers = std::clamp<int64_t>(shape.elements() / elements_per_worker, 1, threads);

  Plan plan{layout, threads, 1, false, layout.blocks, widest, unit};
  if (!sums) plan.blocks = std::clamp<int64_t>(layout.rows, 1, workers == 1 ? 1 : 8 * workers);

  const bool long_reads = shape.channels / workers >= narrowest;
  const bool rows_divide = divides_well(plan.blocks, workers);
  plan.by_channel = workers == 1 || plan.blocks == 1 ||
                    (divides_well(units, workers) && (!rows_divide || (sums && long_reads)));
  if (KNOB(PHASED, 0) && rows_divide) plan.by_channel = false;
  if (plan.by_channel) {
    workers = std::min(workers, units);
    if (sums && layout.rows > 0) {
      const int64_t cached = group_bytes / (shape.outer * plane_bytes) / unit * unit;
      plan.group = std::min(std::max(cached, narrowest), widest);
    }
  } else {
    const auto items = [&] { return plan.blocks * ceil_div(shape.channels, plan.group); };
    plan.group = std::min(plan.group, units * unit);
    while (plan.group > unit && !divides_well(items(), workers)) plan.group -= unit;
    workers = std::min(workers, items());
  }
  plan.group = std::min(plan.group, units * unit);
  plan.workers = int(workers);
  return plan;
}

}  // namespace bnext::cpu
