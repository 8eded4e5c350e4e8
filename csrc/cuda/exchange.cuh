// Moves per-channel values between a block's threads. Each channel of the slab has some adjacent
// threads as its helpers, and the first speaks for it. Every thread of the block must call these
// together. Merges have a fixed order.
#pragma once

#include "cuda/ring.cuh"
#include "math/partials.h"

namespace bnext::cuda {

struct Role {
  uint32_t thread;
  int channel, helper;  // the channel may lie past the slab's

  BNEXT_DEVICE explicit Role(const Launch& launch)
      : thread(thread_index()),
        channel(launch.merging.helpers.quotient(thread)),
        helper(launch.merging.helpers.remainder(thread)) {}

  template <class Slab>
  BNEXT_DEVICE bool speaks(const Slab& slab) const {
    return helper == 0 && channel < slab.channels;
  }
};

// Merges parts first, first + stride, ... below `count`, loading `at_once` together. get(index,
// exists, part) leaves the part empty unless it exists, and returns false if it has yet to come.
template <class Partial, int at_once, class Get>
BNEXT_DEVICE Partial merge_strided(int first, int stride, int count, Get get) {
  Partial parts[at_once + 1] = {};
  BNEXT_NO_UNROLL
  for (int index = first; index < count;) {
    bool all_came = true;
    BNEXT_UNROLL
    for (int i = 0; i < at_once; ++i) {
      parts[i + 1] = {};
      all_came &= get(index + i * stride, index + i * stride < count, parts[i + 1]);
    }
    if (all_came) {
      parts[0] = merge(parts);
      index += at_once * stride;
    } else {
      let_others_run();
    }
  }
  return parts[0];
}

// Gives the first of every `width` threads the merge of them all. The width is a power of two.
template <class Partial>
BNEXT_DEVICE Partial merge_in_warp(Partial own, int width) {
  struct Words {
    uint32_t of[sizeof(Partial) / sizeof(uint32_t)];
  };
  if (width == 1) return own;
  BNEXT_NO_UNROLL
  for (int difference = 1; difference < width; difference *= 2) {
    Words words = same_bits<Words>(own);
    swap_in_warp(words.of, difference);
    const Partial pair[] = {own, same_bits<Partial>(words)};
    own = pool(pair);
  }
  return own.centred();
}

// Gives each speaker the merge of its helpers' partials.
template <class Partial>
BNEXT_DEVICE Partial merge_helpers(const Launch& launch, const Role& role, Partial own) {
  const int helpers = launch.merging.helpers.value, warps = helpers / warp_threads;
  own = merge_in_warp(own, warps ? warp_threads : helpers);
  Packed<Partial>* const of_warp =
      reinterpret_cast<Packed<Partial>*>(shared_memory(launch.plan.memory.warps)) +
      role.thread / warp_threads;
  if (warps > 1 && role.helper % warp_threads == 0) *of_warp = Packed<Partial>::of(own);
  block_barrier();
  const bool has_channel = role.channel < launch.plan.tiling.slab_channels;
  if (warps <= 1 || role.helper >= warp_threads || !has_channel) return own;
  return merge_in_warp(role.helper < warps ? of_warp[role.helper].value() : Partial{}, warps);
}

// With several channels the partials of every thread's lanes need more room than can always be
// spared. The end of the ring is lent for them, while registers hold what was there.
template <class Partial, int lanes, int streams>
class Loan {
  using Entry = Packed<Partial>;
  static constexpr int rows = lanes * sizeof(Entry) / pack_bytes;
  static_assert(rows <= ring_depth(false));

 public:
  BNEXT_DEVICE explicit Loan(const Launch& launch) : launch_(launch) {}

  BNEXT_DEVICE void take(const Partial (&partials)[lanes]) {
    if (launch_.loan.restores_data) {
      BNEXT_UNROLL
      for (int row = 0; row < rows; ++row) held_[row] = own_pack(row);
    }
    if (launch_.loan.covers_data) block_barrier();
    BNEXT_UNROLL
    for (int lane = 0; lane < lanes; ++lane)
      *entry(thread_ * lanes + lane) = Entry::of(partials[lane]);
    block_barrier();
  }

  // The calling helper's share of its channel.
  template <class Slab>
  BNEXT_DEVICE Partial merge_share(const Slab& slab, const Role& role) const {
    const int count = role.channel < slab.channels ? launch_.merging.entries : 0;
    return merge_strided<Partial, lanes>(role.helper, launch_.merging.helpers.value, count,
                                         [&](int nth, bool exists, Partial& part) {
                                           const Entry* const from =
                                               entry(slab.entry(role.channel, nth));
                                           if (exists) part = Entry(*from).value();
                                           return true;
                                         });
  }

  // After a barrier.
  BNEXT_DEVICE void give_back() const {
    if (!launch_.loan.restores_data) return;
    BNEXT_UNROLL
    for (int row = 0; row < rows; ++row) own_pack(row) = held_[row];
  }

 private:
  BNEXT_DEVICE Pack& own_pack(uint32_t row) const {
    return *reinterpret_cast<Pack*>(memory_ + row / streams * launch_.ring.slot_bytes +
                                    place_in_slot(thread_, streams, row % streams));
  }

  // The exclusive ors spread a thread's lanes, and a column's threads, over the banks.
  BNEXT_DEVICE Entry* entry(uint32_t index) const {
    return reinterpret_cast<Entry*>(memory_) + (index ^ (index / 8 ^ index / 64) % 8);
  }

  const Launch& launch_;
  const uint32_t thread_ = thread_index();
  char* const memory_ = shared_memory(launch_.plan.memory.loan);
  Pack held_[rows] = {};
};

// A cell for each channel of the slab, which holds one kind of value at a time.
template <class Real>
class ChannelTable {
 public:
  BNEXT_DEVICE explicit ChannelTable(const Launch& launch) : launch_(launch) {}

  template <class Value>
  BNEXT_DEVICE void put(int channel, const Value& value) const {
    static_assert(sizeof(Value) <= stats_rows * sizeof(Real));
    Column<Value, Real>::write(value, cell(channel), 1, 0);
  }

  template <class Value>
  BNEXT_DEVICE Value get(int channel) const {
    return Column<Value, Real>::read(cell(channel), 1, 0);
  }

  // Gives each lane the value of its channel, after a barrier.
  template <class Slab, class Value, int lanes>
  BNEXT_DEVICE void spread(const Slab& slab, Value (&per_lane)[lanes]) const {
    block_barrier();
    if (launch_.plan.tiling.slab_channels == 1) {
      const Value value = get<Value>(0);
      BNEXT_UNROLL
      for (int lane = 0; lane < lanes; ++lane) per_lane[lane] = value;
    } else if (launch_.lanes_are_channels) {
      const Real* const first = cell(slab.locate(0).column * lanes);
      BNEXT_UNROLL
      for (int lane = 0; lane < lanes; ++lane) {
        per_lane[lane] = Column<Value, Real>::read(first + table_offset(lane), 1, 0);
      }
    } else {
      BNEXT_UNROLL
      for (int lane = 0; lane < lanes; ++lane) per_lane[lane] = get<Value>(slab.channel_of(lane));
    }
  }

 private:
  BNEXT_DEVICE Real* cell(uint32_t channel) const { return cells_ + table_offset(channel); }

  const Launch& launch_;
  Real* const cells_ = reinterpret_cast<Real*>(shared_memory(launch_.plan.memory.table));
};

}  // namespace bnext::cuda
