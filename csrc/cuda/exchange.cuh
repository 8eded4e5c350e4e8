// Moves per-channel values between a block's threads. Thread c speaks for the slab's channel c.
// Every thread of the block must call these together. Merges have a fixed order.
#pragma once

#include "cuda/slab.cuh"
#include "math/partials.h"

namespace bnext::cuda {

inline constexpr int merge_radix = 8;

// Merges get(first), get(first + stride), ... below `count`.
template <class Partial, class Get>
BNEXT_DEVICE Partial merge_strided(int first, int stride, int count, Get get) {
  constexpr int at_once =
      sizeof(Partial) > pack_bytes ? merge_radix / 2 : merge_radix;  // registers
  Partial parts[at_once + 1] = {};
  BNEXT_NO_UNROLL
  for (int index = first; index < count; index += at_once * stride) {
    BNEXT_UNROLL
    for (int i = 0; i < at_once; ++i) {
      parts[i + 1] = index + i * stride < count ? get(index + i * stride) : Partial{};
    }
    parts[0] = merge(parts);
  }
  return parts[0];
}

BNEXT_DEVICE int merge_groups(int parts) { return (parts + merge_radix - 1) / merge_radix; }

// Each channel has `helpers` threads with a partial: thread t helps channel t mod slab_channels.
template <class Partial>
BNEXT_DEVICE Partial merge_helpers(const Launch& launch, int helpers, Partial own,
                                   Partial* scratch) {
  const Divisor& by_channels = launch.by_slab_channels;
  const int helper = by_channels.quotient(thread_index());
  const int channel = by_channels.remainder(thread_index());
  while (helpers > 1) {
    if (helper < helpers) scratch[thread_index()] = own;
    block_barrier();
    const int count = helpers;
    helpers = merge_groups(count);
    if (helper < helpers) {
      own = merge_strided<Partial>(helper, helpers, count,
                                   [&](int i) { return scratch[i * by_channels.value + channel]; });
    }
  }
  return own;
}

// Merges get(channel, 0) to get(channel, count - 1), for every channel at once.
template <class Partial, class Get>
BNEXT_DEVICE Partial merge_per_channel(const Launch& launch, int channels, int count,
                                       Partial* scratch, Get get) {
  const Divisor& by_channels = launch.by_slab_channels;
  const int helper = by_channels.quotient(thread_index());
  const int channel = by_channels.remainder(thread_index());
  const int available = by_channels.quotient(launch.plan.threads);
  const int helpers = merge_groups(count) < available ? merge_groups(count) : available;
  Partial own{};
  if (helper < helpers && channel < channels) {
    own = merge_strided<Partial>(helper, helpers, count, [&](int i) { return get(channel, i); });
  }
  return merge_helpers(launch, helpers, own, scratch);
}

// Merges the partials of every thread's lanes. With several channels they need more room than can
// be spared, so the start of the ring is lent for it, while registers hold what was there.
template <class Partial, int lanes, class Slab>
BNEXT_DEVICE Partial merge_lanes(const Launch& launch, const Slab& slab,
                                 const Partial (&partials)[lanes], char* ring, Partial* scratch) {
  constexpr int borrowed = sizeof partials / pack_bytes;
  static_assert(borrowed <= reduce_depth(false));
  const uint32_t threads = launch.plan.threads;
  if (launch.plan.tiling.slab_channels == 1) {
    block_barrier();  // others may still be reading the scratch
    return merge_helpers(launch, threads, merge(partials), scratch);
  }
  Pack* const cells = reinterpret_cast<Pack*>(ring) + thread_index();
  // The exclusive or spreads a thread's lanes over the banks.
  const auto entry = [&](uint32_t thread, uint32_t lane) -> Partial& {
    return reinterpret_cast<Partial*>(ring)[lane * threads + (thread ^ lane)];
  };

  Pack held[borrowed];
  BNEXT_UNROLL
  for (int i = 0; i < borrowed; ++i) held[i] = cells[i * threads];
  block_barrier();
  BNEXT_UNROLL
  for (int lane = 0; lane < lanes; ++lane) entry(thread_index(), lane) = partials[lane];
  block_barrier();
  const Partial total = merge_per_channel(launch, slab.channels, slab.entries_per_channel(),
                                          scratch, [&](int channel, int nth) {
                                            const uint32_t index = slab.entry(channel, nth);
                                            return entry(index / lanes, index % lanes);
                                          });
  block_barrier();
  BNEXT_UNROLL
  for (int i = 0; i < borrowed; ++i) cells[i * threads] = held[i];
  return total;
}

// Gives each lane the value of its channel.
template <class Value, int lanes, class Slab>
BNEXT_DEVICE void broadcast(const Slab& slab, const Value& value, void* scratch,
                            Value (&per_lane)[lanes]) {
  Value* const table = static_cast<Value*>(scratch);
  block_barrier();
  if (int(thread_index()) < slab.channels) table[thread_index()] = value;
  block_barrier();
  BNEXT_UNROLL
  for (int lane = 0; lane < lanes; ++lane) per_lane[lane] = table[slab.channel_of(lane)];
}

}  // namespace bnext::cuda
