#include "binding/operators.h"

#include "binding/device.h"
#include "binding/layout.h"

namespace bnext {
namespace {

Activation make_activation(int code, double parameter) {
  require(code >= 0 && code < int(std::size(activation_names)), "unknown activation");
  return {ActivationKind(code), parameter};
}

// What both directions start from. It keeps alive whatever the problem points to.
struct Call {
  Tensor given_x;
  Layout layout;
  Device device;
  Tensor x, residual, mask;

  Call(py::handle x_object, const Tensor& weight, const Tensor& bias, py::handle residual_object,
       py::handle mask_object)
      : given_x(Tensor::read(x_object)),
        layout(given_x, weight, bias),
        device(given_x),
        x(layout.elements(given_x)),
        residual(layout.elements(Tensor::read(residual_object))),
        mask(layout.mask(Tensor::read(mask_object))) {}

  Problem problem(Activation activation, bool batch_stats) const {
    Problem problem{};
    problem.shape = layout.shape();
    problem.dtype = layout.dtype();
    problem.activation = activation;
    problem.batch_stats = batch_stats;
    problem.x = x.data();
    problem.residual = residual.data();
    problem.mask = static_cast<const uint8_t*>(mask.data());
    return problem;
  }

  Tensor output(py::handle into) {
    if (into.is_none()) return layout.new_output();
    const Tensor given = Tensor::write(into);
    require(layout.elements(given).data() == given.data(), "an output has the wrong strides");
    return given;
  }

  int64_t gate_bytes() const { return device.gate_bytes(layout.shape(), layout.dtype()); }

  template <class Direction>
  void run(Direction problem, py::handle gather, int64_t partial_rows) const {
    if (gather.is_none() || !problem.batch_stats) return device.run(problem);
    const int64_t channels = problem.shape.channels;
    const Tensor local = x.new_empty({partial_rows, channels}, layout.compute_dtype());
    problem.stage = Stage::reduce;
    problem.partials = layout.table(local, {partial_rows, channels});
    problem.ranks = 1;
    device.run(problem);

    const Tensor all = Tensor::read(gather(local.object()));
    require(all && all.rank() == 3 && all.size(0) > 0, "gather gave no partials");
    problem.stage = Stage::apply;
    problem.own_partial = layout.table(Tensor::write(local.object()), {partial_rows, channels});
    problem.ranks = all.size(0);
    problem.partials = layout.table(all, {problem.ranks, partial_rows, channels});
    device.run(problem);
  }
};

ChannelVector running_statistic(const Layout& layout, const Tensor& buffer, bool updated) {
  const ChannelVector vector = layout.channels(buffer);
  require(!buffer || !buffer.requires_grad(), "a running statistic requires grad");
  require(!buffer || !updated || vector.stride != 0 || buffer.elements() <= 1,
          "a running statistic overlaps itself");
  return vector;
}

}  // namespace

py::tuple forward(py::handle x, py::handle weight_object, py::handle bias_object,
                  py::handle residual, py::handle mask, py::handle mean_object,
                  py::handle var_object, py::handle counter_object, bool batch_stats,
                  std::optional<double> momentum, double eps, int activation,
                  double activation_parameter, int keep, py::handle gather, py::handle into_y) {
  const Tensor weight = Tensor::read(weight_object), bias = Tensor::read(bias_object);
  const auto open_buffer = batch_stats ? Tensor::write : Tensor::read;
  const Tensor mean = open_buffer(mean_object), var = open_buffer(var_object);
  const Tensor counter = batch_stats ? Tensor::write(counter_object) : Tensor();
  Call call(x, weight, bias, residual, mask);
  Layout& layout = call.layout;

  Forward problem{};
  static_cast<Problem&>(problem) =
      call.problem(make_activation(activation, activation_parameter), batch_stats);
  problem.weight = layout.channels(weight);
  problem.bias = layout.channels(bias);
  problem.running_mean = running_statistic(layout, mean, batch_stats);
  problem.running_var = running_statistic(layout, var, batch_stats);
  problem.counter = static_cast<int64_t*>(counter.data());
  problem.cumulative = batch_stats && mean && !momentum;
  problem.momentum = momentum.value_or(0);
  problem.eps = eps;
  require(bool(mean) == bool(var) && (mean || batch_stats), "a running statistic is missing");
  require(!counter || (counter.has_type(dlpack::signed_integer, 64) && counter.elements() == 1 &&
                       counter.device() == call.x.device()),
          "the counter has the wrong shape, dtype or device");
  require(counter || !problem.cumulative, "the cumulative average needs a counter");
  require(batch_stats ? eps > 0 : eps >= 0, "eps is out of range");
  require(!batch_stats || problem.shape.per_channel() != 1 || call.mask || !gather.is_none(),
          "there is only one value per channel");

  const Tensor y = call.output(into_y);
  problem.y = y.data();
  Tensor stats, gates;
  if (keep >= 1) {
    stats = y.new_empty({stats_rows, problem.shape.channels}, layout.compute_dtype());
    problem.stats = layout.table(stats, {stats_rows, problem.shape.channels});
  }
  if (keep >= 2 && call.residual && problem.activation.is_clamp()) {
    gates = y.new_empty({call.gate_bytes()}, torch().uint8);
    problem.gates = static_cast<uint8_t*>(gates.data());
  }
  call.run(problem, gather, forward_partial_rows);
  return py::make_tuple(y.object(), stats.object(), gates.object());
}

py::tuple backward(py::handle grad_object, py::handle x, py::handle weight_object,
                   py::handle bias_object, py::handle residual, py::handle mask,
                   py::handle stats_object, py::handle gates_object, bool batch_stats,
                   int activation_code, double activation_parameter, bool need_x, bool need_weight,
                   bool need_bias, bool need_residual, py::handle gather, py::handle into_x,
                   py::handle into_residual) {
  const Activation activation = make_activation(activation_code, activation_parameter);
  const bool activated = activation.kind != ActivationKind::identity;
  const Tensor weight = Tensor::describe(weight_object), bias = Tensor::describe(bias_object);
  const Tensor stats = Tensor::read(stats_object), gates = Tensor::read(gates_object);
  Call call(x, weight, bias, activated && !gates ? residual : py::handle(Py_None), mask);
  Layout& layout = call.layout;
  const Tensor grad = layout.elements(Tensor::read(grad_object));
  require(bool(grad), "the gradient is missing");
  require((weight || !need_weight) && (bias || !need_bias), "a parameter is missing");
  require(!gates || (activation.is_clamp() && gates.has_type(dlpack::unsigned_integer, 8) &&
                     gates.has_sizes({call.gate_bytes()}) && gates.is_contiguous() &&
                     gates.device() == grad.device() && uintptr_t(gates.data()) % 16 == 0),
          "the gates do not belong to this input");

  const bool residual_is_grad = !activated && !call.mask;
  const Tensor grad_x = need_x ? call.output(into_x) : Tensor();
  const Tensor grad_residual =
      need_residual && !residual_is_grad ? call.output(into_residual) : Tensor();
  const Tensor grad_weight = need_weight ? weight.empty_like() : Tensor();
  const Tensor grad_bias = need_bias ? bias.empty_like() : Tensor();

  Backward problem{};
  static_cast<Problem&>(problem) = call.problem(activation, batch_stats);
  problem.stats = layout.table(stats, {stats_rows, problem.shape.channels});
  problem.gates = static_cast<uint8_t*>(gates.data());
  problem.grad = grad.data();
  problem.grad_x = grad_x.data();
  problem.grad_residual = grad_residual.data();
  problem.grad_weight = layout.channels(grad_weight);
  problem.grad_bias = layout.channels(grad_bias);
  call.run(problem, gather, backward_partial_rows);
  return py::make_tuple(grad_x.object(), grad_weight.object(), grad_bias.object(),
                        need_residual && residual_is_grad
                            ? py::reinterpret_borrow<py::object>(grad_object)
                            : grad_residual.object());
}

int64_t gate_bytes(py::handle like_object, int64_t outer, int64_t channels, int64_t inner) {
  const Tensor like = Tensor::describe(like_object);
  require(like && like.dtype(), "the input is not a floating-point tensor");
  require(outer >= 0 && channels >= 0 && inner >= 0 && double(outer) * channels * inner < 0x1p62,
          "the sizes are out of range");
  return Device(like).gate_bytes({outer, channels, inner}, *like.dtype());
}

}  // namespace bnext
