// Each activation's value and gradient, as functions of its input z. NaN in z stays NaN in the value.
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
};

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

struct Gelu {
  // The normal distribution function, given bell = exp(-z^2 / 2). Its tail is bell * t * P(t) with
  // t = 1 / (1 + k |z|), where P is a Chebyshev fit (mpmath.chebyfit) up to |z| = 6 for float and 10
  // for double. The absolute errors are 1.1e-7 and 2.4e-15.
  template <class F>
  BNEXT_INLINE F distribution(F z, F bell) const {
    constexpr bool single = sizeof(Lane<F>) == 4;
    const F t = reciprocal(mul_add(at_least(z, -z), splat<F>(single ? 0.25 : 0.2), splat<F>(1)));
    F fit;
    if constexpr (single) {
      fit = polynomial(t, -0.0956129375, 0.35979935, -0.3008575, 0.314235446, 0.0069794855,
                       0.117210749, 0.0982453843);
    } else {
      fit = polynomial(t, 0.004405361162936561, -0.03932243288039236, 0.15011004502202954,
                       -0.3170110048597872, 0.4086216806110708, -0.3487077754864212,
                       0.1945627145416094, -0.027342402872884364, 0.0025228046607089867,
                       0.06578943611805246, 0.034986094983271314, 0.0659514092761168,
                       0.06911249088822362, 0.07675817767061802, 0.07977438881246245,
                       0.0797890123523875);
    }
    const F tail = bell * t * fit;
    return z > F{} ? splat<F>(1) - tail : tail;
  }
  template <class F>
  BNEXT_INLINE F value(F z) const {
    return z * distribution(z, exponential(z * z * splat<F>(-0.5)));
  }
  template <class F>
  BNEXT_INLINE F gradient(F z, F g) const {
    const F bell = exponential(z * z * splat<F>(-0.5));
    return g * mul_add(z * bell, splat<F>(0.3989422804014327), distribution(z, bell));
  }
};

// Calls `use` with the activation's functor. Real is the compute type's scalar.
template <class Real, class Use>
BNEXT_INLINE void with_activation(Activation activation, Use&& use) {
  switch (activation.kind) {
    case ActivationKind::identity: return use(Identity{});
    case ActivationKind::relu:
    case ActivationKind::relu6: return use(Clamp(activation.kind));
    case ActivationKind::leaky_relu: return use(LeakyRelu<Real>{Real(activation.parameter)});
    case ActivationKind::elu: return use(Elu<Real>{Real(activation.parameter)});
    case ActivationKind::silu: return use(Silu{});
    case ActivationKind::hardswish: return use(Hardswish{});
    case ActivationKind::gelu: return use(Gelu{});
    case ActivationKind::gelu_tanh: return use(GeluTanh{});
    case ActivationKind::sigmoid: return use(Sigmoid{});
    case ActivationKind::tanh: return use(Tanh{});
  }
}

}  // namespace bnext::BNEXT_TARGET
