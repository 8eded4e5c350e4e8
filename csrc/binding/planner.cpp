#include "binding/planner.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>

#include "cuda/backend.h"
#include "cuda/cards.h"
#include "cuda/cost.h"

namespace bnext {
namespace {

namespace py = pybind11;
using namespace py::literals;

cuda::Limits limits_of(const std::string& device) {
  if (device == "current") return cuda::require_kernels(cuda::current_device());
  if (const cuda::Limits* const limits = cuda::find_card(device)) return *limits;
  throw py::value_error("no limits are known for the device " + device);
}

void force_plan(const std::string& schedule, const py::kwargs& settings) {
  using cuda::Overrides;
  static const std::map<std::string, int Overrides::*> fields = {
      {"slab_channels", &Overrides::slab_channels},
      {"team", &Overrides::team},
      {"threads", &Overrides::threads},
      {"blocks_per_sm", &Overrides::blocks_per_sm},
      {"slots", &Overrides::slots},
      {"persists", &Overrides::persists},
      {"refill", &Overrides::refill},
      {"lookahead", &Overrides::lookahead},
      {"relays", &Overrides::relays},
      {"passing_stores", &Overrides::passing_stores}};
  Overrides forced;
  const auto& names = cuda::schedule_names;
  const auto found = std::find(std::begin(names), std::end(names), schedule);
  if (found != std::end(names))
    forced.schedule = found - names;
  else if (schedule != "auto")
    throw py::value_error("there is no schedule named " + schedule);
  for (const auto [key, value] : settings) {
    const auto name = key.cast<std::string>();
    if (!fields.count(name)) throw py::type_error("a plan has no setting named " + name);
    if ((forced.*fields.at(name) = value.cast<int>()) < 0)
      throw py::value_error(name + " must not be negative");
  }
  cuda::overrides = forced;
}

struct Planned {
  cuda::Job job;
  cuda::Limits limits;
  cuda::Plan plan;
};

Planned plan_call(int64_t outer, int64_t channels, int64_t inner, int element_bytes, bool backward,
                  bool residual, const std::string& device, bool masked) {
  if (std::min({outer, channels, inner}) < 1 || double(outer) * channels * inner > 0x1p50) {
    throw py::value_error("the sizes must be positive, with a product of at most 2^50");
  }
  if (element_bytes != 2 && element_bytes != 4 && element_bytes != 8) {
    throw py::value_error("element_bytes must be 2, 4 or 8");
  }
  const uint8_t side_bytes = !residual ? 0 : backward ? cuda::gate_word_bytes : cuda::pack_bytes;
  const cuda::Job job{{outer, channels, inner},
                      uint8_t(element_bytes),
                      backward,
                      true,
                      true,
                      residual,
                      side_bytes,
                      masked};
  const cuda::Limits limits = limits_of(device);
  return {job, limits, cuda::make_plan(job, limits, cuda::overrides)};
}

py::dict describe(const Planned& planned) {
  const auto& [job, limits, plan] = planned;
  const cuda::Tiling& tiling = plan.tiling;
  return py::dict("schedule"_a = cuda::schedule_names[int(plan.schedule)],
                  "slab_channels"_a = tiling.slab_channels, "slabs"_a = tiling.slabs,
                  "rows"_a = tiling.rows, "width"_a = tiling.width, "ragged"_a = tiling.ragged,
                  "team"_a = plan.team, "teams"_a = plan.teams, "threads"_a = plan.threads,
                  "active_threads"_a = plan.active_threads(), "steps"_a = plan.steps(),
                  "slots"_a = plan.slots, "refill"_a = plan.refill, "lookahead"_a = plan.lookahead,
                  "relays"_a = plan.relays, "passing_stores"_a = plan.passing_stores,
                  "shared_bytes"_a = plan.memory.bytes, "blocks_per_sm"_a = plan.blocks_per_sm,
                  "cost"_a = cuda::estimate_cost(job, limits, plan));
}

py::cpp_function cost_function(const Planned& planned) {
  using Values = std::array<double, sizeof(cuda::CostConstants) / sizeof(double)>;
  return py::cpp_function([planned](const Values& values) {
    cuda::CostConstants constants;
    std::memcpy(static_cast<void*>(&constants), values.data(), sizeof constants);
    return cuda::estimate_cost(planned.job, planned.limits, planned.plan, constants);
  });
}

// Defines a function that plans a call and returns answer(planned).
template <class Answer>
void define_query(py::module_& module, const char* name, Answer answer) {
  const auto query = [answer](int64_t outer, int64_t channels, int64_t inner, int element_bytes,
                              bool backward, bool residual, const std::string& device,
                              bool masked) {
    return answer(
        plan_call(outer, channels, inner, element_bytes, backward, residual, device, masked));
  };
  module.def(name, query, "outer"_a, "channels"_a, "inner"_a, "element_bytes"_a,
             "backward"_a = false, "residual"_a = false, "device"_a = "current",
             "masked"_a = false);
}

}  // namespace

void define_cuda_planner(py::module_& module) {
  module.def("force_cuda_plan", &force_plan, "schedule"_a = "auto");
  define_query(module, "cuda_plan", describe);
  define_query(module, "cuda_cost_function", cost_function);
}

}  // namespace bnext
