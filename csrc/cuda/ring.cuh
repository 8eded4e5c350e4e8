// A thread's packs on their way through shared memory.
//
// Step i uses slot i mod slots. The reduce walks forward and leaves the newest steps in the ring.
// The map walks back: it starts on those, and reads the older ones again, newest first, while L2 may
// still have them. No other thread touches a thread's slots, so none of this needs a barrier.
#pragma once

#include "cuda/slab.cuh"

namespace bnext::cuda {

// One step's data.
struct Loaded {
  Spot spot;
  const Pack* x;
  const Pack* grad;
  const void* side;  // the residual's pack, or the word that holds the gates
};

// The tensors that a pass reads. Any may be null.
struct Sources {
  const void* x;
  const void* grad;
  const void* residual;
  const uint8_t* gates;
};

template <class Slab, bool backward>
class Ring {
  static constexpr int depth = reduce_depth(backward);

 public:
  BNEXT_DEVICE Ring(const Launch& launch, const Slab& slab, const Sources& sources, char* memory)
      : launch_(launch), slab_(slab), sources_(sources), memory_(memory) {
    slots_ = launch.reduces ? launch.plan.slots : map_depth;
  }

  BNEXT_DEVICE void start_reduce() const {
    for (int step = 0; step < depth; ++step) request_for_reduce(step, step);
  }

  BNEXT_DEVICE Loaded next_to_reduce(int step) const {
    wait_for_copies<depth - 1>();
    return loaded(step, slot_);
  }

  BNEXT_DEVICE void done_reducing(int step) {
    const int ahead = slot_ + depth;
    request_for_reduce(step + depth, ahead < slots_ ? ahead : ahead - slots_);
    slot_ = slot_ + 1 < slots_ ? slot_ + 1 : 0;
  }

  BNEXT_DEVICE void start_map() {
    slot_ = slot_ ? slot_ - 1 : slots_ - 1;
    for (int back = 0; back < map_depth; ++back) {
      const int step = slab_.steps - 1 - back;
      if (step >= 0) {
        const Spot spot = slab_.locate(step);
        if (!launch_.reduces) request(spot, slot_ - back, false);
        request_side(spot, step);
      }
      commit_copies();
    }
  }

  BNEXT_DEVICE Loaded next_to_map(int step) const {
    wait_for_copies<map_depth - 1>();
    return loaded(step, slot_);
  }

  BNEXT_DEVICE void done_mapping(int step) {
    if (step >= slots_) request(slab_.locate(step - slots_), slot_, false);
    if (launch_.side_bytes && step >= map_depth) {
      request_side(slab_.locate(step - map_depth), step - map_depth);
    }
    commit_copies();
    slot_ = slot_ ? slot_ - 1 : slots_ - 1;
  }

  // Keeps memory busy while the grid waits at its barrier.
  BNEXT_DEVICE void prefetch(const Slab& next) const {
    for (int step = 0; step < launch_.plan.lookahead && step < next.steps; ++step) {
      const Spot spot = next.locate(step);
      if (sources_.x) next.prefetch(sources_.x, spot);
      if (backward) next.prefetch(sources_.grad, spot);
    }
  }

 private:
  BNEXT_DEVICE Pack* cell(int slot, int stream) const {
    const uint32_t row = slot * streams(backward) + stream;
    return reinterpret_cast<Pack*>(memory_) + (row * launch_.plan.threads + thread_index());
  }

  // The side data follows the slots, in a ring of its own that keeps nothing between the passes.
  BNEXT_DEVICE void* side_cell(int step) const {
    const uint32_t threads = launch_.plan.threads;
    return memory_ + (launch_.plan.slots * streams(backward) * threads * pack_bytes +
                      (uint32_t(step) % map_depth * threads + thread_index()) * launch_.side_bytes);
  }

  BNEXT_DEVICE Loaded loaded(int step, int slot) const {
    return {slab_.locate(step), cell(slot, 0), cell(slot, 1), side_cell(step)};
  }

  BNEXT_DEVICE void request(const Spot& spot, int slot, bool read_again) const {
    const Retention keep = retention(read_again || (launch_.plan.hints & 1));
    if (!backward || sources_.x) slab_.fetch(cell(slot, 0), sources_.x, spot, keep);
    if (backward) slab_.fetch(cell(slot, 1), sources_.grad, spot, keep);
  }

  BNEXT_DEVICE void request_side(const Spot& spot, int step) const {
    if (backward && sources_.gates) {
      copy_word_async(side_cell(step), sources_.gates + (slab_.gate_index(spot) & -gate_word_bytes));
    } else if (sources_.residual) {
      slab_.fetch(static_cast<Pack*>(side_cell(step)), sources_.residual, spot, retention(backward || (launch_.plan.hints & 1)));
    }
  }

  BNEXT_DEVICE void request_for_reduce(int step, int slot) const {
    static_assert(!backward || depth == map_depth, "both passes use the side ring");
    if (step < slab_.steps) {
      const Spot spot = slab_.locate(step);
      request(spot, slot, !launch_.maps || step < slab_.steps - slots_);
      if (backward) request_side(spot, step);
    }
    commit_copies();
  }

  const Launch& launch_;
  const Slab& slab_;
  const Sources sources_;
  char* const memory_;
  int slots_, slot_ = 0;
};

}  // namespace bnext::cuda
