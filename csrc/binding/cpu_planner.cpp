#include "binding/planner.h"
#include "cpu/plan.h"

namespace bnext {
namespace {

namespace py = pybind11;
using namespace py::literals;

py::dict describe_plan(int64_t outer, int64_t channels, int64_t inner, int element_bytes,
                       int threads, bool sums) {
  if (outer < 1 || channels < 1 || inner < 1 || double(outer) * channels * inner > 0x1p40) {
    throw py::value_error("the sizes must be positive, with a product of at most 2^40");
  }
  if (element_bytes != 2 && element_bytes != 4 && element_bytes != 8) {
    throw py::value_error("element_bytes must be 2, 4 or 8");
  }
  if (threads < 1 || threads > 4096) throw py::value_error("threads must be from 1 to 4096");
  const DType dtype = element_bytes == 2   ? DType::bf16
                      : element_bytes == 4 ? DType::f32
                                           : DType::f64;
  const cpu::Layout layout = cpu::make_layout({outer, channels, inner}, dtype, !sums);
  const cpu::Plan plan = cpu::make_plan(layout, {sums, false, 2}, threads);
  py::list shares;
  for (int worker = 0; worker < plan.workers(); ++worker) {
    const cpu::Range own = plan.channels_of(worker), rows = plan.rows_of(plan.blocks_of(worker));
    shares.append(py::make_tuple(own.begin, own.end, rows.begin, rows.end));
  }
  return py::dict("planar"_a = layout.planar, "rows"_a = layout.rows, "fold"_a = layout.fold,
                  "segments"_a = layout.segments, "blocks"_a = plan.blocks,
                  "channel_parts"_a = plan.channel_parts, "block_parts"_a = plan.block_parts,
                  "group"_a = plan.group, "streams"_a = plan.streams, "shares"_a = shares);
}

}  // namespace

void define_cpu_planner(py::module_& module) {
  module.def("cpu_plan", &describe_plan, "outer"_a, "channels"_a, "inner"_a, "element_bytes"_a,
             "threads"_a, "sums"_a = true);
}

}  // namespace bnext
