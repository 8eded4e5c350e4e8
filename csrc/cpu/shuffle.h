// Moving values between the lanes of vectors, and between lanes and bytes.
#pragma once

#include <utility>

#include "cpu/vector.h"

namespace bnext::BNEXT_TARGET {

template <int first, int pair_step, int odd_step, class V, size_t... lane>
BNEXT_INLINE V pick(V a, V b, std::index_sequence<lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (first + lane / 2 * pair_step + lane % 2 * odd_step)...);
#else
  using Places = decltype(a < b);
  return __builtin_shuffle(a, b, Places{(first + lane / 2 * pair_step + lane % 2 * odd_step)...});
#endif
}

// Lanes of `a` followed by `b`, in pairs that are `pair_step` apart.
template <int first, int pair_step, int odd_step, class V>
BNEXT_INLINE V pick(V a, V b) {
  return pick<first, pair_step, odd_step>(a, b, std::make_index_sequence<lanes<Lane<V>>>{});
}

// Each lane's left neighbour. `before` is the previous vector of the row.
template <class V>
BNEXT_INLINE V to_the_left(V before, V own) {
  return pick<lanes<Lane<V>> - 1, 2, 1>(before, own);
}

// Reads one byte for each lane of a vector of integers.
template <class V>
BNEXT_INLINE V widen_bytes(const uint8_t* from) {
#ifdef __AVX2__
  if constexpr (sizeof(Lane<V>) == 4) {
    __m128i bytes{};
    std::memcpy(&bytes, from, lanes<int32_t>);
    return V(BNEXT_X86(cvtepu8_epi32)(bytes));
  }
#endif
  return __builtin_convertvector(read_as<Vector<uint8_t, lanes<Lane<V>>>>(from), V);
}

// The lanes are from 0 to 255.
template <class Bytes, class V>
BNEXT_INLINE Bytes narrow_to_bytes(V values) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (sizeof(Lane<V>) == 4) {
    const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(values)),
                                           _mm256_extracti128_si256(__m256i(values), 1));
    return same_bits<Bytes>(_mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)));
  }
#endif
  return __builtin_convertvector(values, Bytes);
}

}  // namespace bnext::BNEXT_TARGET
