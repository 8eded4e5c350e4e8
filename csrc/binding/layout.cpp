#include "binding/layout.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "binding/device.h"
#include "cuda/backend.h"

namespace bnext {
namespace {

std::vector<int> axes_outermost_first(const Tensor& tensor) {
  std::vector<int> axes(tensor.rank());
  std::iota(axes.begin(), axes.end(), 0);
  std::stable_sort(axes.begin(), axes.end(),
                   [&](int a, int b) { return tensor.stride(a) > tensor.stride(b); });
  return axes;
}

bool is_dense(const Tensor& tensor) {
  if (tensor.elements() == 0) return true;
  int64_t span = tensor.elements();
  for (const int axis : axes_outermost_first(tensor)) {
    span /= tensor.size(axis);
    if (tensor.size(axis) != 1 && tensor.stride(axis) != span) return false;
  }
  return true;
}

bool has_strides(const Tensor& tensor, py::handle strides) {
  require(PySequence_Check(strides.ptr()) && py::len(strides) == size_t(tensor.rank()),
          "the strides have the wrong length");
  int axis = 0;
  for (const py::handle stride : strides) {
    if (tensor.stride(axis++) != stride.cast<int64_t>()) return false;
  }
  return true;
}

bool runs_on_cpu(const Tensor& tensor) {
  return tensor.device().type == dlpack::cpu && !cuda::is_emulated();
}

Shape shape_of(const Tensor& dense) {
  const int64_t channels = dense.rank() < 2 ? 0 : dense.size(1);
  if (dense.elements() == 0) return {0, channels, 1};
  const int64_t inner = channels == 1 ? dense.elements() : dense.stride(1);
  return {dense.elements() / channels / inner, channels, inner};
}

}  // namespace

Layout::Layout(const Tensor& x, py::handle weight, py::handle bias, py::handle strides)
    : model_(x) {
  require(x && x.dtype(), "the input is not a floating-point tensor");
  require(x.rank() >= 2, "the input has no channel axis");
  dtype_ = *x.dtype();
  if (!x.is_standard() || !(strides.is_none() || has_strides(x, strides))) {
    model_ = Tensor::write(torch().empty_output(x.object(), weight, bias, strides));
    model_is_spare_ = true;
    require(model_ && model_.has_sizes_of(x) && model_.dtype() == dtype_ &&
                model_.device() == x.device() && is_dense(model_),
            "empty_output gave an unusable tensor");
  }
  shape_ = shape_of(model_);
}

py::handle Layout::compute_dtype() const {
  return dtype_ == DType::f64 ? torch().float64 : torch().float32;
}

Tensor Layout::new_output() {
  return std::exchange(model_is_spare_, false) ? model_ : model_.empty_like();
}

void Layout::give_away(const Tensor& tensor) {
  if (!runs_on_cpu(tensor) || model_is_copy_) return;
  model_ = tensor;
  model_is_spare_ = model_is_copy_ = true;
}

bool Layout::has_order(const Tensor& tensor) const {
  for (int axis = 0; axis < model_.rank(); ++axis) {
    if (model_.size(axis) != 1 && tensor.stride(axis) != model_.stride(axis)) return false;
  }
  return true;
}

Tensor Layout::elements(const Tensor& tensor) {
  if (!tensor) return tensor;
  require(
      tensor.has_sizes_of(model_) && tensor.dtype() == dtype_ && tensor.device() == model_.device(),
      "a tensor differs from the input in shape, dtype or device");
  if (shape_.elements() == 0 || has_order(tensor)) return tensor;
  if (!runs_on_cpu(tensor) || model_is_copy_) {
    const Tensor spare = model_.empty_like();
    copy_elements(tensor, spare);
    return spare;
  }
  // The CPU kernels can work in place, so the first copy becomes the first output.
  model_ = new_output();
  model_is_spare_ = model_is_copy_ = true;
  copy_elements(tensor, model_);
  return model_;
}

void copy_elements(const Tensor& from, const Tensor& to) {
  const bool to_planes = to.is_contiguous() && from.is_channels_last();
  if (to_planes || (from.is_contiguous() && to.is_channels_last())) {
    const int64_t batch = from.size(0), channels = from.size(1);
    const int64_t positions = from.elements() / batch / channels;
    const Shape shape =
        to_planes ? Shape{batch, positions, channels} : Shape{batch, channels, positions};
    const Transposition problem{from.data(), to.data(), shape, *from.dtype()};
    if (const Device device(from); device.is_quick_at(problem)) return device.run(problem);
  }
  to.object().attr("copy_")(from.object().attr("detach")());
}

void copy(py::handle from_object, py::handle to_object) {
  const Tensor from = Tensor::read(from_object), to = Tensor::write(to_object);
  require(from && to && from.rank() >= 2 && from.has_sizes_of(to) && from.dtype() &&
              from.dtype() == to.dtype() && from.device() == to.device(),
          "the tensors differ in shape, dtype or device");
  if (from.elements() > 0) copy_elements(from, to);
}

Tensor Layout::mask(const Tensor& mask) const {
  if (!mask) return mask;
  require(mask.has_type(dlpack::boolean, 8) && mask.device() == model_.device() &&
              mask.rank() == model_.rank() - 1,
          "the mask has the wrong dtype, device or rank");
  for (int axis = 0; axis < mask.rank(); ++axis) {
    require(mask.size(axis) == model_.size(axis ? axis + 1 : 0), "the mask has the wrong shape");
  }
  if (mask.is_contiguous() && model_.is_standard()) return mask;
  py::list order;
  for (const int axis : axes_outermost_first(model_)) {
    if (axis != 1) order.append(axis ? axis - 1 : 0);
  }
  return Tensor::read(mask.object().attr("permute")(order).attr("contiguous")());
}

ChannelVector Layout::channels(const Tensor& tensor) const {
  if (!tensor) return {};
  require(tensor.elements() == shape_.channels && (tensor.rank() == 1 || tensor.is_contiguous()) &&
              tensor.device() == model_.device() &&
              (tensor.dtype() == dtype_ || tensor.dtype() == DType::f32),
          "a parameter or buffer has the wrong shape, dtype or device");
  return {tensor.data(), tensor.rank() == 1 ? tensor.stride(0) : 1, *tensor.dtype()};
}

void* Layout::table(const Tensor& tensor, std::initializer_list<int64_t> sizes) const {
  require(tensor && tensor.has_sizes(sizes) && tensor.is_contiguous() &&
              tensor.dtype() == (dtype_ == DType::f64 ? DType::f64 : DType::f32) &&
              tensor.device() == model_.device(),
          "a table of statistics has the wrong shape, strides, dtype or device");
  return tensor.data();
}

}  // namespace bnext
