// The element types, and their conversion to and from packs of the compute type.
#pragma once

#include "cpu/vector.h"
#include "problem.h"

namespace bnext::BNEXT_TARGET {

enum class Half : uint16_t {};
enum class BFloat16 : uint16_t {};

template <class T>
using RealOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Calls `use` with a value of the dtype's element type.
template <class Use>
BNEXT_INLINE auto with_element_type(DType dtype, Use&& use) {
  switch (dtype) {
    case DType::f64: return use(double{});
    case DType::f32: return use(float{});
    case DType::f16: return use(Half{});
    default: return use(BFloat16{});
  }
}

// Two vectors: one whole register of 16-bit elements, and two independent chains for a sum.
template <class Real>
struct Pack {
  static constexpr int size = 2 * lanes<Real>;
  Vector<Real> low, high;
};

// A pack's elements as they lie in memory.
using Register = Vector<long long>;
template <class T>
struct Stored {
  static constexpr int registers = sizeof(T) == 2 ? 1 : 2;
  Register part[registers];
};

using Words = Vector<uint32_t>;

// Each 16-bit element in the upper half of its own lane.
BNEXT_INLINE Pack<float> spread(Register elements) {
#if defined(__AVX512F__)
  const Words index = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16;
  return {
      Floats(_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, Register(index), elements)),
      Floats(_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, Register(index + (16 << 16)), elements))};
#elif defined(BNEXT_X86)
#ifdef __AVX2__
  elements = _mm256_permute4x64_epi64(elements, 0xd8);
#endif
  return {Floats(BNEXT_X86(unpacklo_epi16)(Register{}, elements)),
          Floats(BNEXT_X86(unpackhi_epi16)(Register{}, elements))};
#else
  const auto wide = __builtin_convertvector(Vector<uint16_t>(elements), Vector<uint32_t, 32>) << 16;
  return read_as<Pack<float>>(&wide);
#endif
}

#ifdef __AVX2__

// Rounds to nearest even, after parting the upper and lower halves so that each step serves a pack.
BNEXT_INLINE Register to_bfloat16(const Pack<float>& pack) {
  using Halves = Vector<uint16_t>;
#ifdef __AVX512F__
  const Words index =
      Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x40004 + 0x20000;
  const Register low = Register(pack.low), high = Register(pack.high);
  const Register lower = _mm512_permutex2var_epi16(low, Register(index), high);
  const Register upper = _mm512_permutex2var_epi16(low, Register(index + 0x10001), high);
#else
  const Register order{0x0d0c090805040100, 0x0f0e0b0a07060302, 0x0d0c090805040100,
                       0x0f0e0b0a07060302};
  const Register low = _mm256_shuffle_epi8(Register(pack.low), order);
  const Register high = _mm256_shuffle_epi8(Register(pack.high), order);
  const Register lower = _mm256_unpacklo_epi64(low, high), upper = _mm256_unpackhi_epi64(low, high);
#endif
  // The average is (lower + 0x7fff + odd) / 2, whose top bit is the carry.
  const Halves carry =
      Halves(BNEXT_X86(avg_epu16)(lower, Register((Halves(upper) & 1) | 0x7ffe))) >> 15;
  // Only a NaN could wrap round, at 0x7fff or 0xffff.
  const Register rounded =
      BNEXT_X86(max_epu16)(BNEXT_X86(adds_epi16)(upper, Register(carry)), upper);
#ifdef __AVX512F__
  return rounded;
#else
  return _mm256_permute4x64_epi64(rounded, 0xd8);
#endif
}

#else

// The inverse of spread. The lower halves are dropped.
BNEXT_INLINE Register gather(Words low, Words high) {
#ifdef BNEXT_X86
  using Signed = Vector<int32_t>;
  return _mm_packs_epi32(Register(Signed(low) >> 16), Register(Signed(high) >> 16));
#else
  const Words both[] = {low >> 16, high >> 16};
  Vector<uint32_t, 32> wide;
  std::memcpy(&wide, both, sizeof wide);
  return Register(__builtin_convertvector(wide, Vector<uint16_t>));
#endif
}

// These round to nearest even. All ones is a NaN in both formats.
BNEXT_INLINE Register to_bfloat16(const Pack<float>& pack) {
  const auto round = [](Floats value) BNEXT_INLINE_LAMBDA {
    const Words bits = Words(value);
    return (bits + 0x7fff + (bits >> 16 & 1)) | Words(value != value);
  };
  return gather(round(pack.low), round(pack.high));
}

BNEXT_INLINE Words round_to_half(Floats value) {
  const Words sign = Words(value) & 0x80000000;
  const Floats size = at_most(Floats(Words(value) ^ sign), splat<Floats>(65536));
  // Adding 2^13 times the leading power of two rounds to float16's precision, subnormals included.
  const Floats step = at_least(Floats(Words(size) & 0x7f800000), splat<Floats>(0x1p-14)) * 0x1p13f;
  const Words rounded = Words(size + step) - Words(step);
  const Words exponent = (Words(step) >> 23) - (127 + 13 - 14);
  return sign | ((exponent << 10) + rounded) << 16 | Words(value != value);
}

BNEXT_INLINE Floats from_half(Floats spread_bits) {
  const Words sign = Words(spread_bits) & 0x80000000;
  const Words bits = ((Words(spread_bits) ^ sign) >> 3) + ((127 - 15) << 23);
  const Floats normal = Floats(bits);
  const Floats size = normal < 0x1p-14f ? normal + normal - 0x1p-14f : normal;
  return Floats(sign | Words(size) | (Words(normal >= 65536.f) & 0x7f800000));
}

#endif

template <class T>
BNEXT_INLINE Pack<RealOf<T>> widen(const Stored<T>& stored) {
  [[maybe_unused]] const Register first = stored.part[0];
  if constexpr (std::is_floating_point_v<T>) {
    return {Vector<T>(first), Vector<T>(stored.part[1])};
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return spread(first);
  } else {
#if defined(__AVX512F__)
    return {_mm512_cvtph_ps(_mm512_castsi512_si256(first)),
            _mm512_cvtph_ps(_mm512_extracti64x4_epi64(first, 1))};
#elif defined(__AVX2__)
    return {_mm256_cvtph_ps(_mm256_castsi256_si128(first)),
            _mm256_cvtph_ps(_mm256_extracti128_si256(first, 1))};
#elif defined(__aarch64__)
    return {vcvt_f32_f16(vget_low_f16(float16x8_t(first))), vcvt_high_f32_f16(float16x8_t(first))};
#else
    const Pack<float> bits = spread(first);
    return {from_half(bits.low), from_half(bits.high)};
#endif
  }
}

template <class T>
BNEXT_INLINE Stored<T> narrow(const Pack<RealOf<T>>& pack) {
  if constexpr (std::is_floating_point_v<T>) {
    return {{Register(pack.low), Register(pack.high)}};
  } else if constexpr (std::is_same_v<T, BFloat16>) {
#ifdef __AVX512BF16__
    return {{Register(_mm512_cvtne2ps_pbh(pack.high, pack.low))}};
#else
    return {{to_bfloat16(pack)}};
#endif
  } else {
#if defined(__AVX512F__)
    return {{_mm512_inserti64x4(_mm512_castsi256_si512(_mm512_cvtps_ph(pack.low, 0)),
                                _mm512_cvtps_ph(pack.high, 0), 1)}};
#elif defined(__AVX2__)
    return {{_mm256_set_m128i(_mm256_cvtps_ph(pack.high, 0), _mm256_cvtps_ph(pack.low, 0))}};
#elif defined(__aarch64__)
    return {{Register(vcvt_high_f16_f32(vcvt_f16_f32(pack.low), pack.high))}};
#else
    return {{gather(round_to_half(pack.low), round_to_half(pack.high))}};
#endif
  }
}

}  // namespace bnext::BNEXT_TARGET
