// A thread's packs on their way through shared memory.
//
// Each of a thread's first steps gets a kept slot, where its pack stays from the reduce to the map.
// If the ring cannot keep them all, the later steps share a few turning slots, and the map has to
// load them a second time. It does those first, and the newest first, while L2 may still have them.
// It then maps the kept slots, and starts to refill each with the same step of the next slab.
//
// A step is a pack's place in the reduce's order, and a turn is its place in the map's. No other
// thread touches a thread's slots, so none of this needs a barrier.
#pragma once

#include "cuda/lanes.cuh"

namespace bnext::cuda {

// One step's data.
template <class Slab>
struct Loaded {
  typename Slab::Spot spot;
  Lanes lanes;
  const Pack* x;
  const Pack* grad;
  const void* side;  // the residual's pack, or the word that holds the gates
};

struct Source {
  const void* data;
  bool given;

  BNEXT_DEVICE explicit operator bool() const { return given; }
};

// The tensors that a pass reads.
struct Sources {
  Source x, grad, residual, gates;
};

// The byte offset of a thread's pack in a slot. A warp's packs of x lie together, and in backward
// its packs of the gradient follow them.
BNEXT_DEVICE uint32_t place_in_slot(uint32_t thread, int streams, int stream) {
  return ((thread / warp_threads * streams + stream) * warp_threads + thread % warp_threads) *
         pack_bytes;
}

// Every step commits exactly one group of copies, even an empty one. Waiting for all but the newest
// depth - 1 groups thus completes the copy that was requested `depth` steps ago.
template <class Slab, bool backward>
class Ring {
  static constexpr int depth = ring_depth(backward);

 public:
  BNEXT_DEVICE Ring(const Slab& slab, const Sources& sources)
      : launch_(slab.launch), plan_(slab.launch.plan), slab_(slab), sources_(sources) {}

  // Requests the first steps, except the `refilled` ones that the previous slab's map requested.
  BNEXT_DEVICE void start_reduce(int refilled) const {
    BNEXT_NO_UNROLL
    for (int step = least(refilled, slab_.steps); step < depth; ++step) {
      if (step < slab_.steps) request(slab_, step, slot(step));
      commit_copies();
    }
  }

  BNEXT_DEVICE Loaded<Slab> next_to_reduce(int step, Lanes lanes) const {
    wait_for_copies<depth - 1>();
    return loaded(step, slot(step), step, lanes);
  }

  BNEXT_DEVICE void done_reducing(int step, int refilled) const {
    const int ahead = step + depth;
    if (ahead >= refilled && ahead < slab_.steps) request(slab_, ahead, slot(ahead));
    commit_copies();
  }

  // Memory would be idle while the team exchanges its partials. This fetches into L2 the steps of
  // the next slab that follow those that the map will refill.
  BNEXT_DEVICE void prefetch(const Slab& next) const {
    const int end = least(plan_.refill + plan_.lookahead, next.steps);
    BNEXT_NO_UNROLL
    for (int step = end - least(end, plan_.lookahead); step < end; ++step) {
      const auto pack = next.locate(step).pack;
      if (sources_.x) next.prefetch(sources_.x.data, pack);
      if (sources_.grad) next.prefetch(sources_.grad.data, pack);
    }
  }

  BNEXT_DEVICE int turning_steps() const {
    return slab_.steps - least(slab_.steps, launch_.kept_slots);
  }
  BNEXT_DEVICE int step_to_map(int turn) const { return step_to_map(turn, turn < turning_steps()); }

  BNEXT_DEVICE void start_map() const {
    if (launch_.phases.reduces && !has_side_ring()) return;
    BNEXT_NO_UNROLL
    for (int turn = 0; turn < (has_side_ring() ? side_depth : depth); ++turn) {
      const int step = step_to_map(turn);
      if (turn < slab_.steps && !launch_.phases.reduces) request(slab_, step, slot(step));
      request_side(turn);
      commit_copies();
    }
  }

  // The map's first turns work on the turning slots, and the rest on the kept ones.
  template <bool turning>
  BNEXT_DEVICE Loaded<Slab> next_to_map(int turn, Lanes lanes) const {
    if (has_side_ring())
      wait_for_copies<side_depth - 1>();
    else
      wait_for_copies<depth - 1>();
    const int step = step_to_map(turn, turning);
    return loaded(step, turning ? turning_slot(step) : step, turn, lanes);
  }

  template <bool turning>
  BNEXT_DEVICE void done_mapping(int turn, const Slab& next, int refill) const {
    const int step = step_to_map(turn, turning), again = step - launch_.turning_slots;
    if (turning && again >= launch_.kept_slots) request(slab_, again, turning_slot(step));
    if (!turning && step < refill) request(next, step, step);
    request_side(turn + side_depth);
    commit_copies();
  }

 private:
  BNEXT_DEVICE int step_to_map(int turn, bool turning) const {
    return turning ? slab_.steps - 1 - turn : turn - turning_steps();
  }

  BNEXT_DEVICE int turning_slot(int step) const {
    return launch_.kept_slots + ((step - launch_.kept_slots) & (launch_.turning_slots - 1));
  }
  BNEXT_DEVICE int slot(int step) const { return least(step, turning_slot(step)); }

  BNEXT_DEVICE Pack* cell(int slot, int stream) const {
    return reinterpret_cast<Pack*>(own_ + slot * launch_.slot_bytes) + stream * warp_threads;
  }

  // Backward needs the residual or the gates in both phases, and keeps them for every slot. Forward
  // needs the residual only to map, so it passes through a short ring of its own.
  BNEXT_DEVICE bool has_side_ring() const { return !backward && sources_.residual; }

  BNEXT_DEVICE void* side_cell(uint32_t slot) const {
    return own_side_ + slot * launch_.side_slot_bytes;
  }

  BNEXT_DEVICE Loaded<Slab> loaded(int step, int slot, uint32_t turn, Lanes lanes) const {
    return {slab_.locate(step), lanes, cell(slot, 0), cell(slot, 1),
            side_cell(backward ? slot : turn % side_depth)};
  }

  BNEXT_DEVICE void request(const Slab& from, int step, int slot) const {
    const auto spot = from.locate(step);
    if (sources_.x) from.fetch(cell(slot, 0), sources_.x.data, spot.pack);
    if (!backward) return;
    from.fetch(cell(slot, 1), sources_.grad.data, spot.pack);
    if (sources_.gates) {
      const auto* const words = static_cast<const uint32_t*>(sources_.gates.data);
      copy_word_async(side_cell(slot), words + spot.gate / gate_word_bytes);
    } else if (sources_.residual) {
      from.fetch(static_cast<Pack*>(side_cell(slot)), sources_.residual.data, spot.pack);
    }
  }

  BNEXT_DEVICE void request_side(uint32_t turn) const {
    if (!has_side_ring() || int(turn) >= slab_.steps) return;
    slab_.fetch(static_cast<Pack*>(side_cell(turn % side_depth)), sources_.residual.data,
                slab_.locate(step_to_map(turn)).pack);
  }

  const Launch& launch_;
  const Plan& plan_;
  const Slab& slab_;
  const Sources sources_;
  char* const own_ = shared_memory(place_in_slot(slab_.thread, streams(backward), 0));
  char* const own_side_ = sources_.residual || sources_.gates
                              ? shared_memory(plan_.memory.side + slab_.thread * launch_.side_bytes)
                              : nullptr;
};

}  // namespace bnext::cuda
