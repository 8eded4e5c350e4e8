#include "cuda/tiling.h"

#include <algorithm>
#include <numeric>

namespace bnext::cuda {
namespace {

Tiling cut(const Shape& shape, int lanes, int channels) {
  const int64_t line = shape.channels * shape.inner, run = channels * shape.inner;
  // Outer indices this far apart start at the same place within a pack.
  const int cycle = lanes / std::gcd<int64_t>(line, lanes);
  Tiling tiling{};
  tiling.slab_channels = channels;
  tiling.slabs = divide_up(shape.channels, channels);
  tiling.fold = tiling.slabs == 1 ? cycle : 1;
  tiling.rows = divide_up(shape.outer, tiling.fold);
  tiling.pitch = tiling.fold * line;
  const int alignment = std::gcd<int64_t>(std::gcd(tiling.pitch, tiling.fold * run), lanes);
  tiling.ragged = alignment < lanes || shape.outer % tiling.fold != 0;
  // Folding past the end of a one-channel tensor would only add empty packs.
  const int64_t longest_run =
      shape.channels == 1 ? std::min(tiling.pitch, shape.elements()) : tiling.fold * run;
  tiling.width = std::max<int64_t>(divide_up(longest_run + lanes - alignment, lanes), 1);
  const int64_t period = channels == 1 ? 1 : tiling.width * (cycle / tiling.fold);
  tiling.period = std::min<int64_t>(period, INT32_MAX);
  return tiling;
}

}  // namespace

Tiling make_tiling(const Shape& shape, int element_bytes, int64_t wanted_channels,
                   int max_threads) {
  const int lanes = pack_bytes / element_bytes;
  // A multiple of this many channels is a whole number of packs.
  const int group = lanes / std::gcd<int64_t>(shape.inner, lanes);
  int channels =
      std::clamp<int64_t>(wanted_channels, 1, std::min<int64_t>(shape.channels, max_threads));
  for (;;) {
    const Tiling tiling = cut(shape, lanes, channels);
    if (tiling.period <= max_threads) return tiling;
    channels = channels >= 2 * group ? channels / 2 / group * group : channels / 2;
  }
}

}  // namespace bnext::cuda
