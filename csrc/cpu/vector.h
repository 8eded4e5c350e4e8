// This build's vector type, and its overloads of the primitives in math/scalar.h.
// Include it before the formulas.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __x86_64__
// GCC 12 warns about the deliberately undefined vectors inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "math/scalar.h"

#define BNEXT_INLINE_LAMBDA __attribute__((always_inline))

namespace bnext::BNEXT_TARGET {

#if defined(__AVX512F__)
inline constexpr int vector_bytes = 64;
#define BNEXT_X86(name) _mm512_##name
#elif defined(__AVX2__)
inline constexpr int vector_bytes = 32;
#define BNEXT_X86(name) _mm256_##name
#else
inline constexpr int vector_bytes = 16;
#ifdef __x86_64__
#define BNEXT_X86(name) _mm_##name
#endif
#endif

template <class T, int Bytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes)));
};
template <class T, int Bytes = vector_bytes>
using Vector = typename VectorOf<T, Bytes>::type;
using Floats = Vector<float>;
using Doubles = Vector<double>;

template <class Real>
inline constexpr int lanes = vector_bytes / sizeof(Real);

template <class F>
using IfVector = std::enable_if_t<std::is_same_v<F, Floats> || std::is_same_v<F, Doubles>, F>;
template <class F>
inline constexpr bool is_single = sizeof(Lane<F>) == 4;
// Unsigned integers with the lanes of F.
template <class F>
using BitsOf = Vector<std::conditional_t<is_single<F>, uint32_t, uint64_t>>;

template <class To>
BNEXT_INLINE To read_as(const void* from) {
  To value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class From>
BNEXT_INLINE void write_to(void* to, From value) {
  std::memcpy(to, &value, sizeof value);
}

template <class F>
BNEXT_INLINE IfVector<F> mul_add(F a, F b, F c) {
#if defined(__FMA__)
  if constexpr (is_single<F>)
    return BNEXT_X86(fmadd_ps)(a, b, c);
  else
    return BNEXT_X86(fmadd_pd)(a, b, c);
#elif defined(__aarch64__)
  if constexpr (is_single<F>)
    return vfmaq_f32(c, a, b);
  else
    return vfmaq_f64(c, a, b);
#else
  return a * b + c;
#endif
}

template <class F>
BNEXT_INLINE IfVector<F> square_root(F value) {
#ifdef BNEXT_X86
  if constexpr (is_single<F>)
    return BNEXT_X86(sqrt_ps)(value);
  else
    return BNEXT_X86(sqrt_pd)(value);
#else
  for (int i = 0; i < lanes<Lane<F>>; ++i) value[i] = square_root<Lane<F>>(value[i]);
  return value;
#endif
}

template <class F>
BNEXT_INLINE IfVector<F> reciprocal(F value) {
  return 1 / value;
}

#ifdef BNEXT_X86
// These instructions return their second operand if either is NaN.
BNEXT_INLINE Floats at_least(Floats value, Floats bound) { return BNEXT_X86(max_ps)(bound, value); }
BNEXT_INLINE Floats at_most(Floats value, Floats bound) { return BNEXT_X86(min_ps)(bound, value); }
BNEXT_INLINE Doubles at_least(Doubles value, Doubles bound) {
  return BNEXT_X86(max_pd)(bound, value);
}
BNEXT_INLINE Doubles at_most(Doubles value, Doubles bound) {
  return BNEXT_X86(min_pd)(bound, value);
}
#endif

template <class F>
BNEXT_INLINE BitsOf<F> lane_bits() {
  BitsOf<F> bits{};
  BNEXT_UNROLL
  for (int i = 0; i < lanes<Lane<F>>; ++i) bits[i] = 1u << i;
  return bits;
}

// Lane i comes from `set` if bit i is set, else from `clear`.
template <class F>
BNEXT_INLINE F choose(uint32_t bits, F set, F clear) {
#ifdef __AVX512F__
  if constexpr (is_single<F>)
    return _mm512_mask_blend_ps(bits, clear, set);
  else
    return _mm512_mask_blend_pd(bits, clear, set);
#else
  // Both halves of a double test the same bit, because SSE2 cannot compare 64-bit integers.
  BitsOf<F> own = lane_bits<F>();
  if constexpr (!is_single<F>) own |= own << 32;
  const auto chosen = BitsOf<F>((Vector<uint32_t>(own) & bits) == Vector<uint32_t>(own));
  return F((chosen & BitsOf<F>(set)) | (~chosen & BitsOf<F>(clear)));
#endif
}

// One bit for each lane of a comparison of two Fs.
template <class F, class Comparison>
BNEXT_INLINE uint32_t to_bits(Comparison holds) {
#if defined(__AVX512F__)
  return is_single<F> ? _mm512_movepi32_mask(__m512i(holds)) : _mm512_movepi64_mask(__m512i(holds));
#elif defined(BNEXT_X86)
  return is_single<F> ? BNEXT_X86(movemask_ps)(Floats(holds))
                      : BNEXT_X86(movemask_pd)(Doubles(holds));
#else
  const BitsOf<F> own = BitsOf<F>(holds) & lane_bits<F>();
  uint32_t bits = 0;
  for (int i = 0; i < lanes<Lane<F>>; ++i) bits += own[i];
  return bits;
#endif
}

template <class V>
BNEXT_INLINE Lane<V> sum_lanes(V value) {
  if constexpr (sizeof value == 2 * sizeof(Lane<V>)) {
    return value[0] + value[1];
  } else {
    Vector<Lane<V>, sizeof value / 2> halves[2];
    std::memcpy(halves, &value, sizeof value);
    return sum_lanes(halves[0] + halves[1]);
  }
}

}  // namespace bnext::BNEXT_TARGET
