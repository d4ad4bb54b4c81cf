// An operation's parameters, written as Python writes them:
//
//     input: tensor, dim: ints|none = None, *, keepdim: bool = False
//
// `operand` is a tensor or a number. `ints` also takes one int, and `*ints` takes all remaining
// positional arguments. `gaps` lets None stand in such a list, as kGap. `device` takes only the
// device that the tensors are on. A `generator` that is None is the host program's default one.
#pragma once

#include <optional>
#include <string>

#include "ops/value.h"

namespace rt::ops {

inline constexpr int kMaxParameters = 11;

inline constexpr int64_t kGap = INT64_MIN;

enum Kind : unsigned {
  kNone = 1 << 0,
  kBool = 1 << 1,
  kInt = 1 << 2,
  kFloat = 1 << 3,
  kTensor = 1 << 4,
  kInts = 1 << 5,
  kTensors = 1 << 6,
  kText = 1 << 7,
  kDType = 1 << 8,
  kFormat = 1 << 9,
  kDevice = 1 << 10,
  kVariadic = 1 << 11,
  kGaps = 1 << 12,
  kGenerator = 1 << 13,
  kReals = 1 << 14,
  kNumber = kBool | kInt | kFloat,
};

struct Parameter {
  std::string name;
  unsigned kinds = 0;
  std::optional<Value> fallback;  // The default value.
};

struct Signature {
  explicit Signature(std::string_view text);  // `text` must outlive the signature.

  std::vector<Parameter> parameters;
  int positional = 0;  // The parameters after these are keyword-only.
};

}  // namespace rt::ops
