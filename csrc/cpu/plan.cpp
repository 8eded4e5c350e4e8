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
// A worker's share of an output, from which writing past the cache is faster.
#define streaming_bytes KNOB(STREAM, 4 << 20)
// Costs, as the time of so many elements or bytes: two barriers and the sums that cross between
// cores; each column's coefficients; and a jump to another part of memory.
#define meeting KNOB(MEETING, 32768)
#define setup_per_column KNOB(SETUP, 4)
#define restart_bytes KNOB(RESTART, 256)
// Shorter contiguous reads defeat the hardware prefetcher.
#define shortest_read KNOB(READ, 4096)

int64_t power_of_two_below(int64_t limit) {
  int64_t power = 1;
  while (2 * power <= limit) power *= 2;
  return power;
}

// Short planes waste lanes, but columns need each coefficient repeated, which takes many samples to
// repay. A mask is cheap to read along a plane.
bool walks_planes(const Shape& shape, int64_t bytes, bool masked) {
  const int64_t inner = shape.inner;
  if (inner == 1) return false;
  if (KNOB(PLANE, 0)) return inner >= KNOB(PLANE, 0);
  if (inner < (masked ? 16 : 32)) return inner > 2 * shape.outer;
  if (masked || shape.outer < 16 || inner * bytes % cache_line == 0) return true;
  if (inner < 96) return false;
  // Only whole cache lines can be streamed, and rows may be aligned where planes are not.
  return shape.elements() * bytes < 2 * streaming_bytes ||
         shape.channels * inner * bytes % cache_line != 0 ||
         std::lcm(inner, widest_pack) > most_columns;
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

}  // namespace

Layout make_layout(const Shape& given, DType dtype, bool masked) {
  Shape shape = given;
  if (shape.channels == 1) shape = {1, 1, shape.per_channel()};
  if (shape.per_channel() == 0) shape = {0, shape.channels, 1};

  const int64_t bytes = element_bytes(dtype);
  Layout layout{shape, bytes, walks_planes(shape, bytes, masked), 0, 0, 1, 1, 1, 1};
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
    layout.band = std::max<int64_t>(shape.inner > 1 ? KNOB(PBAND, 8) : KNOB(BAND, 4),
                                    KNOB(TILE, 2048) / round_up(layout.width, widest_pack));
    // The partial sums are 2 rows per block.
    blocks = std::min(layout.rows / (layout.width > 1024 ? 128 : 32), shape.elements() / 16384);
  }
  layout.blocks = power_of_two_below(std::min(blocks, most_blocks));
  return layout;
}

Plan make_plan(const Layout& layout, bool sums, bool smooth, int threads) {
  const Shape& shape = layout.shape;
  const int64_t plane_bytes = shape.inner * layout.element_bytes;
  const int64_t unit = layout.planar     ? 1
                       : layout.fold > 1 ? shape.channels
                                         : widest_pack / std::gcd(shape.inner, widest_pack);
  const int64_t units = ceil_div(shape.channels, unit);
  const int64_t narrowest = round_up(ceil_div(shortest_read, plane_bytes), unit);
  const int64_t effort = (smooth ? 4 : 1) * (layout.element_bytes == 8 ? 2 : 1);
  const int workers =
      int(std::clamp<int64_t>(effort * shape.elements() / elements_per_worker, 1, threads));
  const int64_t blocks = sums ? layout.blocks : std::max<int64_t>(layout.rows, 1);
  Plan plan{layout, threads, 1, 1, blocks, 0, unit, false};

  // The busiest worker's time, in elements.
  const auto cost = [&](int64_t channel_parts, int64_t block_parts) {
    const int64_t channels = std::min(ceil_div(units, channel_parts) * unit, shape.channels);
    const double rows = double(ceil_div(blocks, block_parts)) / double(blocks);
    double time = double(effort * channels * shape.per_channel()) * rows;
    if (channel_parts > 1)
      time += double(restart_bytes / layout.element_bytes * layout.rows / layout.segments) * rows;
    time +=
        double(channels * (layout.planar ? 1 : layout.columns_per_channel()) * setup_per_column);
    // Meeting also forgoes the reuse of cached groups.
    if (sums && block_parts > 1)
      time = time * KNOB(MEET, 110) / 100. + meeting +
             double(8 * block_parts * std::min(shape.channels, widest_pack));
    return time;
  };
  double least = cost(1, 1);
  for (int parts = 1; parts <= std::min<int64_t>(workers, blocks); ++parts) {
    const int channel_parts = int(std::min<int64_t>(workers / parts, units));
    if (const double candidate = cost(channel_parts, parts); candidate < least) {
      least = candidate;
      plan.channel_parts = channel_parts;
      plan.block_parts = parts;
    }
  }
  if (!sums) plan.blocks = plan.block_parts;

  plan.group =
      layout.planar ? most_planes : std::max(unit, most_columns / shape.inner / unit * unit);
  if (sums && plan.block_parts == 1 && layout.rows > 0) {
    const int64_t cached = group_bytes / (shape.outer * plane_bytes) / unit * unit;
    plan.group = std::min(plan.group, std::max(cached, narrowest));
  }
  plan.group = std::min(plan.group, ceil_div(units, plan.channel_parts) * unit);
  plan.streams = layout.is_aligned() && layout.tensor_bytes() >= plan.workers() * streaming_bytes;
  return plan;
}

}  // namespace bnext::cpu
