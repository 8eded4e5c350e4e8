// A max-pool's kernels. A thread takes one window, or in backward one cell, for `lanes` adjacent
// channels: a whole pack where channels-last allows it, and otherwise one. Threads share nothing.
#pragma once

#include "cuda/pack.cuh"
#include "cuda/pool_launch.h"
#include "math/pooling.h"

namespace bnext::cuda {

// Adjacent elements, which are loaded or stored at once.
template <class Element, int lanes>
struct alignas(sizeof(Element) * lanes) Adjacent {
  Element of[lanes];

  static BNEXT_DEVICE Adjacent load(const void* from, uint32_t at) {
    return *reinterpret_cast<const Adjacent*>(static_cast<const Element*>(from) + at);
  }
  BNEXT_DEVICE void store(void* to, uint32_t at) const {
    *reinterpret_cast<Adjacent*>(static_cast<Element*>(to) + at) = *this;
  }
};

// A thread's window or cell. Unsigned arithmetic makes a row or column before the first a huge one.
struct PoolPlace {
  const Pooling& problem;
  uint32_t image, row, column, channel;

  BNEXT_DEVICE PoolPlace(const PoolLaunch& launch, uint32_t item, int lanes)
      : problem(launch.problem) {
    const uint32_t position = launch.by_depth.quotient(item);
    const uint32_t line = launch.by_across.quotient(position);
    image = launch.by_down.quotient(line);
    row = launch.by_down.remainder(line);
    column = launch.by_across.remainder(position);
    channel = launch.by_depth.remainder(item) * lanes;
  }

  // Whether the element `i` down and `j` across from the corner is in the image, and where.
  BNEXT_DEVICE bool find_element(int i, int j, uint32_t& at) const {
    return find(2 * row - problem.padding + i, 2 * column - problem.padding + j, problem.height,
                problem.width, at);
  }
  // The same for a neighbouring window, in the pooled tensors.
  BNEXT_DEVICE bool find_window(int up, int left, uint32_t& at) const {
    return find(row - up, column - left, problem.pooled_height, problem.pooled_width, at);
  }

 private:
  BNEXT_DEVICE bool find(uint32_t i, uint32_t j, uint32_t height, uint32_t width,
                         uint32_t& at) const {
    at = ((image * height + i) * width + j) * uint32_t(problem.depth) + channel;
    return i < height && j < width;
  }
};

template <DType dtype, int size, int lanes>
BNEXT_KERNEL(pool_threads)
void pool(BNEXT_KERNEL_PARAMETER PoolLaunch launch) {
  using namespace BNEXT_TARGET;
  using Real = typename Format<dtype>::Real;
  using Elements = Adjacent<typename Format<dtype>::Stored, lanes>;
  const Pooling& problem = launch.problem;
  const uint32_t item = block_index() * pool_threads + thread_index();
  wait_for_previous_kernel();
  if (item >= launch.items) return;
  const PoolPlace place(launch, item, lanes);

  // Every load starts before the first is waited for.
  Elements x[size * size]{};
  bool inside[size * size];
  uint32_t at;
  BNEXT_UNROLL
  for (int tap = 0; tap < size * size; ++tap) {
    inside[tap] = place.find_element(tap / size, tap % size, at);
    if (inside[tap]) x[tap] = Elements::load(problem.from, at);
  }
  const uint32_t channels = launch.by_channels.value;
  const uint32_t channel =
      problem.depth == 1 ? launch.by_channels.remainder(place.image) : place.channel;
  const Real* const stats = static_cast<const Real*>(problem.stats) + channel;
  const Rectifier<Real> activation(problem);
  const int first = problem.padding * ((place.row == 0) * size + (place.column == 0));
  Elements y;
  Adjacent<uint8_t, lanes> taps;
  BNEXT_UNROLL
  for (int lane = 0; lane < lanes; ++lane) {
    const auto coefficient = [&](int row) { return stats[size_t(row) * channels + lane]; };
    const Affine<Real> affine{coefficient(row_mean_hi), coefficient(row_scale),
                              coefficient(row_shift)};
    Winner<Real, int> best{Real(-INFINITY), first};
    BNEXT_UNROLL
    for (int tap = 0; tap < size * size; ++tap) {
      const Real value = activation.value(affine(Format<dtype>::widen(x[tap].of[lane])));
      if (inside[tap]) best.consider(Format<dtype>::widen(Format<dtype>::narrow(value)), tap);
    }
    y.of[lane] = Format<dtype>::narrow(best.value);
    taps.of[lane] = uint8_t(best.tap);
  }
  y.store(problem.to, item * lanes);
  if (problem.taps) taps.store(problem.taps, item * lanes);
}

template <DType dtype, int size, int lanes>
BNEXT_KERNEL(pool_threads)
void unpool(BNEXT_KERNEL_PARAMETER PoolLaunch launch) {
  using namespace BNEXT_TARGET;
  using Real = typename Format<dtype>::Real;
  using Elements = Adjacent<typename Format<dtype>::Stored, lanes>;
  using Taps = Adjacent<uint8_t, lanes>;
  constexpr int windows = size == 3 ? 4 : 1;  // that reach a cell
  const Pooling& problem = launch.problem;
  const uint32_t item = block_index() * pool_threads + thread_index();
  wait_for_previous_kernel();
  if (item >= launch.items) return;
  const PoolPlace place(launch, item, lanes);

  // A window that does not exist keeps a gradient of zero.
  Elements grads[windows]{};
  Taps taps[windows]{};
  uint32_t at;
  BNEXT_UNROLL
  for (int window = 0; window < windows; ++window) {
    if (!place.find_window(window / 2, window % 2, at)) continue;
    grads[window] = Elements::load(problem.from, at);
    taps[window] = Taps::load(problem.taps, at);
  }
  Elements sums[4];
  BNEXT_UNROLL
  for (int lane = 0; lane < lanes; ++lane) {
    Cell<Real> cell{};
    BNEXT_UNROLL
    for (int window = windows - 1; window >= 0; --window) {
      const Winner<Real, int> winner{Format<dtype>::widen(grads[window].of[lane]),
                                     taps[window].of[lane]};
      cell.template receive<size>(winner, window / 2, window % 2);
    }
    BNEXT_UNROLL
    for (int i = 0; i < 4; ++i) sums[i].of[lane] = Format<dtype>::narrow(cell.at[i / 2][i % 2]);
  }
  BNEXT_UNROLL
  for (int i = 0; i < 4; ++i) {
    if (place.find_element(i / 2, i % 2, at)) sums[i].store(problem.to, at);
  }
}

template <DType dtype, int lanes>
PoolKernel find_window_size(const Pooling& problem) {
  if (problem.backward)
    return problem.size == 2 ? unpool<dtype, 2, lanes> : unpool<dtype, 3, lanes>;
  return problem.size == 2 ? pool<dtype, 2, lanes> : pool<dtype, 3, lanes>;
}

template <DType dtype>
PoolKernel find_pool_kernel(const Pooling& problem, int lanes) {
  if constexpr (dtype != DType::f64) {
    if (lanes > 1) return find_window_size<dtype, Format<dtype>::lanes>(problem);
  }
  return find_window_size<dtype, 1>(problem);
}

}  // namespace bnext::cuda
