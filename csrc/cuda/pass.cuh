// What the forward and backward functors share.
#pragma once

#include "cuda/ring.cuh"
#include "math/activations.h"
#include "math/coefficients.h"

namespace bnext::cuda {

using namespace BNEXT_TARGET;

template <DType dtype, Variant variant>
struct Pass {
  static constexpr bool checked = variant == Variant::checked;
  // The planner gives relu and relu6 to the clamp variant, unless they need checks.
  static constexpr bool may_gate = variant == Variant::clamp || checked;
  using Elements = Format<dtype>;
  using Real = typename Elements::Real;
  using Values = typename Elements::Values;
  using Tile = Slab<dtype, checked>;
  static constexpr int lanes = Elements::lanes;

  template <class Use>
  static BNEXT_DEVICE void with_functor(Activation activation, Use use) {
    if constexpr (variant == Variant::plain)
      use(Identity{});
    else if constexpr (variant == Variant::clamp)
      use(Clamp(activation.kind));
    else
      with_activation<Real>(activation, use);
  }

  // The activation's input. Backward must get the same bits as forward did.
  template <class PerLane>
  static BNEXT_DEVICE Values before_activation(const Problem& problem, const Loaded& loaded,
                                               const PerLane (&per_lane)[lanes]) {
    Values z = Elements::unpack(*loaded.x);
    BNEXT_UNROLL
    for (int lane = 0; lane < lanes; ++lane) z[lane] = per_lane[lane].affine(z[lane]);
    if (problem.residual) {
      const Values residual = Elements::unpack(*static_cast<const Pack*>(loaded.side));
      BNEXT_UNROLL
      for (int lane = 0; lane < lanes; ++lane) z[lane] += residual[lane];
    }
    return z;
  }
};

}  // namespace bnext::cuda
