// Keys and values are read once, a block at a time, around a running softmax. Each of the two
// products prefetches what the other will read, so the memory never waits for the arithmetic.
#include <numeric>

#include "core/parallel.h"
#include "cpu/attention/algorithms.h"
#include "cpu/attention/visible_keys.h"
#include "cpu/kernels/fold.h"
#include "cpu/scratch.h"

namespace rt::cpu::RT_ISA {
namespace {

constexpr int kBlockKeys = 64;
constexpr int kRowsInRegisters = 4, kRowsInAPass = 16;

// A block is small, and is read at once. `prefetch`, which stops at the L2 cache, is slower here.
RT_INLINE void fetch_to_l1(const void* address) {
  __builtin_prefetch(address);
  asm volatile("");  // Otherwise GCC finds a lambda that only prefetches idle, and deletes it.
}

// Rows of keys or values that will be read soon, in their own dtype. Sizes are in bytes.
struct Upcoming {
  const std::byte* data;
  int64_t stride, element, last_row;

  RT_INLINE const std::byte* row(int64_t index) const {
    return data + std::min(index, last_row) * stride;
  }
};

// A block of keys or values, as rows of whole vectors.
template <class T>
struct Block {
  const T* data;
  int64_t stride, keys, width;
  Upcoming upcoming;
};

// The lanes that have bit `Distance` clear get sums of two lanes of a, and the others of b.
template <int Distance, class T>
RT_INLINE Vec<T> add_pairs(Vec<T> a, Vec<T> b) {
  constexpr int kLanes = Vec<T>::kLanes;
  const auto blend = []<int... Lane>(Vec<T> clear, Vec<T> set,
                                     std::integer_sequence<int, Lane...>) {
    return Vec<T>(
        __builtin_shufflevector(clear.raw, set.raw, (Lane & Distance ? kLanes + Lane : Lane)...));
  };
  constexpr std::make_integer_sequence<int, kLanes> lanes;
  return blend(a, b, lanes) + swap_lanes<Distance>(blend(b, a, lanes));
}

// For each query, lane i holds a part of its product with key `first + i % Keys`. Summing the lanes
// of many products together takes a quarter of the shuffles that each would take alone.
template <int Keys, int Rows, class T>
inline std::array<Vec<T>, Rows> products(const T* queries, const Block<T>& block, int64_t first) {
  using V = Vec<T>;
  constexpr int kAtOnce = V::kLanes == 2 || 5 * Rows >= kVectorRegisters ? 2 : 4;
  std::array<V, Rows> result;
  if constexpr (Keys > kAtOnce) {
    const auto low = products<Keys / 2, Rows>(queries, block, first);
    const auto high = products<Keys / 2, Rows>(queries, block, first + Keys / 2);
    unrolled<Rows>([&](int row) { result[row] = add_pairs<Keys / 2>(low[row], high[row]); });
  } else {
    const T* keys[Keys];
    const std::byte* upcoming[Keys];
    V sums[Rows][Keys];
    unrolled<Keys>([&](int i) {
      upcoming[i] = block.upcoming.row(first + i);
      keys[i] = block.data + std::min(first + i, block.keys - 1) * block.stride;
      unrolled<Rows>([&](int row) { sums[row][i] = 0; });
    });
    for (int64_t at = 0; at < block.width; at += V::kLanes) {
      if (kVectorBytes == 64 || at * sizeof(T) % 64 == 0)
        unrolled<Keys>([&](int i) { fetch_to_l1(upcoming[i] + at * block.upcoming.element); });
      unrolled<Keys>([&](int i) {
        const V key = V::load(keys[i] + at);
        unrolled<Rows>([&](int row) {
          sums[row][i] = fma(key, V::load(queries + row * block.width + at), sums[row][i]);
        });
      });
    }
    unrolled<Rows>([&](int row) {
      result[row] = add_pairs<1>(sums[row][0], sums[row][1]);
      if constexpr (Keys == 4)
        result[row] = add_pairs<2>(result[row], add_pairs<1>(sums[row][2], sums[row][3]));
    });
  }
  return result;
}

// Fills whole vectors of each row's scores.
template <int Rows, class T>
[[gnu::flatten]] void score(T* scores, const T* queries, const Block<T> keys) {
  for (int64_t first = 0; first < keys.keys; first += Vec<T>::kLanes) {
    const auto sums = products<Vec<T>::kLanes, Rows>(queries, keys, first);
    unrolled<Rows>([&](int row) { sums[row].store(scores + row * kBlockKeys + first); });
  }
}

// sums[row] = sums[row] * shrink[row] + the values times weights[row]
template <int Rows, class T>
[[gnu::flatten]] void add_values(T* sums, const Vec<T>* shrink, const T* weights,
                                 const Block<T> values) {
  using V = Vec<T>;
  const auto add = [&]<int Vectors>(int64_t at, std::integral_constant<int, Vectors>) {
    V parts[Rows][Vectors];
    unrolled<Rows * Vectors>([&](int i) { parts[i / Vectors][i % Vectors] = 0; });
    for (int64_t key = 0; key < values.keys; ++key) {
      const std::byte* const upcoming = values.upcoming.row(key);
      unrolled<Vectors>([&](int i) {
        if (i * kVectorBytes % 64 == 0)
          fetch_to_l1(upcoming + (at + i * V::kLanes) * values.upcoming.element);
        const V value = V::load(values.data + key * values.stride + at + i * V::kLanes);
        unrolled<Rows>([&](int row) {
          parts[row][i] = fma(value, V(weights[row * kBlockKeys + key]), parts[row][i]);
        });
      });
    }
    unrolled<Rows * Vectors>([&](int i) {
      const int row = i / Vectors;
      T* const sum = sums + row * values.width + at + i % Vectors * V::kLanes;
      fma(V::load(sum), shrink[row], parts[row][i % Vectors]).store(sum);
    });
  };
  constexpr int kVectors = 5 * Rows < kVectorRegisters ? 4 : 2;
  int64_t at = 0;
  for (; at + kVectors * V::kLanes <= values.width; at += kVectors * V::kLanes)
    add(at, std::integral_constant<int, kVectors>{});
  for (; at < values.width; at += V::kLanes) add(at, std::integral_constant<int, 1>{});
}

// Calls body<Rows>(first) on groups of rows.
template <class Body>
void in_groups(int rows, const Body& body) {
  for (int first = 0; first < rows; first += kRowsInRegisters) {
    switch (rows - first) {
      case 1: body.template operator()<1>(first); break;
      case 2: body.template operator()<2>(first); break;
      case 3: body.template operator()<3>(first); break;
      default: body.template operator()<kRowsInRegisters>(first);
    }
  }
}

// A softmax's denominator, as the sum of total's lanes times exp(largest).
template <class T>
struct Mass {
  Vec<T> largest, total;
};

// Turns one query's scores into weights, of which those from `visible` on are 0. Returns the factor
// for what earlier keys left, which shrinks if the largest score has grown.
template <class T>
[[gnu::flatten]] Vec<T> weigh(T* scores, int64_t keys, int64_t visible, T scale, const T* mask,
                              bool boolean, Mass<T>& mass) {
  using V = Vec<T>;
  V largest = mass.largest;
  for (int64_t i = 0; i < keys; i += V::kLanes) {
    V score = V::load(scores + i);
    if (mask) {
      const V term =
          i + V::kLanes <= keys ? V::load(mask + i) : load_partial(mask + i, keys - i, 0);
      score = fma(score, V(scale), mask_term(term, boolean));
    } else {
      score = score * scale;
    }
    score = select(V::lane_numbers() < visible - i, score, V(kMasked<T>));
    score.store(scores + i);
    largest = max(score, largest);
  }
  largest = fold_lanes(largest, [](V a, V b) { return max(a, b); });
  V total = 0;
  for (int64_t i = 0; i < keys; i += V::kLanes) {
    const V weight = softmax_weight(V::load(scores + i), largest);
    weight.store(scores + i);
    total = total + weight;
  }
  const V shrink = softmax_weight(mass.largest, largest);
  mass = {largest, fma(mass.total, shrink, total)};
  return shrink;
}

// The queries of all the heads that share a key head are the rows of one pass through it, or of a
// few. If passes are too few to share out evenly, each is cut into runs of keys.
template <class T>
class FewQueries {
  using V = Vec<T>;

 public:
  explicit FewQueries(const AttentionTask& task)
      : task_(task),
        key_heads_(task.key.size(1)),
        group_(task.query.size(1) / key_heads_),
        queries_(task.query.size(2)),
        features_(task.query.size(3)),
        value_features_(task.value.size(3)),
        key_width_(round_up(features_, V::kLanes)),
        value_width_(round_up(value_features_, V::kLanes)),
        keys_(task.causal ? std::min(queries_, task.key.size(2)) : task.key.size(2)),
        most_rows_(std::min<int64_t>(group_ * queries_, kRowsInAPass)),
        passes_per_head_(ceil_div(group_ * queries_, most_rows_)),
        passes_(task.key.size(0) * key_heads_ * passes_per_head_) {}

  void run() const {
    const int workers = worker_count(task_.query.numel() * keys_, kMatmulGrain / 4);
    const int64_t even = passes_ >= 4 * workers ? 1 : workers / std::gcd(passes_, workers);
    const int64_t runs = std::clamp<int64_t>(keys_ / kShortestRun, 1, even);
    const int64_t kept = runs > 1 ? passes_ * runs * most_rows_ : 0;
    const Scratch<T> kept_sums(kept * value_width_);
    const Scratch<Mass<T>> kept_masses(kept);

    parallel_tasks(passes_ * runs, workers, [&](auto next) {
      const Scratch<T> own_sums(most_rows_ * value_width_);
      Mass<T> own_masses[kRowsInAPass];
      while (const auto job = next()) {
        const int64_t pass = *job / runs, at = *job * most_rows_;
        T* const sums = kept ? &kept_sums[at * value_width_] : own_sums.data();
        attend(pass, *job % runs, runs, sums, kept ? &kept_masses[at] : own_masses);
        if (!kept) store(pass, sums, own_masses);
      }
    });
    for (int64_t pass = 0; kept && pass < passes_; ++pass) {
      const int64_t at = pass * runs * most_rows_;
      for (int i = 0; i < rows_in(pass); ++i)
        merge(&kept_sums[(at + i) * value_width_], &kept_masses[at + i], runs);
      store(pass, &kept_sums[at * value_width_], &kept_masses[at]);
    }
  }

 private:
  // Long enough that merging the runs is a small part of the work.
  static constexpr int64_t kShortestRun = 128;

  int64_t first_row(int64_t pass) const { return pass % passes_per_head_ * most_rows_; }
  int rows_in(int64_t pass) const {
    return std::min(most_rows_, group_ * queries_ - first_row(pass));
  }

  Tile row(const Tensor& tensor, int64_t pass, int index) const {
    const int64_t head = pass / passes_per_head_, at = first_row(pass) + index;
    return head_of(tensor, head / key_heads_, head % key_heads_ * group_ + at / queries_)
        .at(at % queries_, 0);
  }

  Tile key_head(const Tensor& tensor, int64_t pass) const {
    const int64_t head = pass / passes_per_head_;
    return head_of(tensor, head / key_heads_, head % key_heads_);
  }

  static Upcoming upcoming(const Tile& first, int64_t rows) {
    const int64_t bytes = size_of(first.dtype);
    return {first.data, first.row_stride * bytes, bytes, rows - 1};
  }

  // In place, or else widened and padded with zeros in `staging`.
  static Block<T> block_of(const Tile& first, int64_t keys, int64_t features, T* staging,
                           const Upcoming& next) {
    const int64_t width = round_up(features, V::kLanes);
    if (first.has_rows_of<T>() && width == features)
      return {first.as<T>(), first.row_stride, keys, width, next};
    for (int64_t key = 1; width > features && key <= keys; ++key)
      V(0).store(staging + key * width - V::kLanes);
    copy_tile(Tile::of(staging, width), first, keys, features);
    return {staging, width, keys, width, next};
  }

  // As if there were only this run's keys. The sums are not yet divided by the masses.
  void attend(int64_t pass, int64_t run, int64_t runs, T* sums, Mass<T>* masses) const {
    const int rows = rows_in(pass);
    const Scratch<T> scratch(rows * key_width_ + kBlockKeys * std::max(key_width_, value_width_));
    T *const queries = scratch.data(), *const staging = queries + rows * key_width_;
    Tile masks[kRowsInAPass];
    VisibleKeys visible(keys_);
    const bool skips = task_.mask && task_.skips_hidden;
    for (int i = 0; i < rows; ++i) {
      V(0).store(queries + (i + 1) * key_width_ - V::kLanes);
      copy_tile(Tile::of(queries + i * key_width_), row(task_.query, pass, i), 1, features_);
      masses[i] = {kMasked<T>, 0};
      if (task_.mask) masks[i] = row(*task_.mask, pass, i);
      if (skips) visible.add(masks[i], 1);
    }
    fill_padded(sums, rows * value_width_, 0);
    const int64_t lowest = skips ? visible.begin() : 0;
    const int64_t count = skips ? visible.end() - lowest : keys_;
    const int64_t begin = lowest + count * run / runs, end = lowest + count * (run + 1) / runs;

    const Tile keys = key_head(task_.key, pass), values = key_head(task_.value, pass);
    const Tile next_head = key_head(task_.key, std::min(pass + 1, passes_ - 1)).at(lowest, 0);
    alignas(64) T scores[kRowsInAPass * kBlockKeys], terms[kBlockKeys];
    V shrink[kRowsInAPass];
    for (int64_t first = begin; first < end; first += kBlockKeys) {
      const int64_t size = std::min<int64_t>(kBlockKeys, end - first), after = first + size;
      Block<T> block = block_of(keys.at(first, 0), size, features_, staging,
                                upcoming(values.at(first, 0), size));
      in_groups(rows, [&]<int Rows>(int i) {
        score<Rows>(scores + i * kBlockKeys, queries + i * key_width_, block);
      });

      const T* mask = nullptr;
      for (int i = 0; i < rows; ++i) {
        if (task_.mask && (i == 0 || masks[i].data != masks[i - 1].data))
          mask = row_of(masks[i].at(0, first), size, terms);
        const int64_t seen = task_.causal ? (first_row(pass) + i) % queries_ + 1 - first : size;
        shrink[i] = weigh<T>(scores + i * kBlockKeys, size, std::min(seen, size), task_.scale, mask,
                             mask && masks[i].dtype == DType::Bool, masses[i]);
      }

      const int64_t left = lowest + count - after;
      block = block_of(values.at(first, 0), size, value_features_, staging,
                       left > 0 ? upcoming(keys.at(after, 0), left) : upcoming(next_head, count));
      in_groups(rows, [&]<int Rows>(int i) {
        add_values<Rows>(sums + i * value_width_, shrink + i, scores + i * kBlockKeys, block);
      });
    }
  }

  // Adds one row's runs, which lie most_rows_ rows apart, to the first.
  void merge(T* sums, Mass<T>* masses, int64_t runs) const {
    for (int64_t run = 1; run < runs; ++run) {
      const Mass<T> own = masses[0], other = masses[run * most_rows_];
      const V largest = max(own.largest, other.largest);
      const V kept = softmax_weight(own.largest, largest);
      const V added = softmax_weight(other.largest, largest);
      const auto add = [&](V sum, V part) { return fma(part, added, sum * kept); };
      masses[0] = {largest, add(own.total, other.total)};
      map_row(sums, value_width_, add, sums, sums + run * most_rows_ * value_width_);
    }
  }

  // A query that sees no key gets zeros.
  void store(int64_t pass, T* sums, const Mass<T>* masses) const {
    for (int i = 0; i < rows_in(pass); ++i, sums += value_width_) {
      const T total = sum_lanes(masses[i].total), inverse = total == 0 ? 0 : 1 / total;
      map_row(sums, value_width_, [&](V sum) { return sum * inverse; }, sums);
      copy_tile(row(task_.out, pass, i), Tile::of(sums), 1, value_features_);
    }
  }

  const AttentionTask& task_;
  const int64_t key_heads_, group_, queries_, features_, value_features_, key_width_, value_width_;
  const int64_t keys_, most_rows_, passes_per_head_, passes_;
};

}  // namespace

template <class T>
void attend_with_few_queries(const AttentionTask& task) {
  FewQueries<T>(task).run();
}

template void attend_with_few_queries<float>(const AttentionTask&);
template void attend_with_few_queries<double>(const AttentionTask&);

}  // namespace rt::cpu::RT_ISA
