#include "binding/pooling.h"

#include "binding/call.h"
#include "binding/device.h"
#include "binding/operators.h"
#include "pool_problem.h"

namespace bnext {
namespace {

Pooling describe(const Tensor& full, const Tensor& pooled, const Tensor& taps, int size,
                 int padding) {
  require((size == 2 && padding == 0) || (size == 3 && (padding == 0 || padding == 1)),
          "there is no kernel for this window");
  require(full && full.rank() == 4 && full.dtype() && full.elements() > 0 && full.is_standard(),
          "the full-size tensor has the wrong shape, strides or dtype");
  const bool planar = full.is_contiguous();
  const auto matches = [&](const Tensor& other) {
    return other && other.rank() == 4 && other.size(0) == full.size(0) &&
           other.size(1) == full.size(1) && other.device() == full.device() &&
           (planar ? other.is_contiguous() : other.is_channels_last());
  };
  require(matches(pooled) && pooled.dtype() == full.dtype(),
          "the pooled tensor has the wrong shape, strides, dtype or device");
  require(!taps || (matches(taps) && taps.has_sizes_of(pooled) &&
                    taps.has_type(dlpack::unsigned_integer, 8)),
          "the taps have the wrong shape, strides, dtype or device");
  for (const int axis : {2, 3}) {
    require(pooled.size(axis) > 0 && 2 * (pooled.size(axis) - 1) - padding < full.size(axis),
            "a window lies outside the image");
  }
  const int64_t samples = full.size(0), channels = full.size(1), area = full.size(2) * full.size(3);
  Pooling problem{};
  problem.shape = planar ? Shape{samples, channels, area} : Shape{samples * area, channels, 1};
  problem.dtype = *full.dtype();
  problem.images = planar ? samples * channels : samples;
  problem.height = full.size(2);
  problem.width = full.size(3);
  problem.depth = planar ? 1 : channels;
  problem.pooled_height = pooled.size(2);
  problem.pooled_width = pooled.size(3);
  problem.size = size;
  problem.padding = padding;
  problem.taps = static_cast<uint8_t*>(taps.data());
  return problem;
}

}  // namespace

void pool(py::handle call_tuple, py::handle stats_object, int size, int padding,
          py::handle y_object, py::handle taps_object) {
  static const std::vector<std::string> names = activations();
  const Call call = Call::of(call_tuple);
  const Within event = profiled("pool", call.activation, false);
  const Tensor x = Tensor::read(call.x), stats = Tensor::read(stats_object);
  const Tensor y = Tensor::write(y_object), taps = Tensor::write(taps_object);
  Pooling problem = describe(x, y, taps, size, padding);
  const Activation activation = call.activation;
  const bool leaks = names[int(activation.kind)] == "leaky_relu";
  require(leaks || activation.is_clamp() || activation.kind == ActivationKind::identity,
          "a pool is not fused with this activation");
  require(call.residual.is_none() && call.mask.is_none(), "a pool takes no residual and no mask");
  require(stats && stats.has_sizes({stats_rows, x.size(1)}) && stats.is_contiguous() &&
              stats.dtype() == (problem.dtype == DType::f64 ? DType::f64 : DType::f32) &&
              stats.device() == x.device(),
          "the statistics have the wrong shape, strides, dtype or device");
  problem.from = x.data();
  problem.to = y.data();
  problem.stats = stats.data();
  problem.clamp = leaks ? ActivationKind::identity : activation.kind;
  problem.negative_slope = leaks ? activation.parameter : 1;
  Device(x).run(problem);
}

void unpool(py::handle grad_object, py::handle taps_object, int size, int padding,
            py::handle full_object) {
  const Within event = profiled("unpool", {}, false);
  const Tensor grad = Tensor::read(grad_object), taps = Tensor::read(taps_object);
  const Tensor full = Tensor::write(full_object);
  require(bool(taps), "the taps are missing");
  Pooling problem = describe(full, grad, taps, size, padding);
  problem.backward = true;
  problem.from = grad.data();
  problem.to = full.data();
  Device(full).run(problem);
}

}  // namespace bnext
