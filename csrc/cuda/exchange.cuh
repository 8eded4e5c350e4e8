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
  Partial parts[merge_radix + 1] = {};
  for (int index = first; index < count; index += merge_radix * stride) {
    BNEXT_UNROLL
    for (int i = 0; i < merge_radix; ++i) {
      parts[i + 1] = index + i * stride < count ? get(index + i * stride) : Partial{};
    }
    parts[0] = merge(parts);
  }
  return parts[0];
}

// Merges get(channel, 0) to get(channel, count - 1), for every channel at once.
template <class Partial, class Get>
BNEXT_DEVICE Partial merge_per_channel(const Launch& launch, int channels, int count,
                                       Partial* scratch, Get get) {
  const Divisor& by_channels = launch.by_slab_channels;
  const int helper = by_channels.quotient(thread_index());
  const int channel = by_channels.remainder(thread_index());
  const auto groups = [](int parts) { return (parts + merge_radix - 1) / merge_radix; };
  const int available = by_channels.quotient(launch.plan.threads);
  int helpers = groups(count) < available ? groups(count) : available;

  Partial total{};
  if (helper < helpers && channel < channels) {
    total = merge_strided<Partial>(helper, helpers, count, [&](int i) { return get(channel, i); });
  }
  while (helpers > 1) {
    if (helper < helpers) scratch[thread_index()] = total;
    block_barrier();
    count = helpers;
    helpers = groups(count);
    if (helper < helpers) {
      total = merge_strided<Partial>(helper, helpers, count, [&](int i) {
        return scratch[i * by_channels.value + channel];
      });
    }
  }
  return total;
}

// Merges the partials of every thread's lanes. They need more room than can be spared, so the start
// of the ring is lent for it, while registers hold what was there.
template <class Partial, int lanes, class Slab>
BNEXT_DEVICE Partial merge_lanes(const Launch& launch, const Slab& slab,
                                 const Partial (&partials)[lanes], char* ring, Partial* scratch) {
  constexpr int borrowed = sizeof partials / pack_bytes;
  static_assert(borrowed <= reduce_depth(false));
  const uint32_t threads = launch.plan.threads;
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
  const Partial total = merge_per_channel(
      launch, slab.channels, slab.entries_per_channel(), scratch, [&](int channel, int nth) {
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
