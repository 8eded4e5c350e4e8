// Each activation's value and gradient, as functions of its input z. NaN in z stays NaN in the
// value.
#pragma once

#include "math/scalar.h"
#include "problem.h"

namespace bnext::BNEXT_TARGET {

struct Identity {
  template <class F>
  BNEXT_INLINE F value(F z) const {
    return z;
  }
  template <class F>
  BNEXT_INLINE F gradient(F, F g) const {
    return g;
  }
};

struct Relu {
  template <class F>
  BNEXT_INLINE F value(F z) const {
    return at_least(z, F{});
  }
  // The gate bit is the opposite of this. As in torch, the gradient passes where z is NaN.
  template <class F>
  BNEXT_INLINE auto blocks(F z) const {
    return z <= F{};
  }
  template <class F>
  BNEXT_INLINE F gradient(F z, F g) const {
    return blocks(z) ? F{} : g;
  }
};

// relu, and relu6 with a ceiling.
struct Clamp {
  float ceiling;

  BNEXT_INLINE explicit Clamp(ActivationKind kind)
      : ceiling(kind == ActivationKind::relu6 ? 6.f : INFINITY) {}

  template <class F>
  BNEXT_INLINE F value(F z) const {
    return at_most(Relu{}.value(z), splat<F>(ceiling));
  }
  // relu's gradient also passes where z is infinite.
  template <class F>
  BNEXT_INLINE auto blocks(F z) const {
    return Relu{}.blocks(z) | (z >= splat<F>(ceiling < INFINITY ? ceiling : NAN));
  }
  template <class F>
  BNEXT_INLINE F gradient(F z, F g) const {
    return blocks(z) ? F{} : g;
  }
};

template <class Real>
struct LeakyRelu {
  Real negative_slope;

  template <class F>
  BNEXT_INLINE F value(F z) const {
    return gradient(z, z);
  }
  template <class F>
  BNEXT_INLINE F gradient(F z, F g) const {
    return z > F{} ? g : g * negative_slope;
  }
  // One element's share of the gradient of negative_slope.
  template <class F>
  BNEXT_INLINE F slope_gradient(F z, F g) const {
    return z > F{} ? F{} : g * z;
  }
};

// Stands for a LeakyRelu in each channel, which the kernel makes from that channel's slope.
struct Prelu {};

template <class Real>
struct Elu {
  Real alpha;

  template <class F>
  BNEXT_INLINE F value(F z) const {
    return z > F{} ? z : exponential_minus_one(at_most(z, F{})) * alpha;
  }
  template <class F>
  BNEXT_INLINE F gradient(F z, F g) const {
    return z > F{} ? g : g * alpha * exponential(at_most(z, F{}));
  }
};

struct Hardswish {
  template <class F>
  BNEXT_INLINE F value(F z) const {
    const F ramp = mul_add(z, splat<F>(1. / 6), splat<F>(0.5));
    return z <= splat<F>(-3) ? z * F{} : z * at_most(ramp, splat<F>(1));
  }
  template <class F>
  BNEXT_INLINE F gradient(F z, F g) const {
    const F inside = g * mul_add(z, splat<F>(1. / 3), splat<F>(0.5));
    return z <= splat<F>(-3) ? F{} : z < splat<F>(3) ? inside : g;
  }
};

struct Sigmoid {
  template <class F>
  BNEXT_INLINE F value(F z) const {
    return reciprocal(splat<F>(1) + exponential(-z));
  }
  template <class F>
  BNEXT_INLINE F gradient(F z, F g) const {
    const F s = value(z);
    return g * mul_add(-s, s, s);
  }
};

struct Silu {
  template <class F>
  BNEXT_INLINE F value(F z) const {
    return z * Sigmoid{}.value(z);
  }
  template <class F>
  BNEXT_INLINE F gradient(F z, F g) const {
    const F s = Sigmoid{}.value(z);
    return g * mul_add(z, mul_add(-s, s, s), s);
  }
};

struct Tanh {
  // Through expm1, to keep the relative precision near zero.
  template <class F>
  BNEXT_INLINE F value(F z) const {
    const F e = exponential_minus_one(at_most(z + z, splat<F>(40)));
    return e * reciprocal(e + splat<F>(2));
  }
  template <class F>
  BNEXT_INLINE F gradient(F z, F g) const {
    return Sigmoid{}.gradient(z + z, g * splat<F>(4));
  }
};

// z * tanh(log(1 + e)) with e = exp(z). That tanh is n / (n + 2) with n = e * (e + 2), and its
// slope is 4 e (e + 1) / (n + 2)^2. Beyond `highest` it rounds to 1, and n could overflow.
struct Mish {
  static constexpr double highest = 21;

  template <class F>
  BNEXT_INLINE F value(F z) const {
    const F e = exponential(at_most(z, splat<F>(highest))), n = e * (e + splat<F>(2));
    return z * (n * reciprocal(n + splat<F>(2)));
  }
  template <class F>
  BNEXT_INLINE F gradient(F z, F g) const {
    z = at_most(z, splat<F>(highest));
    const F e = exponential(z), n = e * (e + splat<F>(2)), r = reciprocal(n + splat<F>(2));
    return g * r * mul_add(z * splat<F>(4), mul_add(e, e, e) * r, n);
  }
};

// z * (1 + tanh(u)) / 2 is z * sigmoid(2 u), with 2 u = z * (linear + cubic * z^2).
struct GeluTanh {
  static constexpr double linear = 1.5957691216057308, cubic = linear * 0.044715;

  template <class F>
  BNEXT_INLINE F gate(F z) const {
    return Sigmoid{}.value(z * mul_add(z * z, splat<F>(cubic), splat<F>(linear)));
  }
  template <class F>
  BNEXT_INLINE F value(F z) const {
    return z * gate(z);
  }
  template <class F>
  BNEXT_INLINE F gradient(F z, F g) const {
    const F s = gate(z);
    const F inner_slope = mul_add(z * z, splat<F>(3 * cubic), splat<F>(linear));
    return g * mul_add(z * mul_add(-s, s, s), inner_slope, s);
  }
};

// z times the normal distribution function. That function and the slope each mirror about 1/2, so
// both are fitted at -|z|, by polynomials that minimise the absolute error: 2e-7 in the value and
// 7e-7 in the slope for float, and 2e-13 and 8e-13 for double.
struct Gelu {
  // The probability beyond `distance`.
  template <class F>
  BNEXT_INLINE F tail(F distance) const {
    if constexpr (sizeof(Lane<F>) == 4) {
      return exponential(polynomial(distance, 2.03125398e-05, -0.000504872187, 0.0054932789,
                                    -0.0368380613, -0.318140772, -0.797905267, -0.693146788));
    } else {
      return exponential(
          polynomial(distance, 3.6654649007190065e-13, -1.8342004986794613e-11,
                     4.157520079898705e-10, -5.654614453862165e-09, 5.131608940333915e-08,
                     -3.2366429273556196e-07, 1.395620325401271e-06, -3.4908884954235997e-06,
                     -9.854348208081846e-07, 5.173083654548469e-05, -0.0002118425866191325,
                     3.694411311441634e-05, 0.004782107813931629, -0.03633559871208842,
                     -0.3183098868413887, -0.7978845607644333, -0.6931471805603131));
    }
  }
  // The slope at -distance, over tail(distance).
  template <class F>
  BNEXT_INLINE F slope_factor(F distance) const {
    if constexpr (sizeof(Lane<F>) == 4) {
      return polynomial(distance, 0.000120776995, -0.00253199661, 0.0220257126, -0.110598557,
                        -0.636239771, -0.797907753, 0.999999299);
    } else {
      return polynomial(distance, 6.46945418939283e-12, -2.970750734523858e-10,
                        6.168721610465575e-09, -7.671030547540748e-08, 6.347858552540774e-07,
                        -3.6369780968491313e-06, 1.4171934331206845e-05, -3.1843729655852245e-05,
                        -7.300005241533537e-06, 0.0003615768496833379, -0.0012707414073482538,
                        0.00018462361848157658, 0.019128435176500164, -0.10900678959990151,
                        -0.6366197753299436, -0.7978845606470186, 0.9999999999987992);
    }
  }
  // From a function's fit at -|z| to its value at z. Beyond the fits' range it is 0 or 1.
  template <class F>
  BNEXT_INLINE F mirror(F z, F distance, F fit) const {
    fit = distance > splat<F>(sizeof(Lane<F>) == 4 ? 6.5 : 8.5) ? F{} : fit;
    return z > F{} ? splat<F>(1) - fit : fit;
  }
  template <class F>
  BNEXT_INLINE F value(F z) const {
    const F distance = at_least(z, -z);
    return z * mirror(z, distance, tail(distance));
  }
  template <class F>
  BNEXT_INLINE F gradient(F z, F g) const {
    const F distance = at_least(z, -z);
    return g * mirror(z, distance, tail(distance) * slope_factor(distance));
  }
};

// Every activation after those that ActivationKind names: its name in Python, its functor, and
// whether that takes an exponential.
// clang-format off
#define BNEXT_ACTIVATIONS(row)                        \
  row(leaky_relu, LeakyRelu<Real>{parameter}, false)  \
  row(elu, Elu<Real>{parameter}, true)                \
  row(silu, Silu{}, true)                             \
  row(hardswish, Hardswish{}, false)                  \
  row(gelu, Gelu{}, true)                             \
  row(gelu_tanh, GeluTanh{}, true)                    \
  row(sigmoid, Sigmoid{}, true)                       \
  row(tanh, Tanh{}, true)                             \
  row(mish, Mish{}, true)                             \
  row(prelu, Prelu{}, false)
// clang-format on

#define BNEXT_NAME(name, functor, smooth) #name,
#define BNEXT_PLACE(name, functor, smooth) name,
#define BNEXT_SMOOTH(name, functor, smooth) smooth,
#define BNEXT_CASE(name, functor, smooth) \
  case Listed::name: return use(functor);

inline constexpr const char* activation_names[] = {"identity", "relu", "relu6",
                                                   BNEXT_ACTIVATIONS(BNEXT_NAME)};
enum class Listed : uint8_t { identity, relu, relu6, BNEXT_ACTIVATIONS(BNEXT_PLACE) };

// Whether the activation takes more time than memory does.
inline bool is_smooth(Activation activation) {
  constexpr bool smooth[] = {false, false, false, BNEXT_ACTIVATIONS(BNEXT_SMOOTH)};
  return smooth[int(activation.kind)];
}

// Calls `use` with the activation's functor. Real is the compute type's scalar.
template <class Real, class Use>
BNEXT_INLINE void with_activation(Activation activation, Use&& use) {
  const Real parameter = Real(activation.parameter);
  switch (Listed(activation.kind)) {
    case Listed::identity: return use(Identity{});
    case Listed::relu:
    case Listed::relu6: return use(Clamp(activation.kind)); BNEXT_ACTIVATIONS(BNEXT_CASE)
  }
}

}  // namespace bnext::BNEXT_TARGET
