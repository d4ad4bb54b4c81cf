#include <cmath>
#include <utility>

#include "common/one_pass.h"
#include "ops/elementwise_plan.h"
#include "ops/primitives.h"
#include "ops/promotion.h"

namespace rt::ops {
namespace {

using E = ElementwiseOp;

// Which dimensions of a shape are reduced.
class Axes {
 public:
  // `dims` is a list or an int. None and the empty list stand for all.
  Axes(const Dims& shape, const Value& dims, bool keep) : kept(shape) {
    require_supported(shape.product() > 0, "the input is empty");
    unsigned reduced = ~0u;
    if (!std::holds_alternative<std::monostate>(dims)) {
      const Scalar* one = std::get_if<Scalar>(&dims);
      reduced = 0;
      for (int64_t dim : one ? Dims{one->as<int64_t>()} : std::get<Dims>(dims)) {
        const unsigned bit = 1u << wrap_dim(dim, std::max(shape.size(), 1));
        require(!(reduced & bit), "a dimension is repeated");
        reduced |= bit;
      }
      if (!reduced) reduced = ~0u;
    }
    for (int dim = 0; dim < shape.size(); ++dim) {
      if (reduced >> dim & 1) count *= std::exchange(kept[dim], 1);
      if (keep || !(reduced >> dim & 1)) result.push_back(kept[dim]);
    }
  }
  // The arguments at `index` and after it are `dim` and `keepdim`.
  Axes(const Call& call, int index)
      : Axes(call.tensor(0).shape(), call.values[index], call.flag(index + 1)) {}

  Dims kept;  // The shape with ones for the reduced dimensions.
  Dims result;
  int64_t count = 1;
};

struct Finish {
  double divisor = 1;
  bool square_root = false;
  const Tensor* center = nullptr;
};

Tensor reduce(ReduceOp op, const Tensor& input, const Axes& axes, DType compute, DType dtype,
              const Finish& finish = {}) {
  const Tensor out = Tensor::empty(input.device(), axes.kept, dtype);
  launch(ReduceTask{op, compute, out, input, finish.center, finish.divisor, finish.square_root});
  return out.as_strided(axes.result, contiguous_strides(axes.result));
}

Tensor reduce(ReduceOp op, const Tensor& input, const Axes& axes, const Finish& finish = {}) {
  return reduce(op, input, axes, widened(input.dtype()), input.dtype(), finish);
}

// The input of a sum or product and the dtype of its result, given the `dtype` argument.
std::pair<Tensor, DType> accumulated(const Call& call, int index) {
  const Tensor& input = call.tensor(0);
  const DType usual = is_float(input.dtype()) ? input.dtype() : DType::Int64;
  // In place, and with `out=`, torch accumulates in the destination's dtype.
  const DType dtype =
      call.get_or(index, call.destination.defined() ? call.destination.dtype() : usual);
  require_supported(only(dtype) & kNumbers & ~only(DType::Bool), "no kernel for this dtype");
  const bool widens_exactly =
      promote(input.dtype(), dtype) == dtype && is_float(input.dtype()) == is_float(dtype);
  return {widens_exactly ? input : as_dtype(input, dtype), dtype};
}

template <ReduceOp Op>
Result accumulate(const Call& call) {
  const auto [input, dtype] = accumulated(call, 3);
  return reduce(Op, input, Axes(call, 1), is_float(dtype) ? widened(dtype) : DType::Int64, dtype);
}

template <ReduceOp Op>
Result cumulative(const Call& call) {
  const auto [input, dtype] = accumulated(call, 2);
  const Dims around = shape_around(input.shape(), call.integer(1));
  Tensor out = Tensor::empty(input.device(), input.shape(), dtype);
  launch(ScanTask{Op, out.view(around), as_contiguous(input).view(around)});
  return out;
}

Result mean(const Call& call) {
  const DType dtype = call.get_or(3, call.tensor(0).dtype());
  require(is_float(dtype), "the mean needs a float dtype");
  const Axes axes(call, 1);
  const Tensor input = is_half(dtype) ? call.tensor(0) : as_dtype(call.tensor(0), dtype);
  return reduce(ReduceOp::Sum, input, axes, widened(dtype), dtype, {.divisor = double(axes.count)});
}

template <ReduceOp Op>
Result extreme(const Call& call) {
  return reduce(Op, call.tensor(0),
                call.count > 1 ? Axes(call, 1) : Axes(call.tensor(0).shape(), {}, false));
}

template <ReduceOp Op>
Result extreme_with_index(const Call& call) {
  const Tensor& input = call.tensor(0);
  const Axes axes(call, 1);
  const Dims around =
      call.has(1) ? shape_around(input.shape(), call.integer(1)) : Dims{1, input.numel(), 1};
  const Tensor indices = Tensor::empty(input.device(), axes.result, DType::Int64);
  if (const OnePassReductions* one_pass = OnePassReductions::of(input)) {
    const Tensor values = Tensor::empty(input.device(), axes.result, input.dtype());
    one_pass->find_extremes(Op, values, indices, reshape(input, around));
    return {values, indices};
  }
  const Tensor values = reduce(Op, input, axes);
  launch(LocateTask{indices, reshape(input, around), values});
  return {values, indices};
}

template <ReduceOp Op>
Result index_of_extreme(const Call& call) {
  require(call.tensor(0).dtype() != DType::Bool, "a bool is not allowed here");
  return extreme_with_index<Op>(call).indices;
}

template <ReduceOp Op>
Result truth(const Call& call) {
  const Dims* dims = call.get_if<Dims>(1);
  require_supported(!dims || !dims->empty(), "there is nothing to reduce");
  return reduce(Op, as_dtype(call.tensor(0), DType::Bool), Axes(call, 1));
}

// In double. A sum of doubles rounds, and can overflow, so those are measured from the first:
// equal elements then have exactly their own mean.
Tensor precise_mean(const Tensor& input, const Axes& axes) {
  const Tensor mean = Tensor::empty(input.device(), axes.kept, DType::Float64);
  const bool shifts = input.dtype() == DType::Float64;
  const Tensor first =
      shifts ? as_contiguous(input.as_strided(axes.kept, input.strides())) : Tensor();
  launch(ReduceTask{ReduceOp::Sum, DType::Float64, mean, input, shifts ? &first : nullptr,
                    double(axes.count)});
  if (shifts) apply_into(mean, E::add, {mean, first, 1.0});
  return mean;
}

// In double and in two passes, so that neither a large mean nor a large spread spoils it.
Tensor variance(const Tensor& input, const Axes& axes, double correction, bool square_root) {
  require_supported(axes.count > correction, "there are no degrees of freedom");
  if (const OnePassReductions* one_pass = OnePassReductions::of(input)) {
    const Tensor out = Tensor::empty(input.device(), axes.result, input.dtype());
    one_pass->sum_squared_deviations({ReduceOp::SquareSum, DType::Float64, out.view(axes.kept),
                                      input, nullptr, axes.count - correction, square_root});
    return out;
  }
  const Tensor center = precise_mean(input, axes);
  return reduce(ReduceOp::SquareSum, input, axes, DType::Float64, input.dtype(),
                {axes.count - correction, square_root, &center});
}

template <bool SquareRoot>
Result spread(const Call& call) {
  const Tensor& input = call.tensor(0);
  if (call.count == 2)
    return variance(input, Axes(input.shape(), {}, false), call.real(1), SquareRoot);
  return variance(input, Axes(input.shape(), call.values[1], call.flag(3)),
                  call.has(2) ? call.real(2) : 1, SquareRoot);
}

Tensor vector_norm(const Tensor& input, const Axes& axes, double order) {
  if (order == 1 || (axes.count == 1 && order != 0)) return reduce(ReduceOp::AbsSum, input, axes);
  if (order == 2) return reduce(ReduceOp::SquareSum, input, axes, {.square_root = true});
  if (order == INFINITY) return reduce(ReduceOp::AbsMax, input, axes);
  const DType compute = widened(input.dtype());
  if (order == 0)
    return reduce(ReduceOp::Sum, apply(E::ne, {input, 0.0}), axes, compute, input.dtype());
  const Tensor sizes = apply(E::abs, {as_dtype(input, compute)});
  if (order == -INFINITY) return reduce(ReduceOp::Min, sizes, axes, compute, input.dtype());
  apply_into(sizes, E::pow, {sizes, order});
  return as_dtype(apply(E::pow, {reduce(ReduceOp::Sum, sizes, axes), 1 / order}), input.dtype());
}

Result norm(const Call& call) {
  const Tensor& input = call.tensor(0);
  const DType dtype = call.get_or(4, input.dtype());
  require(promote(input.dtype(), dtype) == dtype, "the dtype would narrow the input");
  if (const auto* name = call.get_if<std::string_view>(1)) {
    require_supported(*name == "fro" && call.get_or(2, Dims{}).size() <= 2, "a matrix norm");
  }
  return vector_norm(as_dtype(input, dtype), Axes(call, 2),
                     call.get_if<Scalar>(1) ? call.real(1) : 2);
}

// torch.linalg.norm, where it is not a matrix norm other than Frobenius's.
Result linalg_norm(const Call& call) {
  const int dims = call.has(2) ? call.get<Dims>(2).size() : call.tensor(0).rank();
  const bool suits = call.get_if<Scalar>(1) ? dims == 1
                     : call.has(1)          ? dims == 2
                                            : !call.has(2) || dims == 1 || dims == 2;
  require_supported(suits, "a matrix norm");
  return norm(call);
}

Result distance(const Call& call) {
  const Tensor difference = apply(E::sub, {call.tensor(0), call.tensor(1), 1.0});
  return vector_norm(difference, Axes(difference.shape(), {}, false), call.real(2));
}

Result normalize(const Call& call) {
  const Tensor& input = call.tensor(0);
  const Tensor lengths =
      vector_norm(input, Axes(input.shape(), call.values[2], true), call.real(1));
  return apply(call, E::div, {input, apply(E::clamp_min, {lengths, call.real(3)})});
}

}  // namespace

OpList reduction_ops() {
  using enum ReduceOp;
  // clang-format off
  constexpr const char* kWhole = "input: tensor";
  constexpr const char* kOverDims = "input: tensor, dim: ints|none = None, keepdim: bool = False";
  constexpr const char* kOverDim = "input: tensor, dim: int, keepdim: bool = False";
  constexpr const char* kOverDimOrAll = "input: tensor, dim: int|none = None, keepdim: bool = False";
  constexpr const char* kWithDType = "input: tensor, dim: ints|none = None, keepdim: bool = False, *, dtype: dtype|none = None";
  constexpr const char* kAlongDim = "input: tensor, dim: int, *, dtype: dtype|none = None";
  OpList ops = {
    {"sum", kAnyDType, kWithDType, accumulate<Sum>},
    {"prod", kNumbers, kWithDType, accumulate<Product>},
    {"mean", kNumbers, kWithDType, mean},
    {"cumsum", kNumbers, kAlongDim, cumulative<Sum>},
    {"cumprod", kNumbers, kAlongDim, cumulative<Product>},
    {"min", kNumbers, kWhole, extreme<Min>},
    {"max", kNumbers, kWhole, extreme<Max>},
    {"min", kNumbers, kOverDim, extreme_with_index<Min>},
    {"max", kNumbers, kOverDim, extreme_with_index<Max>},
    {"amin", kNumbers, kOverDims, extreme<Min>},
    {"amax", kNumbers, kOverDims, extreme<Max>},
    {"argmin", kNumbers, kOverDimOrAll, index_of_extreme<Min>},
    {"argmax", kNumbers, kOverDimOrAll, index_of_extreme<Max>},
    {"all", kNumbers, kOverDims, truth<Min>},
    {"any", kNumbers, kOverDims, truth<Max>},
    {"norm", kFloats, "input: tensor, p: number|str|none = 2, dim: ints|none = None, keepdim: bool = False, *, dtype: dtype|none = None", norm},
    {"vector_norm", kFloats, "x: tensor, ord: number = 2, dim: ints|none = None, keepdim: bool = False, *, dtype: dtype|none = None", norm},
    {"linalg_norm", kFloats, "input: tensor, ord: number|str|none = None, dim: ints|none = None, keepdim: bool = False, *, dtype: dtype|none = None", linalg_norm},
    {"dist", kFloats, "input: tensor, other: tensor, p: number = 2", distance},
    {"normalize", kFloats, "input: tensor, p: number = 2, dim: ints = 1, eps: number = 1e-12", normalize},
  };
  // `unbiased` is a correction of 1 or 0.
  for (const char* signature : {
         "input: tensor, unbiased: bool",
         "input: tensor, dim: ints|none = None, unbiased: bool = True, keepdim: bool = False",
         "input: tensor, dim: ints|none = None, *, correction: number|none, keepdim: bool = False"}) {
    ops.insert(ops.end(), {{"var", kFloats, signature, spread<false>}, {"std", kFloats, signature, spread<true>}});
  }
  // clang-format on
  return ops;
}

}  // namespace rt::ops
