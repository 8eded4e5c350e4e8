// The primitives that the formulas are written in, for float and double.
//
// A formula is a template on F: a scalar on CUDA, a compiler vector on the CPU. A back end with
// vectors declares its overloads of these primitives before it includes the formulas.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#include <type_traits>
#include <utility>

#ifdef __CUDACC__
#define BNEXT_INLINE __host__ __device__ __forceinline__
#define BNEXT_UNROLL _Pragma("unroll")
#else
#define BNEXT_INLINE inline __attribute__((always_inline))
#define BNEXT_UNROLL _Pragma("GCC unroll 32")
#endif

// Each build of the formulas has its own namespace. Otherwise the linker could hand the baseline
// build an AVX-512 copy of a template that they share.
#ifndef BNEXT_TARGET
#error "define BNEXT_TARGET as the name of this build's namespace"
#endif

namespace bnext::BNEXT_TARGET {

template <class F, class = void>
struct LaneOf {
  using type = F;
};
template <class F>
struct LaneOf<F, std::void_t<decltype(std::declval<F>()[0])>> {
  using type = std::decay_t<decltype(std::declval<F>()[0])>;
};
template <class F>
using Lane = typename LaneOf<F>::type;

template <class F>
BNEXT_INLINE F splat(double value) {
  return Lane<F>(value) - F{};
}

template <class To, class From>
BNEXT_INLINE To same_bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Unsigned integers with the lanes of F, whose lanes are floats.
template <class F>
struct WordsOf {
  typedef uint32_t type __attribute__((vector_size(sizeof(F))));
};
template <>
struct WordsOf<float> {
  using type = uint32_t;
};

template <class F>
using IfScalar = std::enable_if_t<std::is_floating_point_v<F>, F>;

// Explicit, so that backward recomputes the forward's value to the bit.
template <class F>
BNEXT_INLINE IfScalar<F> mul_add(F a, F b, F c) {
#if defined(__CUDA_ARCH__) || defined(__FMA__) || defined(__aarch64__)
  return fma(a, b, c);
#else
  return a * b + c;
#endif
}

template <class F>
BNEXT_INLINE IfScalar<F> square_root(F value) {
  return sqrt(value);
}

// Within 2 ulp, for 1 <= value; may give 0 for a subnormal result.
template <class F>
BNEXT_INLINE IfScalar<F> reciprocal(F value) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<F, float>) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
  }
#endif
  return 1 / value;
}

// May give 0 for a subnormal result.
template <class F>
BNEXT_INLINE IfScalar<F> exponential(F value) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<F, float>) {
    value *= float(M_LOG2E);
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
  }
#endif
  return exp(value);
}

template <class F>
BNEXT_INLINE IfScalar<F> exponential_minus_one(F value) {
  return expm1(value);
}

template <class F, class... Rest>
BNEXT_INLINE IfScalar<F> polynomial(F t, double highest, Rest... rest) {
  F result = splat<F>(highest);
  ((result = mul_add(result, t, splat<F>(rest))), ...);
  return result;
}

// These two keep a NaN in `value`, and serve scalars and vectors alike.
template <class F>
BNEXT_INLINE F at_least(F value, F bound) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<F, float>) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(bound));
    return value;
  }
#endif
  return bound > value ? bound : value;
}

template <class F>
BNEXT_INLINE F at_most(F value, F bound) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<F, float>) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(bound));
    return value;
  }
#endif
  return bound < value ? bound : value;
}

}  // namespace bnext::BNEXT_TARGET
