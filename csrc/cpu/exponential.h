// The vector overloads of the polynomial and the exponentials. Include it before the formulas.
#pragma once

#include "cpu/vector.h"

namespace bnext::BNEXT_TARGET {

// Estrin's scheme, on coefficients from the lowest. It takes a few more operations than Horner's,
// but its chain of dependent ones is short enough for the processor to overlap.
template <class F, int N>
BNEXT_INLINE F estrin(F t, const F (&coefficients)[N]) {
  if constexpr (N == 1) {
    return coefficients[0];
  } else {
    F pairs[(N + 1) / 2];
    BNEXT_UNROLL
    for (int i = 0; i < N / 2; ++i)
      pairs[i] = mul_add(coefficients[2 * i + 1], t, coefficients[2 * i]);
    if constexpr (N % 2) pairs[N / 2] = coefficients[N - 1];
    return estrin(t * t, pairs);
  }
}

template <class F, class... Coefficients>
BNEXT_INLINE IfVector<F> polynomial(F t, Coefficients... from_highest) {
  F coefficients[sizeof...(from_highest)];
  int index = sizeof...(from_highest);
  ((coefficients[--index] = splat<F>(from_highest)), ...);
  return estrin(t, coefficients);
}

constexpr double taylor_of_exp2(int n) { return n == 0 ? 1 : taylor_of_exp2(n - 1) * M_LN2 / n; }
template <int N>
inline constexpr double taylor = taylor_of_exp2(N);

// (2^t - 1) / t for |t| <= 1/2, and with a last coefficient of 1, 2^t. The first is a minimax fit
// and the second Taylor's series. Their relative errors in 2^t are 1.7e-7 and 2.4e-16.
template <class F, class... Last>
BNEXT_INLINE F exp2_series(F t, Last... last) {
  if constexpr (is_single<F>) {
    return polynomial(t, 0.00133335381, 0.00966624543, 0.0555050038, 0.240223512, 0.693147123,
                      last...);
  } else {
    return polynomial(t, taylor<12>, taylor<11>, taylor<10>, taylor<9>, taylor<8>, taylor<7>,
                      taylor<6>, taylor<5>, taylor<4>, taylor<3>, taylor<2>, taylor<1>, last...);
  }
}

// exp(value) = 2^whole * 2^fraction, with |fraction| <= 1/2.
template <class F>
struct SplitExponent {
  F whole, fraction;

#ifdef __AVX512F__
  BNEXT_INLINE explicit SplitExponent(F value) {
    value *= splat<F>(M_LOG2E);
    if constexpr (is_single<F>)
      fraction = _mm512_reduce_ps(value, _MM_FROUND_NO_EXC);
    else
      fraction = _mm512_reduce_pd(value, _MM_FROUND_NO_EXC);
    whole = value - fraction;
  }
  BNEXT_INLINE F scaled(F value) const {
    if constexpr (is_single<F>)
      return _mm512_scalef_ps(value, whole);
    else
      return _mm512_scalef_pd(value, whole);
  }
#else
  static constexpr int mantissa = is_single<F> ? 23 : 52, bias = is_single<F> ? 127 : 1023;

  BNEXT_INLINE explicit SplitExponent(F value) {
    // At these bounds 2^whole comes out as 0 and infinity.
    value = at_most(at_least(value * splat<F>(M_LOG2E), splat<F>(-bias)), splat<F>(bias + 1));
    // Adding this rounds to an integer, and leaves it biased in the low bits.
    const F rounder = splat<F>(1.5 * double(uint64_t{1} << mantissa) + bias);
    whole = value + rounder;
    fraction = value - (whole - rounder);
  }
  BNEXT_INLINE F scaled(F value) const { return value * F(BitsOf<F>(whole) << mantissa); }
#endif
};

template <class F>
BNEXT_INLINE IfVector<F> exponential(F value) {
  const SplitExponent<F> split(value);
  return split.scaled(exp2_series(split.fraction, 1.));
}

// For values whose exponential is finite.
template <class F>
BNEXT_INLINE IfVector<F> exponential_minus_one(F value) {
  const SplitExponent<F> split(value);
  const F power = split.scaled(splat<F>(1));
  return mul_add(power, split.fraction * exp2_series(split.fraction), power - 1);
}

}  // namespace bnext::BNEXT_TARGET
