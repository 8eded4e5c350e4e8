// Loads and stores of each dtype, a pack at a time.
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

// The inverse of spread. The lower halves are dropped.
BNEXT_INLINE Register gather(Words low, Words high) {
#if defined(__AVX512F__)
  const Words index =
      Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x40004 + 0x30001;
  return _mm512_permutex2var_epi16(Register(low), Register(index), Register(high));
#elif defined(BNEXT_X86)
  using Signed = Vector<int32_t>;
  Register packed =
      BNEXT_X86(packs_epi32)(Register(Signed(low) >> 16), Register(Signed(high) >> 16));
#ifdef __AVX2__
  packed = _mm256_permute4x64_epi64(packed, 0xd8);
#endif
  return packed;
#else
  const Words both[] = {low >> 16, high >> 16};
  Vector<uint32_t, 32> wide;
  std::memcpy(&wide, both, sizeof wide);
  return Register(__builtin_convertvector(wide, Vector<uint16_t>));
#endif
}

// These three keep the 16-bit format in the upper half of a lane, and round to nearest even.
BNEXT_INLINE Words round_to_bfloat16(Floats value) {
  const Words bits = Words(value);
  // All ones is a NaN too.
  return (bits + 0x7fff + (bits >> 16 & 1)) | Words(value != value);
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
    return {{gather(round_to_bfloat16(pack.low), round_to_bfloat16(pack.high))}};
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
