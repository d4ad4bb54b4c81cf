#include "graph/overloads.h"

namespace rt::graph {

const std::vector<const ops::Op*>& all_overloads() {
  struct Table {
    ops::OpList own;
    std::vector<const ops::Op*> all;
  };
  static const Table* const table = [] {
    auto* made = new Table;  // Never destroyed, like the op table.
    add_family(made->own, OpFamily::Metadata, view_ops());
    add_family(made->own, OpFamily::Metadata, size_ops());
    add_family(made->own, OpFamily::Composite, composite_ops());
    add_family(made->own, OpFamily::Composite, position_ops());
    for (const ops::Op& op : ops::op_table()) made->all.push_back(&op);
    for (const ops::Op& op : made->own) made->all.push_back(&op);
    return made;
  }();
  return table->all;
}

std::vector<const ops::Op*> overloads_named(std::string_view name) {
  std::vector<const ops::Op*> found;
  for (const ops::Op* op : all_overloads()) {
    if (op->name == name) found.push_back(op);
  }
  return found;
}

}  // namespace rt::graph
