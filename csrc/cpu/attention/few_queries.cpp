#include "core/parallel.h"
#include "cpu/attention/algorithms.h"
#include "cpu/gemm/few_vectors.h"
#include "cpu/kernels/fold.h"
#include "cpu/scratch.h"

namespace rt::cpu::RT_LEVEL {
namespace {

// Turns one query's scores into weights that sum to 1, or to 0 if every key is masked.
template <class T>
[[gnu::flatten]] void weigh(T* scores, int64_t keys, T scale, const Tile* mask, T* staging) {
  using V = Vec<T>;
  if (mask) {
    const bool boolean = mask->dtype == DType::Bool;
    map_row(
        scores, keys, [&](V score, V term) { return fma(score, scale, mask_term(term, boolean)); },
        scores, row_of(*mask, keys, staging));
  } else {
    map_row(scores, keys, [&](V score) { return score * scale; }, scores);
  }
  const V largest = fold_row<ReduceOp::Max>(scores, keys);
  map_row(scores, keys, [&](V score) { return softmax_weight(score, largest); }, scores);
  const T total = sum_long_row<ReduceOp::Sum>(scores, keys), inverse = total == 0 ? 0 : 1 / total;
  map_row(scores, keys, [&](V weight) { return weight * inverse; }, scores);
}

}  // namespace

// The queries of all the heads that share a key head go through it together.
template <class T>
void attend_with_few_queries(const AttentionTask& task) {
  const int64_t key_heads = task.key.size(1), group = task.query.size(1) / key_heads;
  const int64_t queries = task.query.size(2), features = task.query.size(3);
  const int64_t keys = task.causal ? std::min(queries, task.key.size(2)) : task.key.size(2);
  const int64_t value_features = task.value.size(3);
  const int64_t rows = group * queries, passes = ceil_div(rows, kFewVectors);
  const int workers = worker_count(task.query.numel() * keys, kProductGrain / 4);

  parallel_tasks(task.key.size(0) * key_heads * passes, workers, [&](auto next) {
    const Scratch<T> x(kFewVectors * features), scores(kFewVectors * keys), staging(keys);
    const Scratch<T> sums(kFewVectors * value_features);
    while (const auto job = next()) {
      const int64_t batch = *job / passes / key_heads, key_head = *job / passes % key_heads;
      const int64_t first = *job % passes * kFewVectors;
      const int count = std::min<int64_t>(kFewVectors, rows - first);
      const auto row = [&](const Tensor& tensor, int i) {
        return head_of(tensor, batch, key_head * group + (first + i) / queries)
            .at((first + i) % queries, 0);
      };

      for (int i = 0; i < count; ++i)
        copy_tile(Tile::of(&x[i * features]), row(task.query, i), 1, features);
      multiply_few_vectors<T>({head_of(task.key, batch, key_head), keys, features, x.data(),
                               features, count, scores.data(), keys});
      for (int i = 0; i < count; ++i) {
        const int64_t visible = task.causal ? std::min(keys, (first + i) % queries + 1) : keys;
        const Tile mask = task.mask ? row(*task.mask, i) : Tile{};
        weigh<T>(&scores[i * keys], visible, task.scale, task.mask ? &mask : nullptr,
                 staging.data());
        std::fill_n(&scores[i * keys] + visible, keys - visible, 0);
      }
      multiply_few_vectors<T>({head_of(task.value, batch, key_head).transposed(), value_features,
                               keys, scores.data(), keys, count, sums.data(), value_features});
      for (int i = 0; i < count; ++i) {
        copy_tile(row(task.out, i), Tile::of(&sums[i * value_features]), 1, value_features);
      }
    }
  });
}

template void attend_with_few_queries<float>(const AttentionTask&);
template void attend_with_few_queries<double>(const AttentionTask&);

}  // namespace rt::cpu::RT_LEVEL
