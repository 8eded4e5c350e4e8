#include "binding/tensor.h"

#include <algorithm>

namespace bnext {
namespace {

Torch* connected = nullptr;

py::object owned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

py::object interned(const char* name) { return owned(PyUnicode_InternFromString(name)); }

const dlpack::Exchange* find_exchange(py::handle tensor_class) {
  const py::object capsule = py::getattr(tensor_class, "__dlpack_c_exchange_api__", py::none());
  const dlpack::Exchange* exchange = nullptr;
  if (py::isinstance<py::capsule>(capsule)) {
    exchange = capsule.cast<py::capsule>().get_pointer<dlpack::Exchange>();
  }
  while (exchange && exchange->major != dlpack::major_version) exchange = exchange->older;
  if (!exchange || exchange->minor < dlpack::minor_version || !exchange->borrow_tensor) {
    throw py::import_error("bnext needs torch 2.11 or newer, for DLPack's exchange API 1.3");
  }
  return exchange;
}

py::object as_tuple(const int64_t* values, int count) {
  py::object tuple = owned(PyTuple_New(count));
  for (int i = 0; i < count; ++i) {
    PyTuple_SET_ITEM(tuple.ptr(), i, owned(PyLong_FromLongLong(values[i])).release().ptr());
  }
  return tuple;
}

py::object allocate(py::handle allocator, const int64_t* sizes, const int64_t* strides, int rank,
                    py::handle dtype) {
  const py::object shape = as_tuple(sizes, rank), steps = as_tuple(strides, rank);
  PyObject* const arguments[] = {shape.ptr(), steps.ptr(), dtype.ptr()};
  return owned(PyObject_Vectorcall(allocator.ptr(), arguments, 3, nullptr));
}

py::handle dtype_object(DType dtype) {
  return dtype == DType::f32    ? torch().float32
         : dtype == DType::bf16 ? torch().bfloat16
         : dtype == DType::f16  ? torch().float16
                                : torch().float64;
}

}  // namespace

void connect(py::handle host) {
  const py::module_ module = py::module_::import("torch");
  connected = new Torch{find_exchange(module.attr("Tensor")),
                        module.attr("Tensor"),
                        module.attr("empty_like"),
                        module.attr("cuda").attr("device"),
                        module.attr("float32"),
                        module.attr("float64"),
                        module.attr("float16"),
                        module.attr("bfloat16"),
                        module.attr("uint8"),
                        host.attr("empty_output"),
                        host.attr("shares_device"),
                        host.attr("is_profiling"),
                        host.attr("label"),
                        host.attr("empty_on_cpu"),
                        host.attr("empty_on_cuda"),
                        host.attr("current_card"),
                        host.attr("fills_new_tensors"),
                        interned("is_neg"),
                        interned("requires_grad"),
                        interned("new_empty"),
                        interned("storage_offset"),
                        py::make_tuple(interned("dtype"))};
}

const Torch& torch() {
  if (!connected) throw std::logic_error("import bnext before calling its compiled module");
  return *connected;
}

bool is_true(py::handle question) {
  return owned(PyObject_CallNoArgs(question.ptr())).ptr() == Py_True;
}

Within::Within(py::object context) : context_(std::move(context)) {
  if (context_) context_.attr("__enter__")();
}

Within::~Within() {
  if (!context_) return;
  PyObject* result =
      PyObject_CallMethod(context_.ptr(), "__exit__", "OOO", Py_None, Py_None, Py_None);
  if (!result) PyErr_WriteUnraisable(context_.ptr());
  Py_XDECREF(result);
}

Tensor Tensor::describe(py::handle object) {
  Tensor tensor;
  if (object.is_none()) return tensor;
  const auto tensor_class = reinterpret_cast<PyTypeObject*>(torch().tensor_class.ptr());
  require(PyObject_TypeCheck(object.ptr(), tensor_class), "an argument is not a tensor");
  if (torch().exchange->borrow_tensor(object.ptr(), &tensor.view_) != 0) {
    // Sparse, nested and meta tensors, for example.
    throw Refused(py::error_already_set().what());
  }
  tensor.object_ = py::reinterpret_borrow<py::object>(object);
  return tensor;
}

Tensor Tensor::read(py::handle object) {
  const Tensor tensor = describe(object);
  if (!tensor || tensor.elements() == 0) return tensor;
  if (!tensor.has_memory()) {
    require(object.attr("_is_zerotensor")().cast<bool>(), "a tensor has no memory");
    return write(object.attr("clone")());
  }
  return tensor.is_negated() ? write(object.attr("resolve_neg")()) : tensor;
}

Tensor Tensor::write(py::handle object) {
  const Tensor tensor = describe(object);
  require(!tensor || tensor.has_memory(), "a tensor has no memory");
  require(!tensor || !tensor.is_negated(), "cannot write to a lazily negated tensor");
  return tensor;
}

// A view of a freed storage, as FSDP leaves them, points to null plus its offset. Only a low
// address can be such an offset.
bool Tensor::has_memory() const {
  const auto address = reinterpret_cast<uintptr_t>(data());
  if (elements() == 0 || address >> 40) return true;
  const py::object offset =
      owned(PyObject_CallMethodNoArgs(object_.ptr(), torch().storage_offset.ptr()));
  return address > offset.cast<uintptr_t>() * (view_.type_bits / 8);
}

bool Tensor::is_negated() const {
  return owned(PyObject_CallMethodNoArgs(object_.ptr(), torch().is_neg.ptr())).ptr() == Py_True;
}

bool Tensor::requires_grad() const {
  return owned(PyObject_GetAttr(object_.ptr(), torch().requires_grad.ptr())).ptr() == Py_True;
}

int64_t Tensor::elements() const {
  uint64_t product = 1;  // unsigned: the sizes before a zero may overflow
  for (int axis = 0; axis < rank(); ++axis) product *= size(axis);
  return product;
}

bool Tensor::has_type(dlpack::TypeCode code, int bits) const {
  return view_.type_code == code && view_.type_bits == bits && view_.type_lanes == 1;
}

std::optional<DType> Tensor::dtype() const {
  if (has_type(dlpack::ieee_float, 32)) return DType::f32;
  if (has_type(dlpack::brain_float, 16)) return DType::bf16;
  if (has_type(dlpack::ieee_float, 16)) return DType::f16;
  if (has_type(dlpack::ieee_float, 64)) return DType::f64;
  return std::nullopt;
}

bool Tensor::has_sizes_of(const Tensor& other) const {
  return rank() == other.rank() && std::equal(view_.sizes, view_.sizes + rank(), other.view_.sizes);
}

bool Tensor::has_sizes(std::initializer_list<int64_t> sizes) const {
  return rank() == int(sizes.size()) && std::equal(sizes.begin(), sizes.end(), view_.sizes);
}

bool Tensor::is_contiguous() const {
  if (elements() == 0) return true;
  int64_t expected = 1;
  for (int axis = rank() - 1; axis >= 0; --axis) {
    if (size(axis) != 1 && stride(axis) != expected) return false;
    expected *= size(axis);
  }
  return true;
}

bool Tensor::is_standard() const {
  return is_contiguous() || ((rank() == 4 || rank() == 5) && is_channels_last());
}

bool Tensor::is_channels_last() const {
  int64_t expected = 1;
  const auto comes_next = [&](int axis) {
    const bool fits = size(axis) == 1 || stride(axis) == expected;
    expected *= size(axis);
    return fits;
  };
  bool fits = comes_next(1);
  for (int axis = rank() - 1; axis >= 2; --axis) fits = fits && comes_next(axis);
  return fits && comes_next(0);
}

// The function that allocates on this tensor's device without torch's dispatcher, or None.
py::handle Tensor::direct_allocator() const {
  if (is_true(torch().fills_new_tensors)) return Py_None;
  if (device().type == dlpack::cpu) return torch().empty_on_cpu;
  // Not the CUDA runtime's current device: torch puts off switching to one that has no context.
  const bool is_current =
      device().type == dlpack::cuda &&
      owned(PyObject_CallNoArgs(torch().current_card.ptr())).cast<int>() == device().index;
  return is_current ? torch().empty_on_cuda.ptr() : Py_None;
}

// Python code can intercept an allocation, so the result is checked.
Tensor Tensor::empty_like() const {
  const bool keeps_strides = dtype() && elements() > 0 && is_standard();
  const py::handle direct = keeps_strides ? direct_allocator() : Py_None;
  const Tensor result =
      describe(direct.is_none()
                   ? owned(PyObject_CallOneArg(torch().empty_like.ptr(), object_.ptr()))
                   : allocate(direct, view_.sizes, view_.strides, rank(), dtype_object(*dtype())));
  require(result && result.has_memory() && result.has_sizes_of(*this) &&
              result.dtype() == dtype() && result.device() == device(),
          "empty_like gave an unusable tensor");
  return result;
}

Tensor Tensor::new_empty(std::initializer_list<int64_t> sizes, py::handle dtype) const {
  const int rank = sizes.size();
  py::object allocated;
  if (const py::handle direct = rank <= 2 ? direct_allocator() : Py_None; !direct.is_none()) {
    const int64_t strides[] = {rank == 2 ? std::max<int64_t>(sizes.begin()[1], 1) : 1, 1};
    allocated = allocate(direct, sizes.begin(), strides, rank, dtype);
  } else {
    const py::object shape = as_tuple(sizes.begin(), rank);
    PyObject* const arguments[] = {object_.ptr(), shape.ptr(), dtype.ptr()};
    allocated = owned(PyObject_VectorcallMethod(torch().new_empty.ptr(), arguments, 2,
                                                torch().dtype_keyword.ptr()));
  }
  const Tensor result = describe(allocated);
  require(result && result.has_memory() && result.has_sizes(sizes) && result.device() == device(),
          "new_empty gave an unusable tensor");
  return result;
}

}  // namespace bnext
