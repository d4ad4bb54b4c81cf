#include "ops/matching.h"

#include <unordered_map>

namespace rt::ops {

std::span<const Op* const> overloads_of(std::string_view name) {
  static const auto* const by_name = [] {
    auto* all = new std::unordered_map<std::string_view, std::vector<const Op*>>;
    for (const Op& op : op_table()) (*all)[op.name].push_back(&op);
    return all;
  }();
  const auto found = by_name->find(name);
  if (found == by_name->end()) fail("there is no operation named '", name, "'");
  return found->second;
}

int index_of_parameter(const Signature& signature, std::string_view name) {
  const auto found = std::ranges::find(signature.parameters, name, &Parameter::name);
  return found == signature.parameters.end() ? -1 : found - signature.parameters.begin();
}

}  // namespace rt::ops
