#include "binding/operators.h"

#include "binding/call.h"
#include "binding/device.h"
#include "binding/layout.h"

namespace bnext {

Within profiled(const char* entry_point, Activation activation, bool adds) {
  if (!is_true(torch().is_profiling)) return Within({});
  return Within(torch().label(entry_point, activations()[int(activation.kind)], adds));
}

namespace {

// What every entry point starts from. It keeps alive whatever the problem points to.
struct Inputs {
  const Call& call;
  Tensor given_x;
  Layout layout;
  Device device;
  Tensor x, residual, mask, slope;

  Inputs(const Call& call, py::handle strides)
      : call(call),
        given_x(Tensor::read(call.x)),
        layout(given_x, call.weight, call.bias, strides),
        device(given_x),
        x(layout.elements(given_x)),
        residual(layout.elements(Tensor::read(call.residual))),
        mask(layout.mask(Tensor::read(call.mask))),
        slope(Tensor::read(call.extras.slope)) {}

  template <class Direction>
  Direction problem() const {
    Direction problem{};
    problem.shape = layout.shape();
    problem.dtype = layout.dtype();
    problem.activation = call.activation;
    problem.batch_stats = call.batch_stats;
    problem.x = x.data();
    problem.residual = residual.data();
    problem.mask = static_cast<const uint8_t*>(mask.data());
    problem.negative_slope = layout.channels(slope);
    return problem;
  }

  void* stats(const Tensor& table) const {
    return layout.table(table, {stats_rows, layout.shape().channels});
  }

  int64_t gate_bytes() const { return device.gate_bytes(layout.shape(), layout.dtype()); }

  template <class Direction>
  void run(Direction problem, int64_t partial_rows) const {
    if (call.gather.is_none() || !problem.batch_stats) return device.run(problem);
    const int64_t channels = problem.shape.channels;
    const Tensor local = x.new_empty({partial_rows, channels}, layout.compute_dtype());
    problem.stage = Stage::reduce;
    problem.partials = layout.table(local, {partial_rows, channels});
    problem.ranks = 1;
    device.run(problem);

    const Tensor all = Tensor::read(call.gather(local.object()));
    require(all && all.rank() == 3 && all.size(0) > 0, "gather gave no partials");
    problem.stage = Stage::apply;
    problem.own_partial = layout.table(Tensor::write(local.object()), {partial_rows, channels});
    problem.ranks = all.size(0);
    problem.partials = layout.table(all, {problem.ranks, partial_rows, channels});
    device.run(problem);
  }
};

// The parameters and buffers, from which a forward problem gets its statistics.
struct Layer {
  Tensor weight, bias, mean, variance, counter, stats;

  Layer(const Inputs& inputs, bool saves, Forward& problem) {
    const Call& call = inputs.call;
    const Layout& layout = inputs.layout;
    const bool batch_stats = call.batch_stats;
    const auto running = [&](py::handle object, Tensor& buffer) {
      buffer = batch_stats ? Tensor::write(object) : Tensor::read(object);
      const ChannelVector vector = layout.channels(buffer);
      require(!buffer || !buffer.requires_grad(), "a running statistic requires grad");
      require(!buffer || !batch_stats || vector.stride != 0 || buffer.elements() <= 1,
              "a running statistic overlaps itself");
      return vector;
    };
    problem.weight = layout.channels(weight = Tensor::read(call.weight));
    problem.bias = layout.channels(bias = Tensor::read(call.bias));
    problem.running_mean = running(call.running_mean, mean);
    problem.running_var = running(call.running_var, variance);
    if (batch_stats) counter = Tensor::write(call.counter);
    problem.counter = static_cast<int64_t*>(counter.data());
    problem.cumulative = batch_stats && mean && !call.momentum;
    problem.momentum = call.momentum.value_or(0);
    problem.eps = call.eps;
    require(bool(mean) == bool(variance) && (mean || batch_stats),
            "a running statistic is missing");
    require(!counter || (counter.has_type(dlpack::signed_integer, 64) && counter.elements() == 1 &&
                         counter.device() == inputs.x.device()),
            "the counter has the wrong shape, dtype or device");
    require(counter || !problem.cumulative, "the cumulative average needs a counter");
    require(batch_stats ? call.eps > 0 : call.eps >= 0, "eps is out of range");
    require(
        !batch_stats || problem.shape.per_channel() != 1 || inputs.mask || !call.gather.is_none(),
        "there is only one value per channel");
    if (!saves) return;
    stats = inputs.x.new_empty({stats_rows, problem.shape.channels}, layout.compute_dtype());
    problem.stats = inputs.stats(stats);
  }
};

// What a forward problem's map writes.
struct Outputs {
  Tensor y, gates;

  Outputs(Inputs& inputs, bool gated, Forward& problem) : y(inputs.layout.new_output()) {
    require(!gated || problem.activation.is_clamp(), "this activation has no gates");
    if (gated) gates = y.new_empty({inputs.gate_bytes()}, torch().uint8);
    problem.adds_last = inputs.call.extras.adds_last && problem.residual;
    problem.y = y.data();
    problem.gates = static_cast<uint8_t*>(gates.data());
  }
};

}  // namespace

py::tuple forward(py::handle call_tuple, bool saves, bool gated, py::handle strides) {
  const Call call = Call::of(call_tuple);
  const Within event = profiled("forward", call.activation, !call.residual.is_none());
  Inputs inputs(call, strides);
  auto problem = inputs.problem<Forward>();
  const Layer layer(inputs, saves, problem);
  const Outputs outputs(inputs, gated, problem);
  inputs.run(problem, forward_partial_rows);
  return py::make_tuple(outputs.y.object(), layer.stats.object(), outputs.gates.object());
}

py::object statistics(py::handle call_tuple) {
  Call call = Call::of(call_tuple);
  call.residual = Py_None;
  call.activation = {};
  call.extras = {};
  const Within event = profiled("statistics", {}, false);
  const Inputs inputs(call, Py_None);
  auto problem = inputs.problem<Forward>();
  const Layer layer(inputs, true, problem);
  inputs.run(problem, forward_partial_rows);
  return layer.stats.object();
}

py::tuple apply(py::handle saved_tuple, bool gated) {
  const Saved saved = Saved::of(saved_tuple);
  const Within event = profiled("apply", saved.call.activation, !saved.call.residual.is_none());
  Inputs inputs(saved.call, saved.strides);
  const Tensor stats = Tensor::read(saved.stats);
  auto problem = inputs.problem<Forward>();
  // With a variance of 1 and no eps, running statistics give back these very coefficients.
  const DType real = problem.dtype == DType::f64 ? DType::f64 : DType::f32;
  const auto row = [&, top = static_cast<char*>(inputs.stats(stats))](int index) {
    return ChannelVector{top + index * problem.shape.channels * element_bytes(real), 1, real};
  };
  problem.batch_stats = false;
  problem.running_mean = row(row_mean_hi);
  problem.weight = row(row_scale);
  problem.bias = row(row_shift);
  const Outputs outputs(inputs, gated, problem);
  inputs.device.run(problem);
  return py::make_tuple(outputs.y.object(), outputs.gates.object());
}

static py::tuple run_backward(py::handle saved_tuple, py::handle grad_object,
                              py::handle needs_tuple, bool owns_grad) {
  Saved saved = Saved::of(saved_tuple);
  const Needs needs = Needs::of(needs_tuple);
  Call& call = saved.call;
  const Tensor weight = Tensor::describe(call.weight), bias = Tensor::describe(call.bias);
  const Tensor stats = Tensor::read(saved.stats), gates = Tensor::read(saved.gates);
  const bool activated = call.activation.kind != ActivationKind::identity;
  const bool recomputes = activated && !gates;
  const Within event = profiled("backward", call.activation, needs.residual);
  require(!call.extras.adds_last, "backward takes the layer as if nothing were added last");
  if (!recomputes) call.residual = Py_None;
  // Without x, the gradient takes its place, and whatever is computed from that goes unused.
  const bool has_x = !call.x.is_none();
  require(has_x || !(call.batch_stats || needs.weight || recomputes), "the input is missing");
  if (!has_x) call.x = grad_object;
  Inputs inputs(call, saved.strides);
  Layout& layout = inputs.layout;
  const Tensor grad = has_x ? layout.elements(Tensor::read(grad_object)) : inputs.x;
  require(bool(grad), "the gradient is missing");
  require((weight || !needs.weight) && (bias || !needs.bias) && (inputs.slope || !needs.slope),
          "a parameter is missing");
  require(!gates || (call.activation.is_clamp() && gates.has_type(dlpack::unsigned_integer, 8) &&
                     gates.has_sizes({inputs.gate_bytes()}) && gates.is_contiguous() &&
                     gates.device() == grad.device() && uintptr_t(gates.data()) % 16 == 0),
          "the gates do not belong to this input");

  const bool residual_is_grad = !activated && !inputs.mask;
  if (owns_grad && !(needs.residual && residual_is_grad)) layout.give_away(grad);
  const Tensor grad_x = needs.x ? layout.new_output() : Tensor();
  const Tensor grad_residual = needs.residual && !residual_is_grad ? layout.new_output() : Tensor();
  const Tensor grad_weight = needs.weight ? weight.empty_like() : Tensor();
  const Tensor grad_bias = needs.bias ? bias.empty_like() : Tensor();
  const int64_t channels = layout.shape().channels;
  const Tensor grad_slope =
      needs.slope ? grad.new_empty({channels}, layout.compute_dtype()) : Tensor();

  auto problem = inputs.problem<Backward>();
  problem.stats = inputs.stats(stats);
  problem.gates = static_cast<uint8_t*>(gates.data());
  problem.grad = grad.data();
  problem.grad_x = grad_x.data();
  problem.grad_residual = grad_residual.data();
  problem.grad_weight = layout.channels(grad_weight);
  problem.grad_bias = layout.channels(grad_bias);
  problem.grad_slope = layout.channels(grad_slope);
  inputs.run(problem, backward_partial_rows);
  const py::object by_residual = needs.residual && residual_is_grad
                                     ? py::reinterpret_borrow<py::object>(grad_object)
                                     : grad_residual.object();
  if (inputs.slope) {
    return py::make_tuple(grad_x.object(), grad_weight.object(), grad_bias.object(), by_residual,
                          grad_slope.object());
  }
  return py::make_tuple(grad_x.object(), grad_weight.object(), grad_bias.object(), by_residual);
}

py::tuple backward(py::handle saved, py::handle grad, py::handle needs) {
  return run_backward(saved, grad, needs, false);
}

py::tuple backward_over(py::handle saved, py::handle grad, py::handle needs) {
  return run_backward(saved, grad, needs, true);
}

int64_t gate_bytes(py::handle like_object, int64_t outer, int64_t channels, int64_t inner) {
  const Tensor like = Tensor::describe(like_object);
  require(like && like.dtype(), "the input is not a floating-point tensor");
  require(outer >= 0 && channels >= 0 && inner >= 0 && double(outer) * channels * inner < 0x1p62,
          "the sizes are out of range");
  return Device(like).gate_bytes({outer, channels, inner}, *like.dtype());
}

}  // namespace bnext
