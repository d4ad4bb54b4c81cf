#include "ops/signature.h"

#include <map>

namespace rt::ops {
namespace {

// Removes what precedes `separator` from `text`, with the separator, and returns it.
std::string_view cut(std::string_view& text, std::string_view separator) {
  const size_t at = text.find(separator);
  const std::string_view head = text.substr(0, at);
  text = at == text.npos ? "" : text.substr(at + separator.size());
  return head;
}

unsigned parse_kinds(std::string_view text) {
  static const std::map<std::string_view, unsigned> kNames = {
      {"none", kNone},     {"bool", kBool},       {"int", kInt},
      {"number", kNumber}, {"tensor", kTensor},   {"operand", kTensor | kNumber},
      {"ints", kInts},     {"tensors", kTensors}, {"*ints", kInts | kVariadic},
      {"str", kText},      {"dtype", kDType},     {"format", kFormat},
      {"device", kDevice}, {"gaps", kGaps},       {"generator", kGenerator},
      {"reals", kReals},
  };
  unsigned kinds = 0;
  while (!text.empty()) kinds |= kNames.at(cut(text, "|"));
  return kinds;
}

Value parse_default(std::string_view text, unsigned kinds) {
  if (text == "None") return {};
  if (text == "True" || text == "False") return Scalar(text == "True");
  if (text.front() == '\'') return text.substr(1, text.size() - 2);
  const std::string digits(text);
  if (text.find_first_of(".e") != text.npos) {
    double real = 0;
    std::istringstream(digits) >> real;  // Unlike stod, it ignores the C locale's decimal comma.
    return Scalar(real);
  }
  const int64_t integer = std::stoll(digits);
  return kinds & kInts ? Value(Dims{integer}) : Value(Scalar(integer));
}

}  // namespace

Signature::Signature(std::string_view text) {
  bool keyword_only = false;
  while (!text.empty()) {
    std::string_view item = cut(text, ", ");
    if (item == "*") {
      keyword_only = true;
      continue;
    }
    Parameter& parameter = parameters.emplace_back();
    parameter.name = cut(item, ": ");
    parameter.kinds = parse_kinds(cut(item, " = "));
    if (!item.empty()) parameter.fallback = parse_default(item, parameter.kinds);
    positional += !keyword_only;
  }
  require(parameters.size() <= kMaxParameters, "an operation has too many parameters");
}

}  // namespace rt::ops
