// One thread's view of a slab: where its packs are, and which channels their lanes belong to.
#pragma once

#include "cuda/launch.h"
#include "cuda/pack.cuh"

namespace bnext::cuda {

BNEXT_DEVICE int least(int first, int second) { return first < second ? first : second; }

template <DType dtype, bool is_checked>
class Slab {
 public:
  using Elements = Format<dtype>;
  using Index = std::conditional_t<is_checked, uint64_t, uint32_t>;  // of a pack
  static constexpr bool checked = is_checked;
  static constexpr int lanes = Elements::lanes;

  // Where the pack of one step lies.
  struct Spot {
    uint32_t row, column;
    Index pack;     // in the tensor
    uint64_t gate;  // the index of its byte of gates
  };

  const Problem& problem;
  const Launch& launch;
  const uint32_t thread;
  int64_t first_channel;
  int channels;  // fewer in the last slab, and none past it
  int steps;     // of this thread

  BNEXT_DEVICE Slab(const Problem& problem, const Launch& launch, uint32_t index, uint32_t member)
      : Slab(problem, launch, index, thread_index(), member * launch.slab.active_threads) {}

  // The same thread's view of another slab.
  BNEXT_DEVICE Slab other(uint32_t index) const {
    return {problem, launch, index, thread, first_item_ - thread};
  }

  // The elements of one row.
  BNEXT_DEVICE int64_t run() const {
    return channels * launch.plan.tiling.fold * problem.shape.inner;
  }
  BNEXT_DEVICE uint64_t row_start(uint32_t row) const {
    return start_ + row * uint64_t(launch.plan.tiling.pitch);
  }

  BNEXT_DEVICE Spot locate(int step) const {
    const uint32_t item = first_item_ + step * launch.by.stride.value;
    const uint32_t row = launch.by.width.quotient(item);
    const uint32_t column = item - row * launch.by.width.value;
    const Index pack = checked ? row_start(row) / lanes + column
                               : uint32_t(start_ / lanes) + item + row * launch.slab.row_gap;
    return {row, column, pack, uint64_t(index_) * launch.slab.items + item};
  }

  // The element of the row's run that lane 0 holds. It is negative if the pack starts before the
  // run.
  BNEXT_DEVICE int64_t in_run(const Spot& spot) const {
    return int64_t(spot.column) * lanes - (checked ? row_start(spot.row) % lanes : 0);
  }

  // A lane's channel, counted from first_channel. A lane outside the slab gets some number below
  // slab_channels, which is safe as an index.
  BNEXT_DEVICE int channel_of(int lane) const {
    const uint32_t position = uint32_t(in_run(locate(0)) + lane) & INT32_MAX;
    return launch.by.slab_channels.remainder(launch.by.inner.quotient(position));
  }

  // The loan has an entry for each lane of each thread, in order. This gives the index of the nth
  // of those that belong to a channel.
  BNEXT_DEVICE uint32_t entry(uint32_t channel, uint32_t nth) const {
    const uint32_t outer = launch.by.inner.quotient(nth);
    const uint32_t phase = checked ? row_start(outer) % lanes : 0;
    return outer * launch.merging.entry_gap + phase + channel * launch.by.inner.value + nth;
  }

  // Starts to copy a pack to shared memory. Lanes outside the tensor get any value.
  BNEXT_DEVICE void fetch(Pack* to, const void* tensor, Index pack) const {
    using Stored = typename Elements::Stored;
    if (!checked || pack < uint64_t(launch.tensor.whole_packs))
      return copy_pack_async(to, static_cast<const char*>(tensor) + uint64_t(pack) * pack_bytes);
    const int64_t first = pack * lanes;
    BNEXT_NO_UNROLL
    for (int lane = 0; lane < lanes && first + lane < launch.tensor.elements; ++lane) {
      memcpy(reinterpret_cast<Stored*>(to) + lane,
             static_cast<const Stored*>(tensor) + first + lane, sizeof(Stored));
    }
  }

  BNEXT_DEVICE void prefetch(const void* tensor, Index pack) const {
    if (!checked || pack < uint64_t(launch.tensor.whole_packs))
      prefetch_to_l2(static_cast<const char*>(tensor) + uint64_t(pack) * pack_bytes);
  }

 private:
  BNEXT_DEVICE Slab(const Problem& problem, const Launch& launch, uint32_t index, uint32_t thread,
                    uint32_t first_of_block)
      : problem(problem),
        launch(launch),
        thread(thread),
        index_(index),
        first_item_(first_of_block + thread) {
    const Tiling& tiling = launch.plan.tiling;
    first_channel = uint64_t(index) * uint32_t(tiling.slab_channels);
    channels = index + 1 < launch.slab.count ? tiling.slab_channels
               : index < launch.slab.count   ? launch.slab.last_channels
                                             : 0;
    start_ = index * launch.slab.spacing;
    const bool works = thread < uint32_t(launch.slab.active_threads) && index < launch.slab.count &&
                       (index + 1 < launch.slab.count || locate(0).column < launch.slab.last_width);
    steps = works ? launch.slab.steps - (first_item_ >= launch.slab.last_items) : 0;
  }

  uint32_t index_, first_item_;
  uint64_t start_;
};

}  // namespace bnext::cuda
