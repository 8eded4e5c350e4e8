// Brings the tensors of a call into one dense memory order: that of its output.
#pragma once

#include "binding/tensor.h"

namespace bnext {

class Layout {
 public:
  // Checks x. The output has `strides`, or if those are None the ones that stock would choose.
  // Allocates at once only if x's are unusual, or differ.
  Layout(const Tensor& x, py::handle weight, py::handle bias, py::handle strides);

  const Shape& shape() const { return shape_; }
  DType dtype() const { return dtype_; }
  py::handle compute_dtype() const;

  // A new tensor of x's sizes in this order.
  Tensor new_output();

  // Lets the first output take the memory of one of `elements`, where the kernels can work in
  // place.
  void give_away(const Tensor& tensor);

  // Each of these checks its argument against x and lets None through.
  Tensor elements(const Tensor& tensor);  // copies unless it is in this order
  Tensor mask(const Tensor& mask) const;  // as (outer, inner)
  ChannelVector channels(const Tensor& tensor) const;
  void* table(const Tensor& tensor, std::initializer_list<int64_t> sizes) const;

 private:
  bool has_order(const Tensor& tensor) const;

  Tensor model_;  // dense, in this order
  bool model_is_spare_ = false;
  bool model_is_copy_ = false;
  Shape shape_;
  DType dtype_;
};

// The tensors have the same sizes, floating-point dtype and device, and at least one element.
void copy_elements(const Tensor& from, const Tensor& to);

// The same for Python, which checks all that.
void copy(py::handle from, py::handle to);

}  // namespace bnext
