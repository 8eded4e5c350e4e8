// Torch tensors as seen from C++, without libtorch: read through DLPack, allocated through Python.
#pragma once

#include <pybind11/pybind11.h>

#include <optional>
#include <stdexcept>

#include "binding/dlpack.h"
#include "problem.h"

namespace bnext {

namespace py = pybind11;

// Terse on purpose: Python explains a refusal to the user.
struct Refused : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void require(bool condition, const char* message) {
  if (!condition) throw Refused(message);
}

// What bnext uses of the torch module. It lives as long as the process.
struct Torch {
  const dlpack::Exchange* exchange;
  py::object tensor_class, empty_like, cuda_device, float32, float64, float16, bfloat16, uint8;
  // The attributes of connect's `host`.
  py::object empty_output, shares_device, is_profiling, label, empty_on_cpu, empty_on_cuda,
      current_card, fills_new_tensors;
  py::object is_neg, requires_grad, new_empty, storage_offset, dtype_keyword;  // names, made once
};
void connect(py::handle host);
const Torch& torch();

// The answer of a Python function without arguments.
bool is_true(py::handle question);

// Python's `with context:`, for as long as it lives. An empty `context` does nothing.
class Within {
 public:
  explicit Within(py::object context);
  Within(const Within&) = delete;
  ~Within();

 private:
  py::object context_;
};

// A tensor, or None.
class Tensor {
 public:
  Tensor() = default;
  // `object` may have no readable values. Only its dtype, sizes and device may be used.
  static Tensor describe(py::handle object);
  // The values of `object`: a copy, if it is lazily negated or lazily zero.
  static Tensor read(py::handle object);
  // The memory of `object` itself.
  static Tensor write(py::handle object);

  explicit operator bool() const { return bool(object_); }
  py::object object() const { return object_ ? object_ : py::none(); }
  void* data() const { return static_cast<char*>(view_.data) + view_.byte_offset; }
  dlpack::Device device() const { return view_.device; }
  int rank() const { return view_.rank; }
  int64_t size(int axis) const { return view_.sizes[axis]; }
  int64_t stride(int axis) const { return view_.strides[axis]; }
  int64_t elements() const;
  std::optional<DType> dtype() const;
  bool has_type(dlpack::TypeCode code, int bits) const;
  bool requires_grad() const;
  bool has_sizes_of(const Tensor& other) const;
  bool has_sizes(std::initializer_list<int64_t> sizes) const;
  bool is_contiguous() const;
  bool is_channels_last() const;  // at any rank from 2
  // Contiguous, or channels-last at a rank for which torch has that memory format.
  bool is_standard() const;

  // These allocate on this tensor's device.
  Tensor empty_like() const;
  Tensor new_empty(std::initializer_list<int64_t> sizes, py::handle dtype) const;

 private:
  bool has_memory() const;
  bool is_negated() const;
  py::handle direct_allocator() const;

  py::object object_;
  dlpack::Tensor view_{};
};

}  // namespace bnext
