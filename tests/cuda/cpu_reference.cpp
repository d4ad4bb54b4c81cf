#include "cpu_reference.h"

namespace rt::testing {
namespace {

int64_t span(const Tensor& tensor) { return span_of(tensor.shape(), tensor.strides()); }

double rounding_of(DType dtype) {
  return dtype == DType::BFloat16 ? 0x1p-7 : dtype == DType::Float16 ? 0x1p-10 : 0;
}

}  // namespace

Tensor to_gpu(const Tensor& host, int shift, int ordinal) {
  Device& gpu = cuda::device(ordinal);
  const Tensor memory =
      Tensor::empty(gpu, {shift + span(host)}, host.dtype()).narrow(0, shift, span(host));
  gpu.copy_from_host(memory.bytes(), host.bytes(), span(host) * size_of(host.dtype()));
  return memory.as_strided(host.shape(), host.strides());
}

Tensor to_host(const Tensor& gpu) {
  const Tensor host = Tensor::empty(cpu::device(), gpu.shape(), gpu.strides(), gpu.dtype());
  gpu.device().copy_to_host(host.bytes(), gpu.bytes(), span(gpu) * size_of(gpu.dtype()));
  return host;
}

HeapTensor awkward(const Dims& shape, DType dtype) {
  constexpr double kAwkward[] = {0,   -0.0, 1,    -1,       0.5,       2.5,
                                 100, -100, 1e-3, INFINITY, -INFINITY, NAN};
  const HeapTensor tensor = sixteenths(shape, dtype);
  Values values = values_of(tensor);
  for (size_t i = values.size() / 2; dtype != Bool && i < values.size(); ++i) {
    values[i] = kAwkward[random_below(std::size(kAwkward))];
  }
  assign(tensor, values);
  return tensor;
}

void expect_same(const std::string& what, const Tensor& cpu, const Tensor& gpu, double scale) {
  CHECK(&cpu.device() != &gpu.device() && cpu.numel() > 0 && cpu.dtype() == gpu.dtype() &&
        cpu.shape() == gpu.shape() && cpu.strides() == gpu.strides());
  const Values wanted = values_of(cpu), actual = values_of(to_host(gpu));
  const double subnormal_step = cpu.dtype() == DType::Float16 ? 0x1p-24 : 0x1p-126;
  for (size_t i = 0; i < wanted.size(); ++i) {
    const double size = std::abs(wanted[i]);
    const double allowed =
        scale == kExact || !std::isfinite(size)
            ? 0
            : 0x1p-20 * (size + scale) + rounding_of(cpu.dtype()) * size + subnormal_step;
    if (actual[i] == wanted[i] || std::abs(actual[i] - wanted[i]) <= allowed) continue;
    if (std::isnan(actual[i]) && std::isnan(wanted[i])) continue;
    throw Failure{message(what, "\n  element ", i, " of ", describe(cpu), "is ", actual[i],
                          ", not ", wanted[i])};
  }
}

void expect_same(std::string_view name, const std::vector<ops::Value>& arguments, double scale,
                 const std::vector<ops::Keyword>& keywords, int shift) {
  std::string what = message(name, " of ");
  std::vector<ops::Value> moved = arguments;
  for (ops::Value& value : moved) {
    if (const Dims* dims = std::get_if<Dims>(&value)) what += message(*dims, "; ");
    if (const Tensor* tensor = std::get_if<Tensor>(&value)) {
      what += describe(*tensor);
      value = to_gpu(*tensor, tensor->dtype() == UInt8 ? 0 : shift);  // Not a quantized matrix.
    }
  }
  const ops::Result cpu = ops::invoke(name, arguments, keywords),
                    gpu = ops::invoke(name, moved, keywords);
  expect_same(what, std::get<Tensor>(cpu.value), std::get<Tensor>(gpu.value), scale);
  if (cpu.indices.defined()) expect_same(what, cpu.indices, gpu.indices, kExact);
}

}  // namespace rt::testing
