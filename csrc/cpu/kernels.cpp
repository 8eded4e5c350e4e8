#include "cpu/kernels.h"

#include "cpu/exponential.h"
#include "cpu/tile.h"
// The formulas come after the vector primitives.
#include "math/activations.h"
#include "math/coefficients.h"

namespace bnext::BNEXT_TARGET {
namespace {

// A kernel's features are a template argument for the common calls, where a test per pack would
// show. The instance for `any_features` serves every other call.
constexpr unsigned any_features = ~0u;

template <unsigned Features>
BNEXT_INLINE bool has(const Operands& operands, unsigned feature) {
  return (Features == any_features ? operands.features : Features) & feature;
}

template <class Act>
constexpr bool is_clamp = std::is_same_v<Act, Relu> || std::is_same_v<Act, Clamp>;

template <class Act, class Real>
BNEXT_INLINE Act functor_for(Activation activation) {
  Act result = [] {
    if constexpr (std::is_same_v<Act, Clamp>)
      return Clamp(ActivationKind::relu);
    else
      return Act{};
  }();
  if constexpr (!std::is_empty_v<Act>) {
    with_activation<Real>(activation, [&](auto functor) BNEXT_INLINE_LAMBDA {
      if constexpr (std::is_same_v<decltype(functor), Act>) result = functor;
    });
  }
  return result;
}

// The activation of each vector of a strand's packs.
template <class Act, class T>
BNEXT_INLINE auto functor_pair(Act act, [[maybe_unused]] const Strand<T>& strand) {
  if constexpr (std::is_same_v<Act, Prelu>) {
    using Functor = LeakyRelu<Vector<RealOf<T>>>;
    const auto slope = strand.coefficient(row_negative_slope);
    return std::pair{Functor{slope.low}, Functor{slope.high}};
  } else {
    return std::pair{act, act};
  }
}

template <class Real>
BNEXT_INLINE Pack<Real> plus(const Pack<Real>& first, const Pack<Real>& second) {
  return {first.low + second.low, first.high + second.high};
}

// The coefficients of both vectors of a strand's packs.
template <class Real>
struct AffinePair {
  Affine<Vector<Real>> low, high;

  AffinePair() = default;

  template <class T>
  BNEXT_INLINE explicit AffinePair(const Strand<T>& strand) {
    const Pack<Real> mean = strand.coefficient(row_mean_hi), scale = strand.coefficient(row_scale),
                     shift = strand.coefficient(row_shift);
    low = {mean.low, scale.low, shift.low};
    high = {mean.high, scale.high, shift.high};
  }

  // The activation's input.
  template <class Step>
  BNEXT_INLINE Pack<Real> operator()(const Step& step, const Pack<Real>& x, bool add) const {
    const Pack<Real> z{low(x.low), high(x.high)};
    return add ? plus(z, step.read(step.operands.residual)) : z;
  }
};

template <class T, unsigned Features>
void moments(const Operands& given_operands, const Tile& given_tile) {
  using F = Vector<RealOf<T>>;
  const Operands operands = given_operands;
  const Tile tile = given_tile;
  for_each_strand<T>(operands, tile, [&](const Strand<T>& strand) BNEXT_INLINE_LAMBDA {
    const auto pivot = strand.coefficient(row_mean_hi);
    Moments<F> low{F{}, pivot.low, F{}, F{}}, high{F{}, pivot.high, F{}, F{}};
    strand.for_each_step([&](const auto& step) BNEXT_INLINE_LAMBDA {
      auto x = step.read(operands.x);
      if (has<Features>(operands, with_mask)) {
        x = choose(step.valid(), x, pivot);
      } else if (step.partial) {
        x = choose(step.present(), x, pivot);
      }
      low.add(x.low);
      high.add(x.high);
    });
    strand.add_to_sums(0, {low.sum, high.sum});
    strand.add_to_sums(1, {low.squares, high.squares});
  });
}

template <class T, class Act, unsigned Features>
void forward(const Operands& given_operands, const Tile& given_tile) {
  using Real = RealOf<T>;
  using F = Vector<Real>;
  const Operands operands = given_operands;
  const Tile tile = given_tile;
  const Act act = functor_for<Act, Real>(operands.activation);
  for_each_strand<T>(operands, tile, [&](const Strand<T>& strand) BNEXT_INLINE_LAMBDA {
    const AffinePair<Real> affine(strand);
    const auto acts = functor_pair(act, strand);
    strand.for_each_step([&](const auto& step) BNEXT_INLINE_LAMBDA {
      const auto z = affine(step, step.read(operands.x), has<Features>(operands, with_residual));
      if constexpr (is_clamp<Act>) {
        if (has<Features>(operands, with_gates)) {
          step.write_gates(
              ~(to_bits<F>(act.blocks(z.low)) | to_bits<F>(act.blocks(z.high)) << lanes<Real>));
        }
      }
      Pack<Real> y{acts.first.value(z.low), acts.second.value(z.high)};
      if (has<Features>(operands, with_late_residual)) y = plus(y, step.read(operands.residual));
      if (has<Features>(operands, with_mask)) y = keep(step.valid(), y);
      step.write(operands.output, y);
    });
  });
}

// With gates, Act is Identity.
template <class T, class Act, unsigned Features>
void backward(const Operands& given_operands, const Tile& given_tile) {
  using Real = RealOf<T>;
  using F = Vector<Real>;
  constexpr bool recomputes = !std::is_same_v<Act, Identity>, prelu = std::is_same_v<Act, Prelu>;
  const Operands operands = given_operands;
  const Tile tile = given_tile;
  const Act act = functor_for<Act, Real>(operands.activation);
  const auto with = [&](unsigned feature)
                        BNEXT_INLINE_LAMBDA { return has<Features>(operands, feature); };
  for_each_strand<T>(operands, tile, [&](const Strand<T>& strand) BNEXT_INLINE_LAMBDA {
    const AffinePair<Real> affine(strand);
    const auto acts = functor_pair(act, strand);
    Pack<Real> slope{}, intercept{}, by_negative_slope{};
    if (with(with_correction)) {
      slope = strand.coefficient(row_slope);
      intercept = strand.coefficient(row_intercept);
    }
    GradSums<F> low{}, high{};
    strand.for_each_step([&](const auto& step) BNEXT_INLINE_LAMBDA {
      Pack<Real> g = step.read(operands.grad), x{};
      const uint32_t valid = with(with_mask) ? step.valid() : step.present();
      const bool blanks = with(with_mask) || (step.partial && with(with_sums));
      if (recomputes || with(with_sums | with_correction)) x = step.read(operands.x);
      if constexpr (recomputes) {
        const Pack<Real> z = affine(step, x, with(with_residual));
        if constexpr (prelu) {
          const Pack<Real> share{acts.first.slope_gradient(z.low, g.low),
                                 acts.second.slope_gradient(z.high, g.high)};
          by_negative_slope = plus(by_negative_slope, blanks ? keep(valid, share) : share);
        }
        g = {acts.first.gradient(z.low, g.low), acts.second.gradient(z.high, g.high)};
      } else if (with(with_gates)) {
        g = keep(step.gates(), g);
      }
      if (blanks) g = keep(valid, g);
      if (with(with_sums)) {
        Pack<Real> offset{affine.low.offset(x.low), affine.high.offset(x.high)};
        if (blanks) offset = keep(valid, offset);
        low.add(g.low, offset.low);
        high.add(g.high, offset.high);
      }
      if (with(with_grad_residual)) step.write(operands.grad_residual, g);
      if (with(with_grad_x)) {
        Pack<Real> grad_x;
        if (with(with_correction)) {
          grad_x = {input_gradient(affine.low, {slope.low, intercept.low}, g.low, x.low),
                    input_gradient(affine.high, {slope.high, intercept.high}, g.high, x.high)};
        } else {
          grad_x = {input_gradient(affine.low, g.low), input_gradient(affine.high, g.high)};
        }
        if (with(with_mask)) grad_x = keep(valid, grad_x);
        step.write(operands.output, grad_x);
      }
    });
    if (with(with_sums)) {
      strand.add_to_sums(0, {low.grad, high.grad});
      strand.add_to_sums(1, {low.grad_offset, high.grad_offset});
      strand.add_to_sums(2, {low.offsets, high.offsets});
      if (prelu) strand.add_to_sums(3, by_negative_slope);
    }
  });
}

// Whether kernels for T are worth their time to compile with constant features. In float64, and on
// an x86 without AVX2, the arithmetic of a pack hides most of the tests.
#if defined(__x86_64__) && !defined(__AVX2__)
template <class T>
constexpr bool specialises = false;
#else
template <class T>
constexpr bool specialises = !std::is_same_v<T, double>;
#endif

// Calls instance(features), with `features` as a constant if it is among Common.
template <class T, unsigned... Common, class Instance>
Kernel specialise([[maybe_unused]] unsigned features, Instance instance) {
  Kernel kernel = instance(std::integral_constant<unsigned, any_features>{});
  if constexpr (specialises<T>) {
    ((features == Common ? kernel = instance(std::integral_constant<unsigned, Common>{}) : kernel),
     ...);
  }
  return kernel;
}

// Calls choose_kernel(element, functor) with values of the call's element and activation types.
template <class Choose>
Kernel dispatch([[maybe_unused]] DType dtype, Activation activation, Choose choose_kernel) {
  const auto for_element = [&](auto element) {
    // Without its ceiling, the commonest activation is a third cheaper.
    if (activation.kind == ActivationKind::relu) return choose_kernel(element, Relu{});
    Kernel kernel = nullptr;
    with_activation<RealOf<decltype(element)>>(
        activation, [&](auto functor) { kernel = choose_kernel(element, functor); });
    return kernel;
  };
#ifdef __AVX512BF16__
  return for_element(BFloat16{});
#else
  return with_element_type(dtype, for_element);
#endif
}

}  // namespace

Kernel moments_kernel(DType dtype, const Operands& operands) {
  return dispatch(dtype, {}, [&](auto element, auto) -> Kernel {
    using T = decltype(element);
    return operands.features & with_mask ? moments<T, with_mask> : moments<T, 0>;
  });
}

Kernel forward_kernel(DType dtype, const Operands& operands) {
  return dispatch(dtype, operands.activation, [&](auto element, auto functor) {
    using T = decltype(element);
    using Act = decltype(functor);
    const auto instance = [](auto features) -> Kernel {
      return forward<T, Act, decltype(features)::value>;
    };
    if constexpr (std::is_same_v<Act, Identity>) {
      return specialise<T, 0, with_mask, with_residual>(operands.features, instance);
    } else if constexpr (std::is_same_v<Act, Relu>) {
      return specialise<T, 0, with_mask, with_residual, with_residual | with_gates>(
          operands.features, instance);
    } else {
      return specialise<T, 0>(operands.features, instance);
    }
  });
}

Kernel backward_kernel(DType dtype, const Operands& operands) {
  constexpr unsigned trains = with_grad_x | with_correction;
  const Activation activation = operands.features & with_gates ? Activation{} : operands.activation;
  return dispatch(dtype, activation, [&](auto element, auto functor) {
    using T = decltype(element);
    using Act = decltype(functor);
    const auto instance = [](auto features) -> Kernel {
      return backward<T, Act, decltype(features)::value>;
    };
    if constexpr (std::is_same_v<Act, Identity>) {
      return specialise<T, with_sums, trains, with_mask | with_sums, with_mask | trains,
                        with_gates | with_sums, with_gates | trains,
                        with_gates | trains | with_grad_residual>(operands.features, instance);
    } else if constexpr (std::is_same_v<Act, Relu>) {
      return specialise<T, with_sums, trains, with_mask | with_sums, with_mask | trains>(
          operands.features, instance);
    } else {
      return specialise<T, with_sums, trains>(operands.features, instance);
    }
  });
}

}  // namespace bnext::BNEXT_TARGET
