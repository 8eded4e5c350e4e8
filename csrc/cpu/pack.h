// Loads and stores of each dtype, a pack at a time.
#pragma once

#include "cpu/convert.h"

namespace bnext::BNEXT_TARGET {

template <class T>
BNEXT_INLINE Pack<RealOf<T>> load(const T* from) {
  Stored<T> stored;
  stored.part[0] = read_as<Register>(from);
  if constexpr (Stored<T>::registers == 2) stored.part[1] = read_as<Register>(from + lanes<T>);
  return widen(stored);
}

template <class T>
BNEXT_INLINE void store(T* to, const Pack<RealOf<T>>& pack) {
  const Stored<T> stored = narrow<T>(pack);
  write_to(to, stored.part[0]);
  if constexpr (Stored<T>::registers == 2) write_to(to + lanes<T>, stored.part[1]);
}

// Writes past the cache, to an aligned address. Call end_streaming() before another thread reads.
template <class T>
BNEXT_INLINE void stream(T* to, const Pack<RealOf<T>>& pack) {
#ifdef BNEXT_X86
  const Stored<T> stored = narrow<T>(pack);
  BNEXT_X86(stream_ps)(reinterpret_cast<float*>(to), Floats(stored.part[0]));
  if constexpr (Stored<T>::registers == 2) {
    BNEXT_X86(stream_ps)(reinterpret_cast<float*>(to + lanes<T>), Floats(stored.part[1]));
  }
#else
  store(to, pack);
#endif
}

BNEXT_INLINE void end_streaming() {
#ifdef BNEXT_X86
  _mm_sfence();
#endif
}

constexpr uint32_t first_lanes(int count) { return uint32_t((uint64_t{1} << count) - 1); }

// The first `count` elements, fewer than a pack. The other lanes are unspecified. `roomy` says that
// a whole pack may be read.
template <class T>
BNEXT_INLINE Pack<RealOf<T>> load_first(const T* from, int count, [[maybe_unused]] bool roomy) {
#ifdef __AVX512F__
  const uint32_t bits = first_lanes(count);
  if constexpr (sizeof(T) == 2) {
    return widen(Stored<T>{{_mm512_maskz_loadu_epi16(bits, from)}});
  } else if constexpr (sizeof(T) == 4) {
    return {_mm512_maskz_loadu_ps(bits, from), _mm512_maskz_loadu_ps(bits >> 16, from + 16)};
  } else {
    return {_mm512_maskz_loadu_pd(bits, from), _mm512_maskz_loadu_pd(bits >> 8, from + 8)};
  }
#else
  T copy[Pack<RealOf<T>>::size];
  if (__builtin_expect(!roomy, 0)) {
    // Not memcpy: a call would make the loop around it spill its vectors.
    for (int i = 0; i < Pack<RealOf<T>>::size; ++i) copy[i] = from[i < count ? i : 0];
    from = copy;
  }
  return load(from);
#endif
}

// Copies `count` elements, from 1 to 2 * Piece, as two pieces that may overlap.
template <int Piece, class T>
BNEXT_INLINE void copy_few(T* to, const T* from, int count) {
  if constexpr (Piece > 1) {
    if (count < Piece) return copy_few<Piece / 2>(to, from, count);
  }
  std::memcpy(to, from, Piece * sizeof(T));
  std::memcpy(to + count - Piece, from + count - Piece, Piece * sizeof(T));
}

template <class T>
BNEXT_INLINE void store_first(T* to, int count, const Pack<RealOf<T>>& pack) {
#ifdef __AVX512F__
  const uint32_t bits = first_lanes(count);
  if constexpr (sizeof(T) == 2) {
    _mm512_mask_storeu_epi16(to, bits, narrow<T>(pack).part[0]);
  } else if constexpr (sizeof(T) == 4) {
    _mm512_mask_storeu_ps(to, bits, pack.low);
    _mm512_mask_storeu_ps(to + 16, bits >> 16, pack.high);
  } else {
    _mm512_mask_storeu_pd(to, bits, pack.low);
    _mm512_mask_storeu_pd(to + 8, bits >> 8, pack.high);
  }
#else
  T copy[Pack<RealOf<T>>::size];
  store(copy, pack);
  copy_few<lanes<RealOf<T>>>(to, copy, count);
#endif
}

template <class Real>
BNEXT_INLINE Pack<Real> choose(uint32_t bits, const Pack<Real>& set, const Pack<Real>& clear) {
  return {choose(bits, set.low, clear.low), choose(bits >> lanes<Real>, set.high, clear.high)};
}

// Zeroes the lanes whose bit is clear.
template <class Real>
BNEXT_INLINE Pack<Real> keep(uint32_t bits, const Pack<Real>& pack) {
  return choose(bits, pack, Pack<Real>{});
}

}  // namespace bnext::BNEXT_TARGET
