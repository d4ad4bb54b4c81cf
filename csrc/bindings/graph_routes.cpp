// A graph's calls take the routes of eager calls, and a few more.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <unordered_map>

#include "bindings/arguments.h"
#include "bindings/devices.h"
#include "bindings/graph.h"
#include "common/elementwise_rows.h"
#include "graph/overloads.h"

namespace rt::bindings {
namespace {

auto& graph_routes = *new std::unordered_map<PyObject*, Route>;

void route_in_graphs(nb::handle function, const std::string& op_name, nb::str name) {
  Route route;
  route.name = std::move(name);
  for (const ops::Op* op : graph::overloads_named(op_name))
    route.overloads.push_back(overload_of(*op));
  if (route.overloads.empty()) fail("there is no operation named ", op_name);
  graph_routes.emplace(function.inc_ref().ptr(), std::move(route));
}

// Defaults are None, text, a number or a list of one int.
nb::object default_of(const ops::Parameter& parameter) {
  const ops::Value& value = *parameter.fallback;
  if (const Dims* dims = std::get_if<Dims>(&value)) return nb::int_((*dims)[0]);
  if (const auto* text = std::get_if<std::string_view>(&value)) {
    return nb::str(text->data(), text->size());
  }
  const Scalar* number = std::get_if<Scalar>(&value);
  return number ? to_number(*number) : nb::none();
}

// (overload, the name to report, every parameter's value, the destination, in place), or None.
nb::object match_call(nb::handle function, nb::tuple args, nb::dict kwargs) {
  const auto own = graph_routes.find(function.ptr());
  const Route* route = own == graph_routes.end() ? find_route(function.ptr()) : &own->second;
  if (!route) return nb::none();
  for (const Overload& overload : route->overloads) {
    Arguments arguments;
    if (!match(*route, overload, args.ptr(), kwargs.ptr(), arguments)) continue;
    nb::list values;
    for (const ops::Parameter& parameter : overload.op->signature.parameters) {
      PyObject* const given = arguments.objects[values.size()];
      values.append(given ? nb::borrow(given) : default_of(parameter));
    }
    const auto& overloads = graph::all_overloads();
    return nb::make_tuple(
        std::ranges::find(overloads, overload.op) - overloads.begin(), route->name, values,
        nb::handle(arguments.destination ? arguments.destination : Py_None), arguments.in_place);
  }
  return nb::none();
}

using Layouts = std::vector<std::pair<std::vector<int64_t>, nb::handle>>;

// Why a device would not take an operation on tensors of these shapes and dtypes, if it would not.
std::optional<std::string_view> supports_call(std::string_view device_name, std::string_view name,
                                              const Layouts& layouts) {
  Device& device = device_named(device_name);
  const std::vector<const ops::Op*> overloads = graph::overloads_named(name);
  if (overloads.empty()) fail("there is no operation named ", name);
  ops::Call call;
  call.count = 1;
  auto& tensors = call.values[0].emplace<std::vector<Tensor>>();
  for (const auto& [sizes, dtype] : layouts) {
    const auto type = std::ranges::find(torch.dtypes, dtype.ptr());
    if (type == std::end(torch.dtypes) || sizes.size() > kMaxRank)
      return "no kernel for this dtype";
    const Dims shape(sizes.data(), sizes.data() + sizes.size());
    tensors.push_back(Tensor::borrow(device, nullptr, shape, contiguous_strides(shape),
                                     DType(type - torch.dtypes)));
  }
  FallbackReason reason = nullptr;
  for (const ops::Op* op : overloads) {
    if (!(reason = op->support_on(device, call).reason)) return std::nullopt;
  }
  return reason;
}

// For each overload: its name, its parameters' names, and the dtypes that its tensors may have.
nb::list graph_overloads() {
  nb::list overloads;
  for (const ops::Op* op : graph::all_overloads()) {
    nb::list names;
    for (const ops::Parameter& parameter : op->signature.parameters) names.append(parameter.name);
    nb::set dtypes;
    for (int i = 0; i < kDTypeCount; ++i) {
      if (op->dtypes & only(DType(i))) dtypes.add(nb::handle(torch.dtypes[i]));
    }
    overloads.append(nb::make_tuple(op->name, names, dtypes));
  }
  return overloads;
}

// The operations that are one step of a program, with their own arguments in order, and whether
// each gives bool.
nb::dict elementwise_steps() {
  nb::dict steps;
  for (const ElementwiseRow& row : kElementwiseRows) {
    if (!*row.signature || !computes_in(rule_of(row.op), DType::Float32)) continue;
    steps[row.name] = rule_of(row.op) == DTypeRule::Comparison;
  }
  return steps;
}

}  // namespace

void define_graph_routes(nb::module_& module) {
  module.def("route_in_graphs", route_in_graphs);
  module.def("match_call", match_call);
  module.def("supports_call", supports_call);
  module.def("graph_overloads", graph_overloads);
  module.def("elementwise_steps", elementwise_steps);
}

}  // namespace rt::bindings
