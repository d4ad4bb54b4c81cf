#include "tensors.h"

#include <cstring>
#include <random>

#include "workers.h"

namespace rt::testing {
namespace {

constexpr int kNotANumber = 0xff;  // In every float dtype: shows if a gap in an input is used.
constexpr int kUnwritten = 0x7b;   // A large number in every dtype.
constexpr double kEpsilonsAllowed = 8;

std::mt19937_64 generator;

Dims strides_for(const Dims& shape, Layout layout) {
  const int rank = shape.size();
  Dims order, padded = shape;
  for (int i = 0; i < rank; ++i) order.push_back(layout == Reversed ? i : rank - 1 - i);
  if (layout == Transposed && rank >= 2) std::swap(order[0], order[1]);
  if (layout == ChannelsLast) order = {1, 3, 2, 0};
  if (layout == PaddedRows && rank > 0) padded.back() += 3;
  Dims strides = dense_strides(padded, order);
  for (int64_t& stride : strides) stride *= layout == Spaced ? 2 : 1;
  return strides;
}

size_t bytes_spanned(const Tensor& tensor) {
  return span_of(tensor.shape(), tensor.strides()) * size_of(tensor.dtype());
}

// Where each element lies, in row-major order.
std::vector<int64_t> offsets_of(const Tensor& tensor) {
  std::vector<int64_t> offsets(tensor.numel());
  int64_t done = 1;
  for (int dim = tensor.rank() - 1; dim >= 0; --dim) {
    const int64_t end = done * tensor.size(dim), stride = tensor.stride(dim);
    for (int64_t i = done; i < end; ++i) offsets[i] = offsets[i - done] + stride;
    done = end;
  }
  return offsets;
}

Values read(const Tensor& tensor, const std::vector<int64_t>& offsets) {
  Values values(offsets.size());
  // A bool is read as a byte, since a faulty kernel may leave any value there.
  with_type(tensor.dtype() == Bool ? UInt8 : tensor.dtype(), [&]<class T> {
    const T* data = reinterpret_cast<const T*>(tensor.bytes());
    std::ranges::transform(offsets, values.begin(), [=](int64_t at) { return double(data[at]); });
  });
  return values;
}

double rounded_to(DType dtype, double value) {
  return with_type(dtype, [&]<class T> { return double(cast<T>(value)); });
}

double epsilon_of(DType dtype) {
  switch (dtype) {
    case DType::Float16: return 0x1p-10;
    case DType::BFloat16: return 0x1p-7;
    case Float32: return 0x1p-23;
    case Float64: return 0x1p-52;
    default: return 0;
  }
}

// The rounding is monotonic, so the rounded ends of the allowed range bound the output.
std::pair<Values, Values> bounds_of(const Expected& expected, DType dtype) {
  Values low = expected.values, high = expected.values;
  const double allowance = kEpsilonsAllowed * epsilon_of(widened(dtype));
  for (size_t i = 0; i < low.size(); ++i) {
    const double slack = std::isfinite(low[i]) ? allowance * expected.scales[i] : 0;
    low[i] = rounded_to(dtype, low[i] - slack);
    high[i] = rounded_to(dtype, high[i] + slack);
  }
  return {low, high};
}

bool gaps_are_unwritten(const Tensor& tensor, const std::vector<int64_t>& offsets) {
  const int64_t size = size_of(tensor.dtype());
  for (int64_t offset : offsets) std::memset(tensor.bytes() + offset * size, kUnwritten, size);
  return std::memcmp(tensor.bytes(), std::string(bytes_spanned(tensor), kUnwritten).data(),
                     bytes_spanned(tensor)) == 0;
}

}  // namespace

HeapTensor::HeapTensor(const Dims& shape, DType dtype, Layout layout) {
  const Dims strides = strides_for(shape, layout);
  const size_t bytes = span_of(shape, strides) * size_of(dtype);
  memory_.reset(new std::byte[bytes]);
  std::memset(memory_.get(), kNotANumber, bytes);
  Tensor::operator=(borrow(cpu::device(), memory_.get(), shape, strides, dtype));
}

Values values_of(const Tensor& tensor) { return read(tensor, offsets_of(tensor)); }

void assign(const Tensor& tensor, const Values& values) {
  CHECK(std::ssize(values) == tensor.numel());
  with_type(tensor.dtype(), [&]<class T> {
    T* data = tensor.data<T>();
    const double* value = values.data();
    for (int64_t offset : offsets_of(tensor)) data[offset] = cast<T>(*value++);
  });
}

void restart_random_numbers() { generator.seed(); }
int64_t random_below(int64_t limit) { return generator() % limit; }

HeapTensor random_tensor(const Dims& shape, DType dtype, Layout layout, double limit, double step) {
  if (!is_float(dtype)) step = 1;
  std::uniform_real_distribution<double> draw(dtype <= UInt8 ? 0 : -limit,
                                              dtype == Bool ? 1 : limit);
  Values values(shape.product());
  for (double& value : values) {
    value = step == 0 ? draw(generator) : std::round(draw(generator) / step) * step;
  }
  HeapTensor tensor(shape, dtype, layout);
  assign(tensor, values);
  return tensor;
}

void in_every_configuration(const std::function<void()>& body) {
  for (const std::string& instruction_set : cpu::instruction_sets()) {
    cpu::select_instruction_set(instruction_set);
    // Tiny caches make small operands cross the boundaries of blocks.
    constexpr std::pair<int, cpu::Caches> kMachines[] = {
        {1, {}}, {3, {4 << 10, 16 << 10}}, {16, {48 << 10, 2 << 20}}};
    for (const auto& [count, sizes] : kMachines) {
      const UseCaches caches(sizes);
      const UseWorkers workers(count);
      try {
        body();
      } catch (Failure& failure) {
        failure.reason += message("\n  on ", instruction_set, " with ", count, " workers");
        throw;
      }
    }
  }
}

void expect_output(const std::string& inputs, const Tensor& out, const Expected& expected,
                   const std::function<void()>& run) {
  CHECK(out.numel() > 0 && std::ssize(expected.values) == out.numel());
  const std::vector<int64_t> offsets = offsets_of(out);
  const std::pair<Values, Values> bounds = bounds_of(expected, out.dtype());
  const std::string task = message("\n  from ", inputs, "\n  to ", describe(out));
  in_every_configuration([&] {
    std::memset(out.bytes(), kUnwritten, bytes_spanned(out));
    run();
    const Values actual = read(out, offsets);
    const double *low = bounds.first.data(), *high = bounds.second.data();
    for (const double& value : actual) {
      if (std::isnan(*low) ? !std::isnan(value) : !(*low <= value && value <= *high)) {
        const size_t index = &value - actual.data();
        throw Failure{message("element ", index, " is ", value, ", not ", expected.values[index],
                              ": off by ", value - expected.values[index], task)};
      }
      ++low, ++high;
    }
    if (!out.is_dense() && !gaps_are_unwritten(out, offsets)) {
      throw Failure{"a gap between the elements was written" + task};
    }
  });
}

std::string describe(const Tensor& tensor) {
  return message(name_of(tensor.dtype()), tensor.shape(), " strides ", tensor.strides(), "; ");
}

}  // namespace rt::testing
