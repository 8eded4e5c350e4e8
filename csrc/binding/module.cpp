// The compiled module's names. _bnext.pyi describes them.
#include <pybind11/stl.h>

#include "binding/operators.h"
#include "binding/planner.h"
#include "cpu/backend.h"
#include "cuda/backend.h"

namespace py = pybind11;
using namespace bnext;

namespace {

// The emulated module raises the real one's classes, so that one `except` serves both.
template <class Error>
void define_exception(py::module_& module, const char* name) {
  static py::handle type;
  py::object defined = cuda::is_emulated() ? py::object(py::module_::import("_bnext").attr(name))
                                           : py::exception<Error>(module, name, PyExc_RuntimeError);
  module.attr(name) = defined;
  type = defined.release();
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      py::set_error(type, error.what());
    }
  });
}

template <class T>
T convert_argument(py::handle argument, size_t place) {
  py::detail::make_caster<T> caster;
  if (!caster.load(argument, true)) {
    throw py::type_error("argument " + std::to_string(place) + " has the wrong type or range");
  }
  return py::detail::cast_op<T>(std::move(caster));
}

template <class... Parameters, size_t... place>
py::tuple convert_and_call(py::tuple (*function)(Parameters...), PyObject* const* arguments,
                           size_t count, std::index_sequence<place...>) {
  return function(
      convert_argument<Parameters>(place < count ? arguments[place] : Py_None, place)...);
}

template <class... Parameters>
constexpr size_t arity(py::tuple (*)(Parameters...)) {
  return sizeof...(Parameters);
}

// The last `optional` arguments default to None.
template <auto function, size_t optional>
PyObject* call_by_position(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  try {
    if (size_t(count) > arity(function) || size_t(count) < arity(function) - optional) {
      throw py::type_error("wrong number of arguments");
    }
    constexpr auto places = std::make_index_sequence<arity(function)>();
    return convert_and_call(function, arguments, count, places).release().ptr();
#ifdef __GLIBCXX__
  } catch (abi::__forced_unwind&) {  // Python ends a daemon thread that asks for the GIL at exit
    throw;
#endif
  } catch (...) {
    py::detail::try_translate_exceptions();
    return nullptr;
  }
}

template <auto function, size_t optional>
PyMethodDef by_position(const char* name) {
  const auto erased = reinterpret_cast<void (*)()>(call_by_position<function, optional>);
  return {name, reinterpret_cast<PyCFunction>(erased), METH_FASTCALL, nullptr};
}

// These run once per layer and step, so they skip pybind11's search for overloads and keywords.
PyMethodDef frequent_calls[] = {
    by_position<bnext::forward, 1>("forward"), by_position<bnext::backward, 2>("backward"), {}};

template <class Names>
py::tuple as_tuple(const Names& names) {
  return py::cast(std::vector<std::string>(std::begin(names), std::end(names)));
}

}  // namespace

PYBIND11_MODULE(BNEXT_MODULE, module) {
  module.attr("INTERFACE") = 4;
  module.attr("ACTIVATIONS") = as_tuple(activation_names);
  module.attr("STATS") = as_tuple(stats_names);
  module.attr("CUDA_ARCHITECTURES") = as_tuple(cuda::architectures());
  define_exception<Refused>(module, "Refused");
  define_exception<cuda::Unavailable>(module, "Unavailable");

  module.def("connect", &bnext::connect, py::arg("empty_output"), py::arg("shares_device"),
             py::arg("empty_on_cpu"), py::arg("empty_on_cuda"), py::arg("current_card"),
             py::arg("fills_new_tensors"));
  if (PyModule_AddFunctions(module.ptr(), frequent_calls) != 0) throw py::error_already_set();
  module.def("gate_bytes", &bnext::gate_bytes);
  module.def("instruction_sets", &cpu::instruction_sets);
  module.def("instruction_set", &cpu::instruction_set);
  module.def("use_instruction_set", &cpu::use_instruction_set, py::arg("name"));
  define_cpu_planner(module);
  define_cuda_planner(module);
}
