#include "cpu/plan.h"

#include <algorithm>
#include <numeric>

namespace bnext::cpu {
namespace {

// Keeps a lane's float32 sum to a few hundred terms.
constexpr int64_t longest_segment = 4096;
// Enough to balance the largest machines.
constexpr int64_t most_blocks = 256;
// A group's coefficients and sums stay in the first two cache levels. Where a band has only a few
// rows to spread their loads over, they stay in the first.
constexpr int64_t most_columns = 2048, most_single_columns = 1024, most_planes = 128;
// A group of each of up to five tensors stays in a 1 MB second-level cache between the passes.
constexpr int64_t group_bytes = 128 << 10;
// Shorter contiguous reads defeat the hardware prefetcher.
constexpr int64_t shortest_read = 4096;
// A worker's share of a call's tensors, from which writing past the cache is faster. A plain map
// has no second read or third tensor for its output to evict, so it gains only from twice that.
constexpr int64_t usual_streaming_bytes = 8 << 20, map_streaming_bytes = 16 << 20;

// Costs, as the time that so many float32 elements take: waking a thread; two barriers and the sums
// that cross between cores; and one column's coefficients.
constexpr int64_t cost_of_worker = 40 << 10, cost_of_meeting = 16 << 10, cost_of_column = 4;

int64_t power_of_two_below(int64_t limit) {
  int64_t power = 1;
  while (2 * power <= limit) power *= 2;
  return power;
}

// Short planes waste lanes, but columns need each coefficient repeated, which takes many samples to
// repay.
bool walks_planes(const Shape& shape, int64_t bytes, int64_t streaming_bytes) {
  const int64_t inner = shape.inner;
  if (inner == 1) return false;
  if (inner < widest_pack) return inner > 2 * shape.outer;
  if (shape.outer < 16 || inner * bytes % cache_line == 0) return true;
  if (inner < 3 * widest_pack) return false;
  // Only whole cache lines can be streamed, and rows may be aligned where planes are not.
  return shape.elements() * bytes < streaming_bytes ||
         shape.channels * inner * bytes % cache_line != 0 ||
         std::lcm(inner, widest_pack) > most_columns;
}

// How many samples to put side by side, so that no lanes, or few, are idle at the end of a row.
int64_t choose_fold(int64_t width, int64_t samples) {
  const int64_t limit = std::min(1024 / width, samples / 16);
  const int64_t exact = widest_pack / std::gcd(width, widest_pack);
  if (exact <= limit) return exact;
  int64_t fold = 1;
  while (fold < limit && 8 * round_up(fold * width, widest_pack) > 9 * fold * width) ++fold;
  return fold;
}

int64_t count_blocks(int64_t wanted) { return power_of_two_below(std::min(wanted, most_blocks)); }

void lay_out_planes(Layout& layout) {
  const Shape& shape = layout.shape;
  layout.width =
      round_up(ceil_div(shape.inner, ceil_div(shape.inner, longest_segment)), widest_pack);
  layout.segments = ceil_div(shape.inner, layout.width);
  layout.rows = shape.outer * layout.segments;
  // Many channels divide the work by themselves.
  layout.blocks =
      count_blocks(std::min({layout.rows, shape.per_channel() / 2048, 2048 / shape.channels}));
  layout.widest_group = std::min(most_planes, shape.channels);
}

void lay_out_columns(Layout& layout) {
  const Shape& shape = layout.shape;
  layout.fold = choose_fold(shape.channels * shape.inner, shape.outer);
  layout.width = layout.fold * shape.channels * shape.inner;
  layout.rows = ceil_div(shape.outer, layout.fold);
  // A band repays a kernel call, and the loading of its coefficients. Repeated ones come from
  // further. But a band and the next, which is being prefetched, must fit the first-level cache.
  const int64_t fewest_rows = shape.inner > 1 ? 8 : layout.element_bytes > 2 ? 2 : 4;
  layout.band = std::max(fewest_rows, 2048 / round_up(layout.width, widest_pack));
  // Ending a block costs as much as several rows. Wide rows are divided by their channels too.
  const int64_t block_rows = shape.inner == 1 && shape.channels >= 256 ? 128 : 32;
  layout.blocks = count_blocks(std::min(layout.rows / block_rows, shape.elements() / 16384));
  layout.unit = layout.fold > 1 ? shape.channels : widest_pack / std::gcd(shape.inner, widest_pack);
  const int64_t columns = shape.inner == 1 ? most_single_columns : most_columns;
  const int64_t units = std::max<int64_t>(1, columns / shape.inner / layout.unit);
  layout.widest_group = std::min(units, ceil_div(shape.channels, layout.unit)) * layout.unit;
}

// The busiest worker's time, in the unit of the costs above. An element takes `effort`.
double estimate(const Layout& layout, int64_t blocks, bool sums, int64_t effort,
                int64_t channel_parts, int64_t block_parts) {
  const Shape& shape = layout.shape;
  const int64_t units = ceil_div(ceil_div(shape.channels, layout.unit), channel_parts);
  const int64_t channels = std::min(units * layout.unit, shape.channels);
  // Where a sample is split, each side prefetches lines that the other then has to take back.
  const int64_t seam = channel_parts > 1 ? shortest_read / layout.element_bytes : 0;
  const double samples = double(shape.outer * ceil_div(blocks, block_parts)) / double(blocks);
  const int64_t columns = channels * (layout.planar ? 1 : layout.columns_per_channel());
  const double time =
      samples * double(effort * channels * shape.inner + seam) + double(columns * cost_of_column);
  if (!sums || block_parts == 1) return time;
  // Meeting also forgoes the reuse of cached groups.
  return 1.1 * time + double(cost_of_meeting + 8 * widest_pack * block_parts);
}

}  // namespace

Layout make_layout(const Shape& given, DType dtype, bool only_maps) {
  Shape shape = given;
  if (shape.channels == 1) shape = {1, 1, shape.per_channel()};
  if (shape.per_channel() == 0) shape = {0, shape.channels, 1};
  const int64_t bytes = element_bytes(dtype);
  const int64_t streaming_bytes = only_maps ? map_streaming_bytes : usual_streaming_bytes;
  Layout layout{shape, bytes, streaming_bytes, walks_planes(shape, bytes, streaming_bytes)};
  layout.planar ? lay_out_planes(layout) : lay_out_columns(layout);
  return layout;
}

Plan make_plan(const Layout& layout, const Load& load, int threads) {
  const bool sums = load.sums;
  const Shape& shape = layout.shape;
  const int64_t unit = layout.unit, units = ceil_div(shape.channels, unit);
  const int64_t effort = (load.smooth ? 4 : 1) * (layout.element_bytes == 8 ? 2 : 1);
  const int workers =
      int(std::clamp<int64_t>(effort * shape.elements() / cost_of_worker, 1, threads));
  // Without sums, any row may start a part.
  const int64_t blocks = sums ? layout.blocks : std::max<int64_t>(layout.rows, 1);
  Plan plan{layout, threads, 1, 1, blocks, layout.widest_group, false};

  double least = estimate(layout, blocks, sums, effort, 1, 1);
  for (int parts = 1; parts <= std::min<int64_t>(workers, blocks); ++parts) {
    const int channel_parts = int(std::min<int64_t>(workers / parts, units));
    const double time = estimate(layout, blocks, sums, effort, channel_parts, parts);
    if (time < least) {
      least = time;
      plan.channel_parts = channel_parts;
      plan.block_parts = parts;
    }
  }
  if (!sums) plan.blocks = plan.block_parts;

  plan.group = std::min(plan.group, ceil_div(units, plan.channel_parts) * unit);
  if (sums && plan.block_parts == 1 && layout.rows > 0) {
    const int64_t plane_bytes = shape.inner * layout.element_bytes;
    const int64_t cached = group_bytes / (shape.outer * plane_bytes) / unit * unit;
    const int64_t narrowest = round_up(ceil_div(shortest_read, plane_bytes), unit);
    plan.group = std::min(plan.group, std::max(cached, narrowest));
  }
  plan.streams = layout.is_aligned() &&
                 load.tensors * layout.tensor_bytes() >= plan.workers() * layout.streaming_bytes;
  return plan;
}

}  // namespace bnext::cpu
