#include <numeric>

#include "core/parallel.h"
#include "cpu/attention/algorithms.h"
#include "cpu/gemm/few_vectors.h"
#include "cpu/kernels/fold.h"
#include "cpu/scratch.h"

namespace rt::cpu::RT_ISA {
namespace {

// A softmax's denominator, as total * exp(largest).
template <class T>
struct Mass {
  T largest, total;
};

// Turns one query's scores into weights that sum to 1, or to 0 if every key is masked.
template <class T>
[[gnu::flatten]] Mass<T> weigh(T* scores, int64_t keys, T scale, const Tile* mask, T* staging) {
  using V = Vec<T>;
  if (mask) {
    const bool boolean = mask->dtype == DType::Bool;
    map_row(
        scores, keys, [&](V score, V term) { return fma(score, scale, mask_term(term, boolean)); },
        scores, row_of(*mask, keys, staging));
  } else {
    map_row(scores, keys, [&](V score) { return score * scale; }, scores);
  }
  const T largest = fold_row<ReduceOp::Max>(scores, keys);
  map_row(scores, keys, [&](V score) { return softmax_weight<T>(score, largest); }, scores);
  const T total = sum_long_row<ReduceOp::Sum>(scores, keys), inverse = total == 0 ? 0 : 1 / total;
  map_row(scores, keys, [&](V weight) { return weight * inverse; }, scores);
  return {largest, total};
}

// The queries of all the heads that share a key head go through it together, a few in each pass.
// If passes are too few to share out evenly, each is cut into runs of keys.
template <class T>
class FewQueries {
 public:
  explicit FewQueries(const AttentionTask& task)
      : task_(task),
        key_heads_(task.key.size(1)),
        group_(task.query.size(1) / key_heads_),
        queries_(task.query.size(2)),
        features_(task.query.size(3)),
        value_features_(task.value.size(3)),
        keys_(task.causal ? std::min(queries_, task.key.size(2)) : task.key.size(2)),
        passes_per_head_(ceil_div(group_ * queries_, kFewVectors)) {}

  void run() const {
    const int64_t passes = task_.key.size(0) * key_heads_ * passes_per_head_;
    const int workers = worker_count(task_.query.numel() * keys_, kMatmulGrain / 4);
    const int64_t even = passes >= 4 * workers ? 1 : workers / std::gcd(passes, workers);
    const int64_t runs = std::clamp<int64_t>(keys_ / kShortestRun, 1, task_.causal ? 1 : even);
    const int64_t kept = runs > 1 ? passes * runs * kFewVectors : 0;
    const Scratch<T> kept_sums(kept * value_features_);
    const Scratch<Mass<T>> kept_masses(kept);

    parallel_tasks(passes * runs, workers, [&](auto next) {
      const Scratch<T> own_sums(kFewVectors * value_features_);
      Mass<T> own_masses[kFewVectors];
      while (const auto job = next()) {
        const int64_t pass = *job / runs, run = *job % runs, at = *job * kFewVectors;
        T* const sums = kept ? &kept_sums[at * value_features_] : own_sums.data();
        attend(pass, keys_ * run / runs, keys_ * (run + 1) / runs, sums,
               kept ? &kept_masses[at] : own_masses);
        if (!kept) store(pass, sums);
      }
    });
    for (int64_t pass = 0; kept && pass < passes; ++pass) {
      T* const sums = &kept_sums[pass * runs * kFewVectors * value_features_];
      for (int i = 0; i < rows_in(pass); ++i) {
        merge(sums + i * value_features_, &kept_masses[pass * runs * kFewVectors + i], runs);
      }
      store(pass, sums);
    }
  }

 private:
  // Long enough that merging the runs is a small part of the work.
  static constexpr int64_t kShortestRun = 128;

  int64_t first_row(int64_t pass) const { return pass % passes_per_head_ * kFewVectors; }
  int rows_in(int64_t pass) const {
    return std::min<int64_t>(kFewVectors, group_ * queries_ - first_row(pass));
  }

  Tile row(const Tensor& tensor, int64_t pass, int index) const {
    const int64_t head = pass / passes_per_head_, at = first_row(pass) + index;
    return head_of(tensor, head / key_heads_, head % key_heads_ * group_ + at / queries_)
        .at(at % queries_, 0);
  }

  // As if there were only the keys [begin, end).
  void attend(int64_t pass, int64_t begin, int64_t end, T* sums, Mass<T>* masses) const {
    const int64_t keys = end - begin, head = pass / passes_per_head_;
    const int count = rows_in(pass);
    const Scratch<T> x(count * features_), scores(count * keys), staging(keys);
    const auto part_of = [&](const Tensor& tensor) {
      return head_of(tensor, head / key_heads_, head % key_heads_).at(begin, 0);
    };
    for (int i = 0; i < count; ++i) {
      copy_tile(Tile::of(&x[i * features_]), row(task_.query, pass, i), 1, features_);
    }
    multiply_few_vectors<T>(
        {part_of(task_.key), keys, features_, x.data(), features_, count, scores.data(), keys});
    for (int i = 0; i < count; ++i) {
      const int64_t visible =
          task_.causal ? std::min(keys, (first_row(pass) + i) % queries_ + 1) : keys;
      const Tile mask = task_.mask ? row(*task_.mask, pass, i).at(0, begin) : Tile{};
      masses[i] = weigh<T>(&scores[i * keys], visible, task_.scale, task_.mask ? &mask : nullptr,
                           staging.data());
      std::fill_n(&scores[i * keys] + visible, keys - visible, 0);
    }
    multiply_few_vectors<T>({part_of(task_.value).transposed(), value_features_, keys,
                             scores.data(), keys, count, sums, value_features_});
  }

  // Averages one row's runs, which lie kFewVectors rows apart, into the first.
  void merge(T* sums, Mass<T>* masses, int64_t runs) const {
    using V = Vec<T>;
    T largest = kMasked<T>, total = 0;
    for (int64_t run = 0; run < runs; ++run)
      largest = std::max(largest, masses[run * kFewVectors].largest);
    for (int64_t run = 0; run < runs; ++run) {
      Mass<T>& mass = masses[run * kFewVectors];
      total += mass.total *= softmax_weight<T>(mass.largest, largest)[0];
    }
    for (int64_t run = 0; run < runs; ++run) {
      const T weight = total == 0 ? 0 : masses[run * kFewVectors].total / total;
      const auto add = [&](V sum, V part) { return fma(part, weight, run ? sum : V(0)); };
      map_row(sums, value_features_, add, sums, sums + run * kFewVectors * value_features_);
    }
  }

  void store(int64_t pass, const T* sums) const {
    for (int i = 0; i < rows_in(pass); ++i) {
      copy_tile(row(task_.out, pass, i), Tile::of(sums + i * value_features_), 1, value_features_);
    }
  }

  const AttentionTask& task_;
  const int64_t key_heads_, group_, queries_, features_, value_features_, keys_, passes_per_head_;
};

}  // namespace

template <class T>
void attend_with_few_queries(const AttentionTask& task) {
  FewQueries<T>(task).run();
}

template void attend_with_few_queries<float>(const AttentionTask&);
template void attend_with_few_queries<double>(const AttentionTask&);

}  // namespace rt::cpu::RT_ISA
