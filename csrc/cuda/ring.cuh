// A thread's packs on their way through shared memory.
//
// The first steps each keep a slot from the reduce to the map. The rest take turns in the last few
// slots. The map walks backwards, so that it reads those again newest first, while L2 may still
// have them. No other thread touches a thread's slots, so none of this needs a barrier.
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
      : launch_(launch), slab_(slab), sources_(sources), memory_(memory) {}

  BNEXT_DEVICE void start_reduce() const {
    for (int step = 0; step < depth; ++step) request_for_reduce(step);
  }

  BNEXT_DEVICE Loaded next_to_reduce(int step) const {
    wait_for_copies<depth - 1>();
    return loaded(step);
  }

  BNEXT_DEVICE void done_reducing(int step) const { request_for_reduce(step + depth); }

  BNEXT_DEVICE void start_map() const {
    for (int back = 1; back <= map_depth; ++back) {
      const int step = slab_.steps - back;
      if (step >= 0 && !launch_.reduces) request(step);
      if (step >= 0) request_side(step);
      commit_copies();
    }
  }

  BNEXT_DEVICE Loaded next_to_map(int step) const {
    wait_for_copies<map_depth - 1>();
    return loaded(step);
  }

  BNEXT_DEVICE void done_mapping(int step) const {
    if (step - launch_.shared_slots >= launch_.kept_slots) request(step - launch_.shared_slots);
    if (step >= map_depth) request_side(step - map_depth);
    commit_copies();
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
  BNEXT_DEVICE Pack* cell(int step, int stream) const {
    const int turn =
        launch_.kept_slots + ((step - launch_.kept_slots) & (launch_.shared_slots - 1));
    const int slot = step < turn ? step : turn;
    const uint32_t row = slot * streams(backward) + stream;
    return reinterpret_cast<Pack*>(memory_) + (row * launch_.plan.threads + thread_index());
  }

  // The side data follows the slots, in a ring of its own that keeps nothing between the passes.
  BNEXT_DEVICE void* side_cell(int step) const {
    const uint32_t threads = launch_.plan.threads;
    return memory_ + (launch_.plan.slots * streams(backward) * threads * pack_bytes +
                      (uint32_t(step) % map_depth * threads + thread_index()) * launch_.side_bytes);
  }

  BNEXT_DEVICE Loaded loaded(int step) const {
    return {slab_.locate(step), cell(step, 0), cell(step, 1), side_cell(step)};
  }

  BNEXT_DEVICE void request(int step) const {
    const Spot spot = slab_.locate(step);
    if (!backward || sources_.x) slab_.fetch(cell(step, 0), sources_.x, spot);
    if (backward) slab_.fetch(cell(step, 1), sources_.grad, spot);
  }

  BNEXT_DEVICE void request_side(int step) const {
    if (backward && sources_.gates) {
      const int64_t index = slab_.gate_index(slab_.locate(step));
      copy_word_async(side_cell(step), sources_.gates + (index & -gate_word_bytes));
    } else if (sources_.residual) {
      slab_.fetch(static_cast<Pack*>(side_cell(step)), sources_.residual, slab_.locate(step));
    }
  }

  BNEXT_DEVICE void request_for_reduce(int step) const {
    static_assert(!backward || depth == map_depth, "both passes use the side ring");
    if (step < slab_.steps) {
      request(step);
      if (backward) request_side(step);
    }
    commit_copies();
  }

  const Launch& launch_;
  const Slab& slab_;
  const Sources sources_;
  char* const memory_;
};

}  // namespace bnext::cuda
