// The backend without Python or torch:
//
//     cmake -S . -B build/cpp -DRT_TESTS=ON
//     cmake --build build/cpp --target standalone && build/cpp/standalone
#include <iostream>

#include "cpu/device.h"
#include "ops/invoke.h"

void print(const char* title, const rt::Tensor& matrix) {
  std::cout << title << ' ' << matrix.shape() << '\n';
  const auto at = matrix.accessor<const float, 2>();
  for (int64_t row = 0; row < matrix.size(0); ++row) {
    for (int64_t col = 0; col < matrix.size(1); ++col) std::cout << '\t' << at(row, col);
    std::cout << '\n';
  }
}

int main() {
  rt::Device& cpu = rt::cpu::device();
  const rt::Tensor numbers = rt::Tensor::empty(cpu, {6}, rt::DType::Float32);
  const auto at = numbers.accessor<float, 1>();
  for (int i = 0; i < 6; ++i) at(i) = i;

  const rt::Tensor x = numbers.view({2, 3});  // Views share the buffer.
  const rt::Tensor gram = rt::ops::compute("matmul", {x, x.transpose(0, 1)});
  print("x", x);
  print("x @ x.T", gram);
  print("row sums", rt::ops::compute("sum", {gram, rt::Dims{1}}, {{"keepdim", true}}));

  std::cout << cpu.allocator().stats().allocated << " bytes in use, on the "
            << rt::cpu::instruction_set() << " kernels\n";
}
