#pragma once

#include "bindings/torch.h"
#include "core/scalar.h"

namespace rt::bindings {

inline nb::object to_number(Scalar number) {
  if (number.dtype() == DType::Bool) return nb::bool_(number.as<bool>());
  if (is_float(number.dtype())) return nb::float_(number.as<double>());
  return nb::int_(number.as<int64_t>());
}

// Adds the functions that match a graph's calls to overloads of the op table.
void define_graph_routes(nb::module_& module);

// Adds the Plan class, which runs a graph.
void define_graph(nb::module_& module);

// Adds the ReplayKey class, which says which captured graph serves a call.
void define_graph_keys(nb::module_& module);

}  // namespace rt::bindings
