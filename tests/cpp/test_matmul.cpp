// Matrix products and attention.
#include "tensors.h"

namespace rt::testing {
namespace {

struct Dot {
  double value = 0, scale = 0;
};

// Unchecked by the sanitizers, which would make this most of the tests' time.
[[gnu::no_sanitize("address", "undefined")]] Dot dot(const double* a, const double* b, int64_t n) {
  Dot sum;
  for (int64_t i = 0; i < n; ++i) {
    sum.value += a[i] * b[i];
    sum.scale += __builtin_fabs(a[i] * b[i]);
  }
  return sum;
}

enum class Bias { None, PerColumn, PerRow };

void check_matmul(const Tensor& a, const Tensor& b, Bias kind = Bias::None,
                  Layout out_layout = Contiguous, std::optional<DType> out_dtype = {}) {
  const int64_t rows = a.size(-2), depth = a.size(-1), cols = b.size(-1);
  const Dims batch =
      broadcast_shapes(a.shape().slice(0, a.rank() - 2), b.shape().slice(0, b.rank() - 2));
  const auto batched = [&](int64_t height, int64_t width) {
    Dims shape = batch;
    shape.push_back(height);
    shape.push_back(width);
    return shape;
  };
  const HeapTensor out(batched(rows, cols), out_dtype.value_or(a.dtype()), out_layout);
  const HeapTensor bias =
      random_tensor(kind == Bias::PerRow ? Dims{rows, 1} : Dims{cols}, a.dtype());
  const Values left = values_of(a.expand(batched(rows, depth)));
  const Values right = values_of(b.transpose(-1, -2).expand(batched(cols, depth)));
  const Values added =
      kind == Bias::None ? Values(out.numel()) : values_of(bias.expand(out.shape()));
  Expected expected;
  for (size_t i = 0; i < added.size(); ++i) {
    const int64_t row = i / cols, col = row / rows * cols + i % cols;
    const Dot sum = dot(&left[row * depth], &right[col * depth], depth);
    expected.add(sum.value + added[i], sum.scale + std::fabs(added[i]));
  }
  expect_output(message(describe(a), describe(b), "bias ", int(kind)),
                MatmulTask{out, a, b, kind == Bias::None ? nullptr : &bias}, expected);
}

struct Sizes {
  int64_t rows, depth, cols;
};

// Each operand by rows and by columns, with the kinds of bias in turn.
void check_orientations(Sizes sizes, DType dtype) {
  for (Layout left : {Contiguous, Transposed}) {
    for (Layout right : {Contiguous, Transposed}) {
      check_matmul(random_tensor({sizes.rows, sizes.depth}, dtype, left),
                   random_tensor({sizes.depth, sizes.cols}, dtype, right), Bias(random_below(3)));
    }
  }
}

TEST(matmul_by_few_vectors) {
  for (DType dtype : kFloatDTypes) {
    for (int64_t few = 1; few <= 4; ++few) {
      for (Sizes sizes : {Sizes{few, 1, 3}, {few, 7, 1}, {few, 67, 53}, {131, 33, few}}) {
        check_orientations(sizes, dtype);
      }
    }
  }
  check_orientations({1, 259, 1031}, Float32);
  check_orientations({4201, 19, 3}, DType::BFloat16);
}

TEST(matmul_fills_partial_tiles_of_every_height_and_width) {
  for (DType dtype : {Float32, Float64}) {
    for (int64_t cols = 5; cols <= 70; ++cols) {
      const int64_t rows = 5 + cols % 13, depth = cols % 3 ? 65 : 1 + cols % 10;
      check_matmul(random_tensor({rows, depth}, dtype), random_tensor({depth, cols}, dtype),
                   Bias(random_below(3)));
    }
  }
}

TEST(matmul_crosses_blocks_of_rows_columns_and_depth) {
  for (DType dtype : kFloatDTypes) check_orientations({29, 71, 83}, dtype);
  for (Sizes sizes : {Sizes{397, 19, 33}, {7, 35, 1043}, {13, 2101, 18}}) {
    check_orientations(sizes, Float32);
  }
  check_matmul(random_tensor({199, 2053}, Float32), random_tensor({2053, 17}, Float32));
  check_matmul(random_tensor({5, 1100}, Float64), random_tensor({1100, 530}, Float64));
  check_matmul(random_tensor({25, 2101}, DType::BFloat16),
               random_tensor({2101, 35}, DType::BFloat16, Transposed), Bias::PerColumn);
}

TEST(matmul_streams_large_weights_past_few_rows) {
  for (DType dtype : {Float32, DType::BFloat16}) check_orientations({13, 139, 1031}, dtype);
  check_orientations({163, 41, 803}, Float32);
}

TEST(matmul_packs_ahead_for_many_workers) {
  check_orientations({419, 1051, 21}, Float32);
  check_matmul(random_tensor({2, 301, 2101}, Float64), random_tensor({2, 2101, 13}, Float64));
}

TEST(matmul_slices_a_great_depth) {
  check_matmul(random_tensor({1, 530'001}, Float32), random_tensor({530'001, 1}, Float32));
  for (DType dtype : {Float32, DType::Float16}) check_orientations({1, 25'001, 1}, dtype);
  check_matmul(random_tensor({5, 16'411}, Float32), random_tensor({16'411, 6}, Float32),
               Bias::PerColumn);
}

TEST(matmul_broadcasts_and_merges_batches) {
  const std::pair<Dims, Dims> kShapes[] = {
      {{3, 7, 19}, {3, 19, 21}}, {{3, 7, 19}, {19, 21}},       {{7, 19}, {3, 19, 21}},
      {{9, 1, 19}, {19, 21}},    {{21, 19}, {9, 19, 1}},       {{2, 1, 7, 19}, {3, 19, 6}},
      {{40, 1, 9}, {40, 9, 1}},  {{20, 13, 33}, {20, 33, 37}},
  };
  for (const auto& [left, right] : kShapes) {
    for (Layout layout : {Contiguous, Transposed, Reversed}) {
      for (Bias bias : {Bias::None, Bias::PerColumn, Bias::PerRow}) {
        check_matmul(random_tensor(left, Float32, layout),
                     random_tensor(right, Float32, Layout(random_below(3))), bias);
      }
    }
  }
}

TEST(matmul_follows_any_strides_and_widens_its_output) {
  for (int64_t rows : {2, 23}) {
    for (Layout layout : {Transposed, PaddedRows, Spaced}) {
      check_matmul(random_tensor({rows, 67}, Float32, layout),
                   random_tensor({67, 48}, Float32, layout), Bias::PerColumn, layout);
    }
    check_matmul(random_tensor({1, 67}, Float32).expand({rows, 67}),
                 random_tensor({67, 1}, Float32).expand({67, 35}));
    check_matmul(random_tensor({rows, 67}, DType::BFloat16),
                 random_tensor({67, 35}, DType::BFloat16), Bias::None, Contiguous, Float32);
  }
}

enum class Mask { None, Causal, Boolean, Additive, Padding };

struct Heads {
  int64_t batch, heads, key_heads, queries, keys, features, value_features;
};

HeapTensor random_mask(const Heads& n, Mask kind, DType dtype) {
  if (kind == Mask::Padding) return random_tensor({n.batch, 1, 1, n.keys}, Bool);
  const int64_t heads = n.heads % 2 ? 1 : n.heads;  // An odd number share one mask.
  HeapTensor mask = random_tensor({heads, n.queries, n.keys}, kind == Mask::Boolean ? Bool : dtype);
  // One query sees no key at all, and another none in the first blocks.
  Values values = values_of(mask);
  const double hidden = kind == Mask::Boolean ? 0 : -INFINITY;
  std::fill_n(values.end() - n.keys, n.keys - 1, hidden);
  std::fill_n(values.begin(), n.keys, hidden);
  assign(mask, values);
  return mask;
}

void check_attention(const Heads& n, Mask kind, DType dtype, Layout layout = Contiguous) {
  const HeapTensor query = random_tensor({n.batch, n.heads, n.queries, n.features}, dtype, layout);
  const HeapTensor key = random_tensor({n.batch, n.key_heads, n.keys, n.features}, dtype, layout);
  const HeapTensor value =
      random_tensor({n.batch, n.key_heads, n.keys, n.value_features}, dtype, layout);
  const HeapTensor out({n.batch, n.heads, n.queries, n.value_features}, dtype, layout);
  const HeapTensor compact_mask = random_mask(n, kind, dtype);
  const Tensor mask = compact_mask.expand({n.batch, n.heads, n.queries, n.keys});
  const bool masked = kind > Mask::Causal;
  const double scale = 2 / std::sqrt(n.features);

  const Values q = values_of(query), k = values_of(key), v = values_of(value.transpose(2, 3));
  const Values m = values_of(mask);
  Expected expected;
  for (int64_t row = 0; row < n.batch * n.heads * n.queries; ++row) {
    const int64_t key_head = row / n.queries / (n.heads / n.key_heads);
    Values weights(n.keys);
    double total = 0;
    for (int64_t j = 0; j < n.keys && (kind != Mask::Causal || j <= row % n.queries); ++j) {
      const Dot score =
          dot(&q[row * n.features], &k[(key_head * n.keys + j) * n.features], n.features);
      weights[j] = std::exp(score.value * scale);
      if (masked)
        weights[j] *= mask.dtype() == Bool ? m[row * n.keys + j] : std::exp(m[row * n.keys + j]);
      total += weights[j];
    }
    for (int64_t f = 0; f < n.value_features; ++f) {
      const Dot sum = dot(weights.data(), &v[(key_head * n.value_features + f) * n.keys], n.keys);
      // The scale allows for the rounding of the scores as well.
      total == 0 ? expected.add(0) : expected.add(sum.value / total, 4 * sum.scale / total);
    }
  }
  expect_output(message(describe(query), describe(key), describe(value), "mask ", int(kind)),
                AttentionTask{out, query, key, value, masked ? &mask : nullptr, scale,
                              kind == Mask::Causal, true},
                expected);
}

constexpr Mask kMasks[] = {Mask::None, Mask::Causal, Mask::Boolean, Mask::Additive, Mask::Padding};

TEST(attention_with_few_queries) {
  for (Mask mask : kMasks) {
    for (DType dtype : kFloatDTypes) {
      check_attention({1, 1, 1, 1, 1, 1, 1}, mask, dtype);
      check_attention({2, 6, 2, 3, 37, 19, 21}, mask, dtype);
    }
    check_attention({1, 2, 2, 4, 2, 16, 32}, mask, Float32, PaddedRows);
    check_attention({2, 9, 3, 1, 263, 64, 64}, mask, Float32);
    check_attention({1, 5, 1, 2, 701, 16, 11}, mask, Float32);  // Threads split the keys.
    check_attention({1, 7, 1, 3, 70, 16, 80}, mask, Float32);   // More rows than one pass takes.
    check_attention({1, 2, 2, 7, 130, 8, 8}, mask, Float32);
  }
}

TEST(attention_in_tiles) {
  for (Mask mask : kMasks) {
    for (DType dtype : kFloatDTypes) check_attention({2, 4, 2, 21, 19, 9, 11}, mask, dtype);
    for (Layout layout : {Transposed, Reversed, PaddedRows}) {
      check_attention({2, 2, 1, 3, 23, 17, 5}, mask, Float32, layout);
      check_attention({2, 2, 2, 5, 1, 3, 16}, mask, Float32, layout);
    }
    check_attention({1, 1, 1, 263, 131, 7, 13}, mask, Float32);
    check_attention({1, 3, 3, 67, 270, 3, 2}, mask, Float32);
    check_attention({1, 2, 1, 35, 531, 16, 6}, mask, mask == Mask::Boolean ? Float64 : Float32);
  }
  check_attention({1, 1, 1, 301, 301, 5, 5}, Mask::Causal, DType::BFloat16);
}

}  // namespace
}  // namespace rt::testing
