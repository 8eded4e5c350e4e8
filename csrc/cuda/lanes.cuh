// The lane table: which lanes of each of a thread's packs belong to the slab and pass the mask.
// Only the checked kernels have one. They fill it for up to steps_per_run steps at once, so that
// the mask's loads overlap, and reuse it for the map and the next slab where it would be the same.
#pragma once

#include "cuda/slab.cuh"

namespace bnext::cuda {

BNEXT_DEVICE int clamp_to(int64_t value, int most) {
  return value < 0 ? 0 : value > most ? most : int(value);
}

// A bit for each lane.
struct Lanes {
  uint32_t owned;  // by the slab
  uint32_t valid;  // owned, and kept by the mask
};

template <class Slab>
class LaneTable {
  using Spot = typename Slab::Spot;
  static constexpr int lanes = Slab::lanes;
  static constexpr uint32_t all = Slab::Elements::all_lanes;
  // Marks a cell that is still to be filled. It reads as valid but not owned, which is impossible.
  static constexpr uint32_t unknown = 1;

 public:
  BNEXT_DEVICE explicit LaneTable(const Slab& slab) : slab_(slab), plan_(slab.launch.plan) {}

  BNEXT_DEVICE Lanes operator[](int turn) const {
    if constexpr (!Slab::checked) return {all, all};
    const uint32_t bits = cell(turn);
    return {bits >> 8, bits & all};
  }

  // Whether the slab owns every lane of its packs.
  BNEXT_DEVICE bool is_regular() const {
    return !plan_.tiling.ragged && slab_.channels == plan_.tiling.slab_channels;
  }

  // For the turns of one run. step_of(turn) gives the step that each works on.
  template <class StepOf>
  BNEXT_DEVICE void fill(int first, int end, StepOf step_of) const {
    if constexpr (Slab::checked) {
      const uint8_t* const mask = slab_.problem.mask;
      const int64_t inner = slab_.problem.shape.inner;
      bool done = true, some_known = true;
      if (mask && inner == 1 && plan_.tiling.fold == 1) {
        fill_with<4>(first, end, step_of, [&](const Spot& spot) {
          const uint32_t owned = owned_lanes(spot);
          return Lanes{owned, mask[spot.row] ? owned : 0};
        });
      } else if (mask && is_regular() && (inner | uintptr_t(mask)) % lanes == 0) {
        fill_with<4>(first, end, step_of, [&](const Spot& spot) {
          const uint8_t* const bytes = mask + mask_row(spot) + in_mask_row(spot, 0);
          return Lanes{all, nonzero_bytes(*reinterpret_cast<const AlignedBytes*>(bytes))};
        });
      } else if (mask && plan_.tiling.slab_channels == 1 &&
                 slab_.launch.tensor.positions >= 2 * window) {
        fill_with<2>(first, end, step_of,
                     [&](const Spot& spot) { return within_plane(spot, done); });
      } else {
        done = some_known = false;
      }
      if (done) return;
      BNEXT_NO_UNROLL
      for (int turn = first; turn < end; ++turn) {
        if (some_known && cell(turn) != unknown) continue;
        const Spot spot = slab_.locate(step_of(turn));
        const uint32_t owned = owned_lanes(spot);
        cell(turn) = owned << 8 | (mask ? one_by_one(spot, owned) : owned);
      }
    }
  }

 private:
  // Loads a whole batch before it stores any. The compiler cannot tell that the mask and the table
  // do not overlap, and would otherwise wait for each load in turn.
  template <int batch, class StepOf, class Find>
  BNEXT_DEVICE void fill_with(int first, int end, StepOf step_of, Find find) const {
    BNEXT_NO_UNROLL
    for (int turn = first; turn < end; turn += batch) {
      Lanes found[batch];
      BNEXT_UNROLL
      for (int i = 0; i < batch; ++i)
        found[i] = find(slab_.locate(step_of(least(turn + i, end - 1))));
      BNEXT_UNROLL
      for (int i = 0; i < batch; ++i) {
        if (turn + i < end) cell(turn + i) = found[i].owned << 8 | found[i].valid;
      }
    }
  }

  BNEXT_DEVICE uint16_t& cell(int turn) const {
    return own_[uint32_t(turn) % steps_per_run * plan_.threads];
  }

  BNEXT_DEVICE uint32_t owned_lanes(const Spot& spot) const {
    if (is_regular()) return all;
    const int64_t in_run = slab_.in_run(spot);
    const int in_tensor = clamp_to(slab_.launch.tensor.elements - spot.pack * lanes, lanes);
    const int end = clamp_to(slab_.run() - in_run, in_tensor);
    return ((1 << end) - 1) & (all << (spot.column ? 0 : -int(in_run)));
  }

  BNEXT_DEVICE int64_t mask_row(const Spot& spot) const {
    return spot.row * (plan_.tiling.fold * slab_.problem.shape.inner);
  }

  // Where an owned lane's byte lies in its row of the mask. In a slab of several channels a thread
  // has the same column at every step, so step 0 gives the answer for all.
  BNEXT_DEVICE int64_t in_mask_row(const Spot& spot, int lane) const {
    const Launch& launch = slab_.launch;
    if (plan_.tiling.slab_channels == 1) return slab_.in_run(spot) + lane;
    const uint32_t position = slab_.in_run(slab_.locate(0)) + lane;
    const uint32_t plane = launch.by.inner.quotient(position);
    return position - (plane - launch.by.slab_channels.quotient(plane)) * launch.by.inner.value;
  }

  struct alignas(lanes) AlignedBytes {
    std::conditional_t<lanes == 2, uint16_t, uint32_t> words[(lanes + 3) / 4];
  };
  // Whole words that cover a pack's bytes of the mask wherever they start.
  static constexpr int window = (lanes + 6) / 4 * 4;
  struct Window {
    uint32_t words[window / 4];
  };

  // Returns a bit for each byte, which is set if the byte is not zero.
  template <class Bytes>
  static BNEXT_DEVICE uint32_t nonzero_bytes(const Bytes bytes) {
    uint32_t flags = 0, shift = 0;
    BNEXT_UNROLL
    for (const uint32_t word : bytes.words) {
      const uint32_t high_bits = (((word & 0x7f7f7f7f) + 0x7f7f7f7f) | word) & 0x80808080;
      flags |= (high_bits * 0x00204081 >> 28) << shift;
      shift += 4;
    }
    return flags;
  }

  // Reads a pack's bytes of the mask as aligned words. Near the mask's ends those would reach
  // outside it, so this reads elsewhere and answers `unknown`: a branch would keep the loads from
  // overlapping.
  BNEXT_DEVICE Lanes within_plane(const Spot& spot, bool& known) const {
    const uint8_t* const mask = slab_.problem.mask;
    const uint32_t owned = owned_lanes(spot);
    const int64_t first = mask_row(spot) + slab_.in_run(spot);
    const bool inside = first >= 4 && first + window <= slab_.launch.tensor.positions;
    const uint8_t* const bytes = mask + (inside ? first : 4);
    const uint32_t skew = uintptr_t(bytes) % 4;
    const uint32_t flags = nonzero_bytes(*reinterpret_cast<const Window*>(bytes - skew)) >> skew;
    known &= inside;
    return inside ? Lanes{owned, flags & owned} : Lanes{0, unknown};
  }

  BNEXT_DEVICE uint32_t one_by_one(const Spot& spot, uint32_t owned) const {
    const uint8_t* const row = slab_.problem.mask + mask_row(spot);
    uint32_t bytes[lanes], flags = 0;
    BNEXT_UNROLL
    for (int lane = 0; lane < lanes; ++lane) {
      bytes[lane] = owned >> lane & 1 ? row[in_mask_row(spot, lane)] : 0;
    }
    BNEXT_UNROLL
    for (int lane = 0; lane < lanes; ++lane) flags |= bytes[lane] ? 1 << lane : 0;
    return flags;
  }

  const Slab& slab_;
  const Plan& plan_;
  uint16_t* const own_ = reinterpret_cast<uint16_t*>(
      Slab::checked ? shared_memory(plan_.memory.lanes + slab_.thread * sizeof(uint16_t))
                    : nullptr);
};

}  // namespace bnext::cuda
