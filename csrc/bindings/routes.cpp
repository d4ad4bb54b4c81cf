#include "bindings/routes.h"

#include <nanobind/stl/string.h>

#include <unordered_map>

#include "ops/matching.h"

namespace rt::bindings {
namespace {

auto& routes = *new std::unordered_map<PyObject*, Route>;

Route& route_for(nb::handle function, nb::str name) {
  const auto [entry, added] = routes.try_emplace(function.ptr());
  if (added) {
    function.inc_ref();
    entry->second.name = std::move(name);
  }
  return entry->second;
}

void route_to_op(nb::handle function, const std::string& op_name, nb::str name, bool in_place,
                 bool swapped, nb::object result_type) {
  Route& route = route_for(function, std::move(name));
  route.in_place = in_place;
  route.swapped = swapped;
  route.result_type = std::move(result_type);
  route.overloads.clear();
  for (const ops::Op* op : ops::overloads_of(op_name)) route.overloads.push_back(overload_of(*op));
}

void set_handler(nb::handle function, nb::str name, nb::object handler) {
  route_for(function, std::move(name)).handler = handler.is_none() ? nb::object() : handler;
}

// Operation name -> the dtypes that some overload's tensors may have.
nb::dict operations() {
  nb::dict table;
  for (const ops::Op& op : ops::op_table()) {
    if (op.is_internal()) continue;
    if (!table.contains(op.name)) table[op.name] = nb::set();
    for (int i = 0; i < kDTypeCount; ++i) {
      if (op.dtypes & only(DType(i))) table[op.name].attr("add")(nb::handle(torch.dtypes[i]));
    }
  }
  return table;
}

}  // namespace

Overload overload_of(const ops::Op& op) {
  Overload overload{&op, {}};
  for (const ops::Parameter& parameter : op.signature.parameters) {
    overload.keywords.push_back(checked(PyUnicode_InternFromString(parameter.name.c_str())));
  }
  return overload;
}

const Route* find_route(PyObject* function) {
  const auto entry = routes.find(function);
  return entry == routes.end() ? nullptr : &entry->second;
}

void define_routes(nb::module_& module) {
  using nb::literals::operator""_a;
  nb::enum_<Reported>(module, "Reported")
      .value("NEVER", Reported::Never)
      .value("UNLESS_UNCHANGED", Reported::UnlessUnchanged)
      .value("UNLESS_VIEW", Reported::UnlessView);
  module.def("operations", operations);
  module.def("route_to_op", route_to_op, "function"_a, "op"_a, "name"_a, "in_place"_a, "swapped"_a,
             "result_type"_a.none());
  module.def("remove_routes_to", [](const std::string& op_name) {
    for (auto& [function, route] : routes) {
      if (!route.overloads.empty() && route.overloads[0].op->name == op_name)
        route.overloads.clear();
    }
  });
  module.def("set_reported", [](nb::handle function, nb::str name, Reported reported) {
    route_for(function, name).reported = reported;
  });
  module.def("set_not_differentiable", [](nb::handle function, nb::str name) {
    route_for(function, name).differentiable = false;
  });
  module.def("set_handler", set_handler, "function"_a, "name"_a, "handler"_a.none());
  module.def("set_gradient", [](nb::handle function, nb::str name, nb::callable gradient) {
    route_for(function, name).gradient = gradient;
  });
}

}  // namespace rt::bindings
