#include "binding/call.h"

#define BNEXT_TARGET binding
#include "math/activations.h"

namespace bnext {
namespace {

// Hands out a tuple's items in order.
class Items {
 public:
  Items(py::handle tuple, size_t count) : tuple_(tuple.ptr()) {
    require(PyTuple_Check(tuple_) && size_t(PyTuple_GET_SIZE(tuple_)) == count,
            "an argument is not a tuple of the right length");
  }

  py::handle object() { return PyTuple_GET_ITEM(tuple_, next_++); }

  bool flag() {
    const int truth = PyObject_IsTrue(object().ptr());
    if (truth < 0) throw py::error_already_set();
    return truth;
  }

  std::optional<double> number_or_none() {
    const py::handle item = object();
    if (item.is_none()) return std::nullopt;
    const double value = PyFloat_AsDouble(item.ptr());
    if (value == -1 && PyErr_Occurred()) throw Refused(py::error_already_set().what());
    return value;
  }

  double number() {
    const std::optional<double> value = number_or_none();
    require(value.has_value(), "a number is None");
    return *value;
  }

 private:
  PyObject* tuple_;
  int next_ = 0;
};

bool has_length(py::handle tuple, int length) {
  return PyTuple_Check(tuple.ptr()) && PyTuple_GET_SIZE(tuple.ptr()) == length;
}

constexpr int fusion_fields = 2, eager_fusion_fields = 4;

Activation activation_of(py::handle fusion) {
  Items items(fusion, has_length(fusion, fusion_fields) ? fusion_fields : eager_fusion_fields);
  PyObject* const name = items.object().ptr();
  require(PyUnicode_Check(name), "the activation is not a name");
  for (size_t kind = 0; kind < std::size(binding::activation_names); ++kind) {
    if (PyUnicode_CompareWithASCIIString(name, binding::activation_names[kind]) == 0) {
      return {ActivationKind(kind), items.number()};
    }
  }
  throw Refused("unknown activation");
}

Extras extras_of(py::handle fusion, Activation activation) {
  Extras extras;
  if (!has_length(fusion, fusion_fields)) {
    Items items(fusion, eager_fusion_fields);
    for (int skipped = 0; skipped < fusion_fields; ++skipped) items.object();
    extras.adds_last = items.flag();
    extras.slope = items.object();
  }
  require(extras.slope.is_none() != (binding::Listed(activation.kind) == binding::Listed::prelu),
          "prelu, and nothing else, takes a slope");
  return extras;
}

}  // namespace

// A braced list is evaluated from left to right.
Call Call::of(py::handle tuple) {
  Items items(tuple, std::size(call_fields));
  py::handle fusion;
  Call call{items.object(),
            items.object(),
            items.object(),
            items.object(),
            items.object(),
            items.object(),
            items.object(),
            items.object(),
            items.flag(),
            items.number_or_none(),
            items.number(),
            items.flag(),
            activation_of(fusion = items.object()),
            items.object(),
            {}};
  call.extras = extras_of(fusion, call.activation);
  return call;
}

Saved Saved::of(py::handle tuple) {
  Items items(tuple, std::size(saved_fields));
  return {Call::of(items.object()), items.object(), items.object(), items.object()};
}

Needs Needs::of(py::handle tuple) {
  const bool has_slope = has_length(tuple, 5);
  Items items(tuple, 4 + has_slope);
  return {items.flag(), items.flag(), items.flag(), items.flag(), has_slope && items.flag()};
}

std::vector<std::string> activations() {
  return {std::begin(binding::activation_names), std::end(binding::activation_names)};
}

}  // namespace bnext
