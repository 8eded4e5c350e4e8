// One thread's view of a slab: where its packs are, and which lanes of them count.
#pragma once

#include "cuda/launch.h"
#include "cuda/pack.cuh"

namespace bnext::cuda {

// Where the pack of one step lies.
struct Spot {
  uint32_t item, row;
  int64_t offset;  // of lane 0 in the tensor, in elements
  int64_t in_run;  // of lane 0 in its run; negative if the pack starts before it
  uint32_t lanes;  // a bit for each lane that belongs to the slab
};

template <DType dtype, bool checked>
class Slab {
  using Elements = Format<dtype>;
  using Stored = typename Elements::Stored;
  static constexpr int lanes = Elements::lanes;

 public:
  int64_t first_channel;
  int channels;  // fewer in the last slab, and none past it
  int steps;     // of this thread

  BNEXT_DEVICE Slab(const Problem& problem, const Launch& launch, int64_t index, uint32_t member)
      : problem_(problem), launch_(launch), index_(index) {
    const Tiling& tiling = launch.plan.tiling;
    first_channel = index * tiling.slab_channels;
    channels = clamp(problem.shape.channels - first_channel, tiling.slab_channels);
    start_ = first_channel * problem.shape.inner;
    run_ = channels * problem.shape.inner * tiling.fold;
    first_item_ = member * launch.active_threads + thread_index();
    const uint32_t items = tiling.items();
    const bool works = thread_index() < uint32_t(launch.active_threads) && first_item_ < items &&
                       (checked ? channels > 0 : locate(0).in_run < run_);
    steps = works ? launch.by_stride.quotient(items - first_item_ - 1) + 1 : 0;
  }

  BNEXT_DEVICE Spot locate(int step) const {
    Spot spot;
    spot.item = first_item_ + step * launch_.by_stride.value;
    spot.row = launch_.by_width.quotient(spot.item);
    spot.in_run = int64_t(spot.item - spot.row * launch_.by_width.value) * lanes;
    if constexpr (!checked) {
      spot.offset =
          int64_t(uint32_t(uint64_t(start_) / lanes) + spot.item + spot.row * launch_.row_gap) *
          lanes;
      spot.lanes = Elements::all_lanes;
    } else {
      const int64_t start = start_ + spot.row * launch_.plan.tiling.pitch;
      spot.in_run -= start & (lanes - 1);
      spot.offset = start + spot.in_run;
      const int end =
          clamp(run_ - spot.in_run, clamp(problem_.shape.elements() - spot.offset, lanes));
      spot.lanes = ((1 << end) - 1) & (Elements::all_lanes << clamp(-spot.in_run, lanes));
    }
    return spot;
  }

  // Counted from first_channel. For a lane outside the slab, any number below slab_channels.
  BNEXT_DEVICE int channel_of(int lane) const {
    const uint32_t in_run = uint32_t(locate(0).in_run + lane) & INT32_MAX;
    return launch_.by_slab_channels.remainder(launch_.by_inner.quotient(in_run));
  }

  // The lanes that the block's threads hold at one step, in order, are its entries. This many of
  // them belong to each channel of a slab with several.
  BNEXT_DEVICE int entries_per_channel() const {
    const Tiling& tiling = launch_.plan.tiling;
    return launch_.by_width.quotient(launch_.active_threads) * tiling.fold * launch_.by_inner.value;
  }

  BNEXT_DEVICE uint32_t entry(uint32_t channel, uint32_t nth) const {
    const Tiling& tiling = launch_.plan.tiling;
    const uint32_t inner = launch_.by_inner.value, outer = launch_.by_inner.quotient(nth);
    const uint32_t line = tiling.fold > 1 ? tiling.slab_channels * inner : tiling.width * lanes;
    const uint32_t phase = checked ? uint32_t(start_ + outer * tiling.pitch) & (lanes - 1) : 0;
    return outer * line + phase + channel * inner + (nth - outer * inner);
  }

  // The lanes that belong to the slab and that the mask keeps.
  BNEXT_DEVICE uint32_t valid_lanes(const Spot& spot) const {
    if constexpr (checked) {
      if (problem_.mask && spot.lanes) return spot.lanes & mask_lanes(spot);
    }
    return spot.lanes;
  }

  BNEXT_DEVICE int64_t gate_index(const Spot& spot) const {
    return index_ * launch_.plan.tiling.items() + spot.item;
  }

  // Starts to copy a pack to shared memory. Lanes outside the slab get any value.
  BNEXT_DEVICE void fetch(Pack* to, const void* tensor, const Spot& spot) const {
    const Stored* from = static_cast<const Stored*>(tensor) + spot.offset;
    if (!checked || (launch_.aligned && spot.offset + lanes <= problem_.shape.elements())) {
      if (spot.lanes) copy_pack_async(to, from);
    } else {
      struct {
        Stored of[lanes];
      } gathered;
      BNEXT_UNROLL
      for (int lane = 0; lane < lanes; ++lane) {
        gathered.of[lane] = spot.lanes >> lane & 1 ? from[lane] : Stored{};
      }
      *to = same_bits<Pack>(gathered);
    }
  }

  BNEXT_DEVICE void prefetch(const void* tensor, const Spot& spot) const {
    if (spot.lanes) prefetch_to_l2(static_cast<const Stored*>(tensor) + spot.offset);
  }

  // Writes zero to the lanes that are in the slab but not `valid`.
  BNEXT_DEVICE void store(void* tensor, const Spot& spot, uint32_t valid,
                          typename Elements::Values values) const {
    Stored* to = static_cast<Stored*>(tensor) + spot.offset;
    if constexpr (checked) {
      BNEXT_UNROLL
      for (int lane = 0; lane < lanes; ++lane) values[lane] = valid >> lane & 1 ? values[lane] : 0;
    }
    if (!checked || (launch_.aligned && spot.lanes == Elements::all_lanes)) {
      store_pack(to, Elements::pack(values).words, launch_.plan.passing_stores);
    } else {
      BNEXT_UNROLL
      for (int lane = 0; lane < lanes; ++lane) {
        if (spot.lanes >> lane & 1) to[lane] = Elements::narrow(values[lane]);
      }
    }
  }

 private:
  static BNEXT_DEVICE int clamp(int64_t value, int most) {
    return value < 0 ? 0 : value > most ? most : int(value);
  }

  // One bit for each nonzero byte.
  static BNEXT_DEVICE uint32_t byte_flags(uint32_t bytes) {
    const uint32_t high_bits = (((bytes & 0x7f7f7f7f) + 0x7f7f7f7f) | bytes) & 0x80808080;
    return high_bits * 0x00204081 >> 28;
  }

  // Of a lane that belongs to the slab, or of any lane if the slab has one channel.
  BNEXT_DEVICE int64_t mask_index(const Spot& spot, int lane) const {
    const Tiling& tiling = launch_.plan.tiling;
    const int64_t inner = problem_.shape.inner, row_start = spot.row * (tiling.fold * inner);
    if (tiling.slab_channels == 1) return row_start + spot.in_run + lane;
    const uint32_t in_run = spot.in_run + lane, plane = launch_.by_inner.quotient(in_run);
    return row_start + (launch_.by_slab_channels.quotient(plane) * launch_.by_inner.value +
                        launch_.by_inner.remainder(in_run));
  }

  BNEXT_DEVICE uint32_t mask_lanes(const Spot& spot) const {
    const Tiling& tiling = launch_.plan.tiling;
    if (problem_.shape.inner == 1 && tiling.fold == 1) {
      return problem_.mask[spot.row] ? Elements::all_lanes : 0;
    }
    const bool in_one_plane =
        tiling.slab_channels == 1 ||
        (spot.in_run >= 0 &&
         launch_.by_inner.remainder(spot.in_run) + lanes <= launch_.by_inner.value);
    constexpr int words_needed = (lanes + 6) / 4;
    const int64_t first = in_one_plane ? mask_index(spot, 0) : 0;
    uint32_t flags = 0;
    if (first >= 4 && first + 4 * words_needed <= problem_.shape.per_channel()) {
      // Aligned words that cover the lanes' bytes.
      const uint32_t skew = reinterpret_cast<uintptr_t>(problem_.mask + first) % 4;
      const auto* words = reinterpret_cast<const uint32_t*>(problem_.mask + first - skew);
      BNEXT_UNROLL
      for (int word = 0; word < words_needed; ++word) flags |= byte_flags(words[word]) << 4 * word;
      return flags >> skew;
    }
    BNEXT_NO_UNROLL
    for (int lane = 0; lane < lanes; ++lane) {
      if (spot.lanes >> lane & 1)
        flags |= uint32_t(problem_.mask[mask_index(spot, lane)] != 0) << lane;
    }
    return flags;
  }

  const Problem& problem_;
  const Launch& launch_;
  int64_t index_, start_, run_;
  uint32_t first_item_;
};

}  // namespace bnext::cuda
