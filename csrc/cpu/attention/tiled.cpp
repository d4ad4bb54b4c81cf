// The keys and values of a block are packed. Then a tile's rows of queries go through both
// matmuls and the softmax between them, while their scores stay in the L1 cache.
#include <cstring>

#include "core/parallel.h"
#include "cpu/attention/algorithms.h"
#include "cpu/attention/visible_keys.h"
#include "cpu/caches.h"
#include "cpu/gemm/gemm.h"
#include "cpu/kernels/fold.h"
#include "cpu/scratch.h"

namespace rt::cpu::RT_ISA {
namespace {

// Keys and values take half of the L2 cache, and a tile's scores a quarter of the L1 cache.
template <class T>
int64_t keys_in_a_block(const AttentionTask& task) {
  const int64_t features = task.key.size(3) + task.value.size(3);
  const int64_t bytes =
      std::min(caches().l2_bytes / 2 / features, caches().l1_bytes / 4 / kTileRows);
  return even_piece(task.key.size(2), bytes / sizeof(T), kPanelCols<T>);
}

template <class T>
class QueryBlock {
  using V = Vec<T>;
  static constexpr int kLanes = V::kLanes;

 public:
  QueryBlock(const AttentionTask& task, int64_t most_queries)
      : task_(task),
        features_(task.query.size(3)),
        value_features_(task.value.size(3)),
        width_(round_up(value_features_, kLanes)),
        all_keys_(task.key.size(2)),
        key_block_(keys_in_a_block<T>(task)),
        pitch_(key_block_ + kLanes),
        queries_(most_queries * features_),
        keys_(key_block_ * features_),
        values_(key_block_ * width_),
        scores_(kTileRows * pitch_),
        mask_(key_block_),
        sums_((all_keys_ > key_block_ ? most_queries : kTileRows) * width_),
        running_(all_keys_ > key_block_ ? most_queries : kTileRows) {}

  void run(int64_t batch, int64_t head, int64_t first_query, int64_t count) {
    const Tile queries = rows_of(head_of(task_.query, batch, head).at(first_query, 0), count,
                                 features_, queries_.data());
    const Tile out = head_of(task_.out, batch, head).at(first_query, 0);
    const Tile mask = task_.mask ? head_of(*task_.mask, batch, head).at(first_query, 0) : Tile{};
    const int64_t key_head = head / (task_.query.size(1) / task_.key.size(1));
    const int64_t tiles = ceil_div(count, kTileRows);
    VisibleKeys unmasked(all_keys_);
    const bool skips = task_.mask && task_.skips_hidden;
    if (skips) unmasked.add(mask, count);
    begin_ = skips ? unmasked.begin() : 0, end_ = skips ? unmasked.end() : all_keys_;

    for (int64_t first_key = begin_; first_key < visible(first_query + count);
         first_key += key_block_) {
      pack(batch, key_head, first_key);
      const Tile next_keys = following(task_.key, batch, key_head, first_key);
      const Tile next_values = following(task_.value, batch, key_head, first_key);
      for (int64_t tile = 0, row = 0, rows; tile < tiles; ++tile, row += rows) {
        // Tiles of even height: a low one could not keep the multipliers busy.
        rows = count / tiles + (tile < count % tiles);
        const int64_t end_key = visible(first_query + row + rows);
        if (end_key <= first_key) continue;
        const int64_t kept = all_keys_ > key_block_ ? row : 0;
        const Strip strip{first_query + row, int(rows),
                          first_key,         std::min(key_block_, end_key - first_key),
                          &running_[kept],   &sums_[kept * width_]};
        multiply_strip<T>(
            {queries.at(row, 0).template as<T>(),
             queries.row_stride,
             keys_.data(),
             features_,
             features_,
             scores_.data(),
             pitch_,
             {},
             rows_ahead(queries.at(row + rows, 0), features_, features_)},
            rows, std::min(round_up(strip.keys, kPanelCols<T>), round_up(packed_keys_, kLanes)));
        const int64_t ahead = std::min(rows, key_block_ - row);
        prefetch_rows(next_keys.at(row, 0), ahead, features_);
        if (task_.mask) apply_mask(strip, mask.at(row, first_key));
        weigh(strip);
        prefetch_rows(next_values.at(row, 0), ahead, value_features_);
        const bool last = first_key + strip.keys == end_key;
        multiply_strip<T>(
            {scores_.data(),
             pitch_,
             values_.data(),
             packed_keys_,
             strip.keys,
             strip.sums,
             width_,
             {first_key > begin_ ? strip.sums : nullptr, width_},
             last ? rows_ahead(out.at(row, 0), value_features_, strip.keys) : Prefetch{}},
            rows, width_);
        if (last) store(strip, out.at(row, 0));
      }
    }
  }

 private:
  // What the softmax of one query has seen so far. The total is spread over the lanes.
  struct Running {
    V total, largest;
  };

  struct Strip {
    int64_t first_query;
    int rows;
    int64_t first_key, keys;
    Running* running;
    T* sums;
  };

  int64_t visible(int64_t end_query) const {
    return task_.causal ? std::min(end_, end_query) : end_;
  }

  // Heads that share their keys, and blocks of one head's queries, find them packed already.
  void pack(int64_t batch, int64_t key_head, int64_t first_key) {
    const std::array wanted{batch, key_head, first_key};
    if (std::exchange(packed_, wanted) == wanted) return;
    packed_keys_ = std::min(key_block_, all_keys_ - first_key);
    pack_panels(keys_.data(), head_of(task_.key, batch, key_head).at(first_key, 0).transposed(),
                features_, packed_keys_);
    pack_panels(values_.data(), head_of(task_.value, batch, key_head).at(first_key, 0),
                packed_keys_, value_features_);
  }

  // Heads are often interleaved, and their short rows lie too far apart for the hardware to
  // foresee.
  static Prefetch rows_ahead(const Tile& rows, int64_t length, int64_t depth) {
    const int bytes = size_of(rows.dtype);
    return {rows.data, rows.row_stride * bytes, kTileRows,
            int(ceil_div(length * bytes * kPrefetchSpacing, depth))};
  }

  // The next block of a head, or else the first of the next head. It need not exist.
  Tile following(const Tensor& tensor, int64_t batch, int64_t key_head, int64_t first_key) const {
    if (first_key + key_block_ < all_keys_)
      return head_of(tensor, batch, key_head).at(first_key + key_block_, 0);
    return key_head + 1 < tensor.size(1) ? head_of(tensor, batch, key_head + 1)
                                         : head_of(tensor, batch + 1, 0);
  }

  static void prefetch_rows(const Tile& first, int64_t rows, int64_t length) {
    const int64_t bytes = size_of(first.dtype);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t at = 0; at < length * bytes; at += 64)
        prefetch(first.data + row * first.row_stride * bytes + at);
    }
  }

  [[gnu::flatten]] void apply_mask(const Strip& strip, const Tile& mask) {
    const bool boolean = mask.dtype == DType::Bool;
    const V scale = T(task_.scale);
    // A mask of padding has equal rows, and bools are compared faster than they are converted.
    const auto repeats = [&](int row) {
      return mask.row_stride == 0 ||
             (mask.has_rows_of<bool>() &&
              std::memcmp(mask.at(row, 0).data, mask.at(row - 1, 0).data, strip.keys) == 0);
    };
    const T* terms = nullptr;
    for (int row = 0; row < strip.rows; ++row) {
      if (row == 0 || !repeats(row)) terms = row_of(mask.at(row, 0), strip.keys, mask_.data());
      T* const scores = &scores_[row * pitch_];
      const auto add = [&](int64_t i, V term) {
        fma(V::load(scores + i), scale, mask_term(term, boolean)).store(scores + i);
      };
      int64_t i = 0;
      for (; i + kLanes <= strip.keys; i += kLanes) add(i, V::load(terms + i));
      if (i < strip.keys) add(i, load_partial(terms + i, strip.keys - i, 0));
    }
  }

  // Turns scores into weights, and shrinks what earlier keys left if the largest score has grown.
  [[gnu::flatten, gnu::noinline]] void weigh(const Strip& strip) {
    const int64_t keys = round_up(strip.keys, kLanes);
    const bool first = strip.first_key == begin_;
    V largest[kTileRows];
    for (int row = 0; row < strip.rows; ++row) {
      T* const scores = &scores_[row * pitch_];
      const int64_t seen = std::clamp<int64_t>(
          visible(strip.first_query + row + 1) - strip.first_key, 0, strip.keys);
      for (int64_t i = seen / kLanes * kLanes; i < keys; i += kLanes) {
        select(V::lane_numbers() < seen - i, V::load(scores + i), V(kMasked<T>)).store(scores + i);
      }
      V even = first ? V(kMasked<T>) : strip.running[row].largest,
        odd = V::load(scores + keys - kLanes);
      for (int64_t i = 0; i + kLanes < keys; i += 2 * kLanes) {
        even = max(V::load(scores + i), even), odd = max(V::load(scores + i + kLanes), odd);
      }
      largest[row] = fold_lanes(max(odd, even), [](V a, V b) { return max(a, b); });
    }
    // A mask has applied the scale already.
    const T scale = task_.mask ? 1 : task_.scale;
    for (int row = 0; row < strip.rows; ++row) {
      T* const scores = &scores_[row * pitch_];
      Running& running = strip.running[row];
      const V top = largest[row];
      V total = 0;
      for (int64_t i = 0; i < keys; i += kLanes) {
        const V weight = softmax_weight(V::load(scores + i), top, scale);
        weight.store(scores + i);
        total = total + weight;
      }
      if (!first) {
        const V shrink = softmax_weight(running.largest, top, scale);
        total = fma(running.total, shrink, total);
        T* const sums = strip.sums + row * width_;
        for (int64_t i = 0; i < width_; i += kLanes) (V::load(sums + i) * shrink).store(sums + i);
      }
      running = {total, top};
    }
  }

  [[gnu::flatten]] void store(const Strip& strip, const Tile& out) {
    const bool in_place = out.has_rows_of<T>() && width_ == value_features_;
    for (int row = 0; row < strip.rows; ++row) {
      const T total = sum_lanes(strip.running[row].total);
      const V inverse = total == 0 ? 0 : 1 / total;
      T *const sums = strip.sums + row * width_, *const target =
                                                     in_place ? out.at(row, 0).as<T>() : sums;
      for (int64_t i = 0; i < width_; i += kLanes) (V::load(sums + i) * inverse).store(target + i);
    }
    if (!in_place) copy_tile(out, Tile::of(strip.sums, width_), strip.rows, value_features_);
  }

  const AttentionTask& task_;
  const int64_t features_, value_features_, width_, all_keys_, key_block_, pitch_;
  const Scratch<T> queries_, keys_, values_, scores_, mask_, sums_;
  const Scratch<Running> running_;
  std::array<int64_t, 3> packed_{-1};  // The batch, head and first key of what is packed.
  int64_t packed_keys_ = 0;
  int64_t begin_ = 0, end_ = 0;  // The keys that the mask leaves to these queries.
};

}  // namespace

template <class T>
void attend_in_tiles(const AttentionTask& task) {
  // Each block of queries packs the keys anew, which costs as much as about 20 more queries.
  constexpr int64_t kMostQueries = 512, kFewestQueries = 2 * kTileRows;
  const int64_t heads = task.query.size(1), all_heads = task.query.size(0) * heads;
  const int64_t queries = task.query.size(2), keys = task.key.size(2);
  leave_to_bfloat16_hardware(task.out.dtype(), {all_heads, queries, keys, task.query.size(3)});
  const int workers = worker_count(task.query.numel() * keys, kMatmulGrain / 4);
  const int64_t share = ceil_div(queries, ceil_div(workers > 1 ? 4 * workers : 1, all_heads));
  const int64_t block = even_piece(
      queries, std::clamp(round_up(share, kTileRows), kFewestQueries, kMostQueries), kTileRows);
  const int64_t blocks = ceil_div(queries, block);
  parallel_tasks(all_heads * blocks, workers, [&](auto next) {
    QueryBlock<T> worker(task, block);
    while (const auto job = next()) {
      const int64_t head = *job / blocks, first = *job % blocks * block;
      worker.run(head / heads, head % heads, first, std::min(block, queries - first));
    }
  });
}

template void attend_in_tiles<float>(const AttentionTask&);
template void attend_in_tiles<double>(const AttentionTask&);

}  // namespace rt::cpu::RT_ISA
