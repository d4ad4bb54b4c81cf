#include <cstring>

#include "common/elementwise_rows.h"
#include "cpu_reference.h"

namespace rt::testing {
namespace {

TEST(every_elementwise_operation_agrees_in_packs_and_misaligned) {
  const Dims shape{3, 200};
  for (const auto [op, name, signature, arity] : kElementwiseRows) {
    if (!computes_in(rule_of(op), Float32)) continue;
    for (DType dtype : kGpuFloats) {
      std::vector<HeapTensor> inputs;
      for (int i = 0; i < arity; ++i) {
        inputs.push_back(awkward(shape, op == ElementwiseOp::where && i == 0 ? Bool : dtype));
      }
      const HeapTensor wanted(shape, rule_of(op) == DTypeRule::Comparison ? Bool : dtype);
      launch(
          ElementwiseTask{op, Float32, wanted, std::vector<Operand>(inputs.begin(), inputs.end())});
      for (int shift : {0, 1}) {
        std::vector<Tensor> moved;
        for (const Tensor& input : inputs) moved.push_back(to_gpu(input, shift));
        const Tensor out = Tensor::empty(cuda::device(0), shape, wanted.dtype());
        launch(ElementwiseTask{op, Float32, out, std::vector<Operand>(moved.begin(), moved.end())});
        const bool cancels = op == ElementwiseOp::gelu || op == ElementwiseOp::lgamma;
        expect_same(name, wanted, out, cancels ? 4 : 0);
      }
    }
  }
}

TEST(elementwise_covers_every_length_around_a_pack_and_a_block) {
  for (DType dtype : kGpuFloats) {
    for (int64_t length : {1, 3, 4, 7, 8, 9, 1023, 1025, 2048, 4088, 4096, 4097, 4104, 8199}) {
      expect_same("mul", {sixteenths({length}, dtype), sixteenths({length}, dtype)}, kExact);
      expect_same("lt", {sixteenths({length}, dtype), Scalar(0.5)}, kExact);
    }
  }
}

TEST(elementwise_broadcasts_and_follows_any_strides) {
  for (DType dtype : {Float32, DType::BFloat16}) {
    for (const Dims& shape : {Dims{3, 5, 2}, Dims{3, 5, 24}, Dims{2, 19, 37}, Dims{2, 16, 136}}) {
      for (Layout layout : {Contiguous, Transposed, Reversed, PaddedRows, Spaced}) {
        for (const Dims& other :
             {Dims{}, Dims{shape[2]}, Dims{shape[1], 1}, Dims{shape[0], 1, shape[2]}, shape}) {
          expect_same("add", {sixteenths(shape, dtype, layout), sixteenths(other, dtype)}, kExact,
                      {{"alpha", Scalar(0.5)}});
        }
      }
    }
  }
  const Dims eight{2, 3, 2, 3, 2, 3, 2, 8};
  expect_same("sub", {sixteenths(eight, Float32), sixteenths({2, 1, 2, 1, 2, 1, 2, 1}, Float32)},
              kExact);
}

TEST(elementwise_reads_operands_of_any_dtype) {
  for (DType other : {Bool, Int32, Int64, DType::Float16, DType::BFloat16}) {
    expect_same("mul", {sixteenths({5, 64}, Float32), sixteenths({64}, other)}, kExact);
  }
  expect_same("masked_fill",
              {sixteenths({4, 64}, DType::Float16), sixteenths({4, 1}, Bool), Scalar(-INFINITY)},
              kExact);
  expect_same("isclose", {awkward({300}, Float32), awkward({300}, Float32)}, kExact);
}

TEST(elementwise_writes_in_place_and_leaves_the_gaps_alone) {
  for (int64_t cols : {64, 61}) {
    const HeapTensor whole = sixteenths({40, 72}, DType::Float16);
    const Tensor moved = to_gpu(whole);
    for (const Tensor& tensor : {Tensor(whole), moved}) {
      const Tensor part = tensor.narrow(1, 0, cols);
      const Operand inputs[] = {part, 3.0};
      launch(ElementwiseTask{ElementwiseOp::mul, Float32, part, inputs});
    }
    expect_same("a part, in place", whole, moved, kExact);
  }
}

TEST(copies_convert_between_all_dtypes) {
  for (int from = 0; from < kDTypeCount; ++from) {
    for (int to = 0; to < kDTypeCount; ++to) {
      for (Layout layout : {Contiguous, Transposed}) {
        const HeapTensor source = random_tensor({3, 1367}, DType(from), layout, 100);
        const HeapTensor wanted(source.shape(), DType(to));
        const Tensor out = to_gpu(wanted);
        launch(CopyTask{wanted, source});
        launch(CopyTask{out, to_gpu(source)});
        expect_same("a copy of " + describe(source), wanted, out, kExact);
      }
    }
    const Scalar value = is_float(DType(from)) ? Scalar(0.1) : Scalar(77);
    expect_same("full_like", {sixteenths({1500}, DType(from)), value}, kExact);
  }
}

TEST(copies_keep_every_bit) {
  for (DType dtype : {DType::Float16, DType::BFloat16, Float32, Float64, Int64}) {
    const HeapTensor source({4096}, dtype);
    const int64_t bytes = source.distinct_bytes();
    for (int64_t i = 0; i < bytes; ++i) source.bytes()[i] = std::byte(random_below(256) | 0x70);
    const Tensor copy = to_host(ops::compute("clone", {to_gpu(source)}));
    CHECK(std::memcmp(copy.bytes(), source.bytes(), bytes) == 0);
  }
}

TEST(joined_tensors_agree_in_packs_and_with_tails) {
  for (DType dtype : {Bool, DType::BFloat16, Float32, Int64}) {
    for (const Dims& shape : {Dims{3, 5, 32}, Dims{1, 1, 4099}, Dims{2, 3, 6}}) {
      const HeapTensor first = sixteenths(shape, dtype),
                       second = sixteenths(shape, dtype, PaddedRows);
      for (const Scalar dim : {Scalar(1), Scalar(2)}) {
        const auto joined = [&](std::vector<Tensor> pieces) {
          return ops::compute("cat", {pieces, dim});
        };
        expect_same("cat", joined({first, second}), joined({to_gpu(first), to_gpu(second)}),
                    kExact);
      }
    }
  }
}

TEST(what_has_no_kernel_is_refused) {
  const Tensor doubles = to_gpu(sixteenths({8}, Float64)), one = to_gpu(sixteenths({1}, Float32));
  CHECK_THROWS(Unsupported, "no CUDA kernel", ops::compute("exp", {doubles}));
  CHECK_THROWS(Unsupported, "no CUDA kernel", ops::compute("sum", {doubles}));
  CHECK_THROWS(Unsupported, "no CUDA kernel",
               ops::compute("neg", {to_gpu(sixteenths({8}, Int64))}));
  CHECK_THROWS(Unsupported, "2^31", ops::compute("sum", {one.expand({int64_t{1} << 31})}));
}

}  // namespace
}  // namespace rt::testing
