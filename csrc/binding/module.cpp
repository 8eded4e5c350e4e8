// The compiled module's names. _bnext.pyi describes them.
#include <pybind11/stl.h>

#include "binding/call.h"
#include "binding/layout.h"
#include "binding/operators.h"
#include "binding/planner.h"
#include "binding/pooling.h"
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

template <class Names>
py::tuple as_tuple(const Names& names) {
  return py::cast(std::vector<std::string>(std::begin(names), std::end(names)));
}

}  // namespace

PYBIND11_MODULE(BNEXT_MODULE, module) {
  module.attr("INTERFACE") = 7;
  module.attr("CALL") = as_tuple(call_fields);
  module.attr("SAVED") = as_tuple(saved_fields);
  module.attr("ACTIVATIONS") = as_tuple(activations());
  module.attr("STATS") = as_tuple(stats_names);
  module.attr("CUDA_ARCHITECTURES") = as_tuple(cuda::architectures());
  define_exception<Refused>(module, "Refused");
  define_exception<cuda::Unavailable>(module, "Unavailable");

  module.def("connect", &bnext::connect);
  module.def("forward", &bnext::forward);
  module.def("statistics", &bnext::statistics);
  module.def("apply", &bnext::apply);
  module.def("backward", &bnext::backward);
  module.def("backward_over", &bnext::backward_over);
  module.def("pool", &bnext::pool);
  module.def("unpool", &bnext::unpool);
  module.def("copy", &bnext::copy);
  module.def("gate_bytes", &bnext::gate_bytes);
  module.def("instruction_sets", &cpu::instruction_sets);
  module.def("instruction_set", &cpu::instruction_set);
  module.def("use_instruction_set", &cpu::use_instruction_set, py::arg("name"));
  define_cpu_planner(module);
  define_cuda_planner(module);
}
