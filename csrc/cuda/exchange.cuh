// Moves per-channel values between a block's threads. Each channel of the slab is given a few
// adjacent threads, its helpers, to merge its partials. The first helper, the speaker, ends up with
// the total. Every thread of the block must call these together. Merges have a fixed order.
#pragma once

#include "cuda/ring.cuh"
#include "math/partials.h"

namespace bnext::cuda {

struct Role {
  uint32_t thread;
  int channel;  // within the slab; a spare thread's lies past the slab's last
  int helper;   // among that channel's; 0 is the speaker

  BNEXT_DEVICE explicit Role(const Launch& launch)
      : thread(thread_index()),
        channel(launch.merging.helpers.quotient(thread)),
        helper(launch.merging.helpers.remainder(thread)) {}

  template <class Slab>
  BNEXT_DEVICE bool speaks(const Slab& slab) const {
    return helper == 0 && channel < slab.channels;
  }
};

// Merges parts first, first + stride, ... below `count`, loading `at_once` together.
// get(index, exists, part) loads one part, or leaves it empty if `exists` is false. It returns
// false if the part has not arrived yet, and the whole batch is then loaded again.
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

// In a slab of several channels, each lane of each thread has a partial, and all must go through
// shared memory to reach their channel's helpers. Reserving room for that would shorten the ring.
// So the block borrows the ring's last slots, and keeps what they held in registers meanwhile.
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

  // Merges the calling helper's share of its channel's entries.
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

  // Call it after a barrier, so that no helper is still reading the entries.
  BNEXT_DEVICE void give_back() const {
    if (!launch_.loan.restores_data) return;
    BNEXT_UNROLL
    for (int row = 0; row < rows; ++row) own_pack(row) = held_[row];
  }

 private:
  BNEXT_DEVICE Pack& own_pack(uint32_t row) const {
    return *reinterpret_cast<Pack*>(memory_ + row / streams * launch_.slot_bytes +
                                    place_in_slot(thread_, streams, row % streams));
  }

  // Shuffles each 8 entries, so that neither the threads' writes nor the helpers' strided reads
  // meet in one bank of shared memory.
  BNEXT_DEVICE Entry* entry(uint32_t index) const {
    return reinterpret_cast<Entry*>(memory_) + (index ^ (index / 8 ^ index / 64) % 8);
  }

  const Launch& launch_;
  const uint32_t thread_ = thread_index();
  char* const memory_ = shared_memory(launch_.plan.memory.loan);
  Pack held_[rows] = {};
};

// Takes values from each channel's speaker to the lanes of that channel, through a cell in shared
// memory: the saved statistics before a backward's reduce, and the coefficients before a map.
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

  // Waits for every `put` of the block, then gives each lane the value of its channel.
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
