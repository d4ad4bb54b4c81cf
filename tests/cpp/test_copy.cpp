// Copies, conversions and gathers: the kernels whose results are exact.
#include "tensors.h"

namespace rt::testing {
namespace {

Expected exactly(const Values& values) { return {values, Values(values.size())}; }

void check_copy(const Tensor& out, const Tensor& source) {
  expect_output(describe(source), CopyTask{out, source},
                exactly(values_of(source.expand(out.shape()))));
}

// The value of a 16-bit pattern, from the definition of the format, with no exponent set aside.
double decode(int bits, int fraction_bits) {
  const int bias = (1 << (14 - fraction_bits)) - 1, one = 1 << fraction_bits;
  const int exponent = (bits & 0x7fff) >> fraction_bits;
  const double size =
      std::ldexp(bits % one + (exponent ? one : 0), std::max(exponent, 1) - bias - fraction_bits);
  return bits & 0x8000 ? -size : size;
}

template <class Half>
void check_every_half(int fraction_bits) {
  const int infinity = 0x7fff >> fraction_bits << fraction_bits;
  const HeapTensor halves({1 << 16}, dtype_of<Half>);
  Values hard_cases;
  const auto rounds_to = [&](float value, int bits) {
    hard_cases.push_back(value);
    return Half(value).bits == bits;
  };
  for (int bits = 0; bits < 1 << 16; ++bits) {
    const float value = halves.data<Half>()[bits] = std::bit_cast<Half>(uint16_t(bits));
    if ((bits & 0x7fff) > infinity) {
      CHECK(std::isnan(value) && std::isnan(float(Half(value))));
      continue;
    }
    CHECK(std::signbit(value) == (bits >= 0x8000) && rounds_to(value, bits));
    if ((bits & 0x7fff) == infinity) {
      CHECK(std::isinf(value));
      continue;
    }
    const float tie = (decode(bits, fraction_bits) + decode(bits + 1, fraction_bits)) / 2;
    CHECK(value == decode(bits, fraction_bits));
    CHECK(rounds_to(tie, bits + bits % 2));
    CHECK(rounds_to(std::nextafter(tie, 0.0f), bits));
    CHECK(rounds_to(std::nextafter(tie, tie * INFINITY), bits + 1));
  }
  // NaNs whose payload lies wholly in the bits that are cut off, or would carry into the sign.
  const HeapTensor nans({64}, Float32);
  for (int i = 0; i < 64; ++i) {
    nans.data<float>()[i] = std::bit_cast<float>(i % 2 ? 0x7f800001 : 0x7fffffff);
    CHECK(std::isnan(float(Half(nans.data<float>()[i]))));
  }

  const HeapTensor floats({std::ssize(hard_cases)}, Float32);
  assign(floats, hard_cases);
  check_copy(HeapTensor(halves.shape(), Float32), halves);
  check_copy(HeapTensor(floats.shape(), dtype_of<Half>), floats);
  check_copy(HeapTensor(nans.shape(), dtype_of<Half>), nans);
}

TEST(every_float16_widens_exactly_and_rounds_ties_to_even) { check_every_half<rt::Float16>(10); }
TEST(every_bfloat16_widens_exactly_and_rounds_ties_to_even) { check_every_half<rt::BFloat16>(7); }

TEST(numbers_convert_as_in_torch) {
  CHECK(cast<uint8_t>(-1.5f) == 255 && cast<int32_t>(-1.9) == -1 && cast<int8_t>(200) == -56);
  CHECK(cast<bool>(0.25) && cast<bool>(NAN) && !cast<bool>(-0.0) && cast<bool>(256));
  CHECK(Scalar(INT64_MAX).as<int64_t>() == INT64_MAX && Scalar(true).as<double>() == 1);
}

TEST(copy_converts_between_all_dtypes) {
  for (int from = 0; from < kDTypeCount; ++from) {
    for (Layout layout : {Contiguous, Transposed, Spaced}) {
      const HeapTensor source = random_tensor({19, 67}, DType(from), layout, 120);
      for (int to = 0; to < kDTypeCount; ++to) check_copy(HeapTensor({19, 67}, DType(to)), source);
    }
  }
}

TEST(copy_moves_between_all_layouts) {
  for (DType dtype : {Int8, DType::BFloat16, Float32, Int64}) {
    for (const Dims& shape : {Dims{}, Dims{1, 1}, Dims{3, 1, 5}, Dims{2, 17, 33}, Dims{130, 3}}) {
      for (Layout from : {Contiguous, Transposed, Reversed, PaddedRows, Spaced}) {
        const HeapTensor source = random_tensor(shape, dtype, from, 120);
        for (Layout to : {Contiguous, Transposed, Spaced}) {
          check_copy(HeapTensor(shape, dtype, to), source);
        }
      }
    }
  }
}

TEST(copy_splits_large_tensors_into_tiles) {
  check_copy(HeapTensor({270'001}, Float32), random_tensor({270'001}, Float32));
  check_copy(HeapTensor({301, 257}, Float32), random_tensor({301, 257}, Float32, Transposed));
  check_copy(HeapTensor({2, 3, 101, 103}, DType::Float16, ChannelsLast),
             random_tensor({2, 3, 101, 103}, Float64));
}

TEST(copy_broadcasts_tensors_and_numbers) {
  for (DType dtype : {Bool, Int16, DType::Float16, Float32, Float64}) {
    for (Layout layout : {Contiguous, Transposed, PaddedRows}) {
      const HeapTensor out({3, 18, 35}, dtype, layout);
      for (const Dims& shape : {Dims{}, Dims{35}, Dims{18, 1}, Dims{3, 1, 35}}) {
        check_copy(out, random_tensor(shape, Float32, Contiguous, 9));
      }
      expect_output("a number", CopyTask{out, -2.5}, exactly(Values(out.numel(), -2.5)));
    }
  }
}

void check_gather(const Tensor& input, int dim, const Dims& index_shape) {
  Dims shape = input.shape();
  shape[dim] = index_shape[dim];
  const HeapTensor out(shape, input.dtype()), index(index_shape, Int64);
  for (int64_t i = 0; i < index.numel(); ++i) {
    index.data<int64_t>()[i] = random_below(input.size(dim));
  }
  const Values x = values_of(input), chosen = values_of(index.expand(shape));
  const int64_t inner = shape.slice(dim + 1, shape.size()).product(), count = input.size(dim);
  Expected expected;
  for (int64_t i = 0; i < out.numel(); ++i) {
    expected.add(x[(i / inner / shape[dim] * count + chosen[i]) * inner + i % inner]);
  }
  expect_output(describe(input) + describe(index), GatherTask{out, input, index, dim}, expected);
}

TEST(gather_picks_rows_and_elements) {
  for (DType dtype : {UInt8, DType::BFloat16, Float32, Int64}) {
    for (Layout layout : {Contiguous, Reversed, Spaced}) {
      const HeapTensor input = random_tensor({5, 11, 19}, dtype, layout, 100);
      check_gather(input, 0, {9, 1, 1});
      check_gather(input, 1, {5, 3, 19});
      check_gather(input, 2, {1, 1, 40});
      check_gather(input, 2, {5, 11, 1});
    }
  }
  check_gather(random_tensor({3, 8200}, Float32), 0, {7, 1});
  check_gather(random_tensor({50, 67}, Float32), 0, {1001, 1});
  check_gather(random_tensor({100}, Float32), 0, {30'011});
}

TEST(gather_refuses_an_index_out_of_range_from_any_worker) {
  const HeapTensor input = random_tensor({4, 64}, Float32), out({2100, 64}, Float32);
  const HeapTensor index({2100, 1}, Int64);
  assign(index, Values(2100, 3));
  for (int64_t wrong : {int64_t{4}, int64_t{-1}, INT64_MIN}) {
    index.data<int64_t>()[2099] = wrong;
    in_every_configuration([&] {
      CHECK_THROWS(InvalidArgument, "out of range", launch(GatherTask{out, input, index, 0}));
    });
  }
}

}  // namespace
}  // namespace rt::testing
