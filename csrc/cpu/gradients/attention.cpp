// Attention in training. A block of queries has its weights for all keys at once, so the backward
// pass needs nothing from the forward pass but what dropout drew.
#include "common/gradient_tasks.h"
#include "core/parallel.h"
#include "cpu/attention/algorithms.h"
#include "cpu/blocking.h"
#include "cpu/gemm/pack.h"
#include "cpu/kernels/fold.h"
#include "cpu/scratch.h"

namespace rt::cpu::RT_ISA {
namespace {

// Deep enough for the matmuls that sum over queries, whose panel then still fits the L1 cache.
constexpr int64_t kMostQueries = 16 * kTileRows, kMostCausalQueries = 8 * kTileRows;

// Dense rows of whole vectors. One more vector keeps long rows off the same cache sets.
template <class T>
class Matrix {
 public:
  Matrix(int64_t rows, int64_t cols)
      : pitch_(round_up(cols, Vec<T>::kLanes) + Vec<T>::kLanes), data_(rows * pitch_) {}

  T* row(int64_t index) const { return data_.data() + index * pitch_; }
  Tile tile() const { return Tile::of(data_.data(), pitch_); }

 private:
  const int64_t pitch_;
  const Scratch<T> data_;
};

// The right operand of a matmul.
template <class T>
class Panels {
 public:
  Panels(int64_t depth, int64_t cols)
      : depth_(depth), cols_(cols), data_(depth * round_up(cols, Vec<T>::kLanes)) {}

  void pack(const Tile& b) const { pack_panels(data_.data(), b, depth_, cols_); }

  // c = a @ b[:depth, :cols], up to the end of a panel. `a` has rows of T.
  void multiply(const Tile& c, const Tile& a, int64_t rows, int64_t depth, int64_t cols) const {
    constexpr int64_t kSlice = 256;
    for (int64_t col = 0; col < cols; col += kPanelCols<T>) {
      const int64_t width = panel_width<T>(cols_ - col);
      for (int64_t k = 0; k < depth; k += kSlice) {
        multiply_panel(c.at(0, col), a.at(0, k), &data_[col * depth_ + k * width], rows,
                       std::min(kSlice, depth - k), width, k > 0);
      }
    }
  }

  static void multiply_panel(const Tile& c, const Tile& a, const T* panel, int64_t rows,
                             int64_t depth, int64_t width, bool adds) {
    // Tiles of even height: a low one could not keep the multipliers busy.
    const int64_t tiles = ceil_div(rows, kTileRows);
    for (int64_t tile = 0, row = 0, height; tile < tiles; ++tile, row += height) {
      height = rows / tiles + (tile < rows % tiles);
      T* const sums = c.at(row, 0).as<T>();
      multiply_strip<T>({a.at(row, 0).as<T>(), a.row_stride, panel, depth, depth, sums,
                         c.row_stride, Addend<T>{adds ? sums : nullptr, c.row_stride}},
                        height, width);
    }
  }

 private:
  const int64_t depth_, cols_;
  const Scratch<T> data_;
};

// Consecutive queries of one head.
struct Block {
  int64_t batch, head, first, count;
  int64_t keys;  // The later ones are hidden from all of these queries.

  Tile in(const Tensor& tensor) const { return head_of(tensor, batch, head).at(first, 0); }
};

// What both passes start with.
template <class T>
class Weights {
  using V = Vec<T>;

 public:
  explicit Weights(const AttentionOperands& operands)
      : operands_(operands),
        keys_(operands.key.size(2)),
        features_(operands.key.size(3)),
        most_queries_(std::min(kMostQueries, operands.query.size(2))),
        transposed_keys_(features_, keys_),
        queries_(most_queries_, features_),
        weights_(most_queries_, keys_),
        row_(1, keys_) {}

 protected:
  // Calls `visit(block)` for queries [begin, end) of a head, with the block's scores in `weights_`.
  // Before that it calls `pack(key_head)`, unless the last head had the same keys.
  template <class Pack, class Visit>
  void for_each_block(int64_t batch, int64_t head, int64_t begin, int64_t end, const Pack& pack,
                      const Visit& visit) {
    const std::array wanted{batch, head / (operands_.query.size(1) / operands_.key.size(1))};
    if (std::exchange(packed_, wanted) != wanted) {
      transposed_keys_.pack(head_of(operands_.key, batch, wanted[1]).transposed());
      pack(wanted[1]);
    }
    const bool causal = operands_.causal;
    const int64_t most = causal && keys_ <= 512 ? kMostCausalQueries : kMostQueries;
    const int64_t step = even_piece(end - begin, most, kTileRows);
    for (int64_t first = begin; first < end; first += step) {
      const int64_t count = std::min(step, end - first);
      const Block block{batch, head, first, count, causal ? std::min(keys_, first + count) : keys_};
      copy_tile(queries_.tile(), block.in(operands_.query), count, features_);
      transposed_keys_.multiply(weights_.tile(), queries_.tile(), count, features_, block.keys);
      visit(block);
    }
  }

  // Turns a row of scores into powers, in whole vectors. Gives what makes weights of them.
  [[gnu::flatten, gnu::noinline]] T exponentiate(const Block& block, int64_t row) const {
    T* const x = weights_.row(row);
    T scale = operands_.scale;
    if (const Tensor* mask = operands_.mask) {
      const bool boolean = mask->dtype() == DType::Bool;
      const auto add = [&](V score, V term) { return fma(score, scale, mask_term(term, boolean)); };
      map_row(x, block.keys, add, x, row_of(block.in(*mask).at(row, 0), block.keys, row_.row(0)));
      scale = 1;
    }
    const int64_t seen = operands_.causal ? std::min(keys_, block.first + row + 1) : keys_;
    for (int64_t i = seen / V::kLanes * V::kLanes; i < block.keys; i += V::kLanes) {
      select(V::lane_numbers() < seen - i, V::load(x + i), V(kMasked<T>)).store(x + i);
    }
    V largest = kMasked<T>, total = 0;
    for (int64_t i = 0; i < seen; i += V::kLanes) largest = max(V::load(x + i), largest);
    largest = fold_lanes(largest, [](V a, V b) { return max(a, b); });
    for (int64_t i = 0; i < block.keys; i += V::kLanes) {
      const V power = softmax_weight(V::load(x + i), largest, scale);
      power.store(x + i);
      total = total + power;
    }
    const T sum = sum_lanes(total);
    return sum == 0 ? 0 : 1 / sum;
  }

  // Null without dropout, and otherwise 0 or 1 for each key, in whole vectors.
  const T* kept_in(const Block& block, int64_t row) const {
    if (!operands_.kept) return nullptr;
    V(0).store(row_.row(0) + block.keys / V::kLanes * V::kLanes);
    return row_of(block.in(*operands_.kept).at(row, 0), block.keys, row_.row(0));
  }

  const AttentionOperands& operands_;
  const int64_t keys_, features_, most_queries_;
  const Panels<T> transposed_keys_;
  const Matrix<T> queries_, weights_, row_;

 private:
  std::array<int64_t, 2> packed_{-1};  // The batch and the key head.
};

template <class T>
class Forward : Weights<T> {
  using V = Vec<T>;
  using Weights<T>::operands_, Weights<T>::keys_, Weights<T>::most_queries_, Weights<T>::weights_;

 public:
  explicit Forward(const AttentionForwardTask& task)
      : Weights<T>(task.operands),
        out_(task.out),
        values_(keys_, out_.size(3)),
        sums_(most_queries_, out_.size(3)) {}

  void run(int64_t batch, int64_t head, int64_t, int64_t begin, int64_t end) {
    const auto pack = [&](int64_t own) { values_.pack(head_of(operands_.value, batch, own)); };
    this->for_each_block(batch, head, begin, end, pack, [&](const Block& block) {
      for (int64_t row = 0; row < block.count; ++row) {
        const V factor = this->exponentiate(block, row) * operands_.kept_scale;
        const T* const kept = this->kept_in(block, row);
        T* const x = weights_.row(row);
        for (int64_t i = 0; i < block.keys; i += V::kLanes) {
          (V::load(x + i) * (kept ? V::load(kept + i) * factor : factor)).store(x + i);
        }
      }
      values_.multiply(sums_.tile(), weights_.tile(), block.count, block.keys, out_.size(3));
      copy_tile(block.in(out_), sums_.tile(), block.count, out_.size(3));
    });
  }

 private:
  const Tensor& out_;
  const Panels<T> values_;
  const Matrix<T> sums_;
};

// The gradients of the keys and values are summed transposed: then only a block's few queries and
// their gradients need transposing, and not its weights.
template <class T>
class Backward : Weights<T> {
  using V = Vec<T>;
  using Weights<T>::operands_, Weights<T>::keys_, Weights<T>::features_, Weights<T>::most_queries_,
      Weights<T>::queries_, Weights<T>::weights_;

 public:
  explicit Backward(const AttentionBackwardTask& task)
      : Weights<T>(task.operands),
        task_(task),
        value_features_(task.grad.size(3)),
        plain_keys_(keys_, features_),
        transposed_values_(value_features_, keys_),
        grad_(most_queries_, value_features_),
        slopes_(most_queries_, keys_),
        key_sums_(features_, keys_),
        value_sums_(value_features_, keys_),
        transposed_(std::max(features_, value_features_), most_queries_),
        panel_(most_queries_ * kPanelCols<T>) {}

  void run(int64_t batch, int64_t head, int64_t part, int64_t begin, int64_t end) {
    const auto pack = [&](int64_t own) {
      plain_keys_.pack(head_of(operands_.key, batch, own));
      transposed_values_.pack(head_of(operands_.value, batch, own).transposed());
    };
    std::fill(key_sums_.row(0), key_sums_.row(features_), 0);
    std::fill(value_sums_.row(0), value_sums_.row(value_features_), 0);
    this->for_each_block(batch, head, begin, end, pack, [&](const Block& block) {
      copy_tile(grad_.tile(), block.in(task_.grad), block.count, value_features_);
      transposed_values_.multiply(slopes_.tile(), grad_.tile(), block.count, value_features_,
                                  block.keys);
      for (int64_t row = 0; row < block.count; ++row) differentiate(block, row);
      add_transposed_product(value_sums_, grad_, value_features_, weights_, block);
      add_transposed_product(key_sums_, queries_, features_, slopes_, block);
      plain_keys_.multiply(queries_.tile(), slopes_.tile(), block.count, block.keys, features_);
      copy_tile(block.in(task_.out), queries_.tile(), block.count, features_);
    });
    copy_tile(head_of(task_.key_gradient, batch, part), key_sums_.tile().transposed(), keys_,
              features_);
    copy_tile(head_of(task_.value_gradient, batch, part), value_sums_.tile().transposed(), keys_,
              value_features_);
  }

 private:
  // From a row's scores, and the gradient of its weights after dropout, to those weights and the
  // gradient of the scores.
  [[gnu::flatten]] void differentiate(const Block& block, int64_t row) const {
    const V inverse = this->exponentiate(block, row);
    const T* const kept = this->kept_in(block, row);
    const V kept_scale = operands_.kept_scale;
    const auto dropout = [&](int64_t i) { return kept ? V::load(kept + i) * kept_scale : V(1); };
    T *const weights = weights_.row(row), *const slopes = slopes_.row(row);
    V total = 0;
    for (int64_t i = 0; i < block.keys; i += V::kLanes) {
      total = fma(V::load(weights + i), V::load(slopes + i) * dropout(i), total);
    }
    const V mean = sum_lanes(total) * inverse, scale = operands_.scale;
    T* const mask_slopes =
        task_.mask_gradient ? block.in(*task_.mask_gradient).at(row, 0).template as<T>() : nullptr;
    for (int64_t i = 0; i < block.keys; i += V::kLanes) {
      const V weight = V::load(weights + i) * inverse;
      const V slope = weight * fma(V::load(slopes + i), dropout(i), -mean);
      (weight * dropout(i)).store(weights + i);
      (slope * scale).store(slopes + i);
      if (mask_slopes)
        store_partial(slope, mask_slopes + i, std::min<int64_t>(V::kLanes, keys_ - i));
    }
  }

  // sums += transpose(left) @ right, summed over the block's queries.
  void add_transposed_product(const Matrix<T>& sums, const Matrix<T>& left, int64_t features,
                              const Matrix<T>& right, const Block& block) const {
    copy_tile(transposed_.tile(), left.tile().transposed(), features, block.count);
    for (int64_t col = 0; col < block.keys; col += kPanelCols<T>) {
      const int64_t width = panel_width<T>(block.keys - col);
      pack_panels(panel_.data(), right.tile().at(0, col), block.count, width);
      Panels<T>::multiply_panel(sums.tile().at(0, col), transposed_.tile(), panel_.data(), features,
                                block.count, width, true);
    }
  }

  const AttentionBackwardTask& task_;
  const int64_t value_features_;
  const Panels<T> plain_keys_, transposed_values_;
  const Matrix<T> grad_, slopes_, key_sums_, value_sums_, transposed_;
  const Scratch<T> panel_;
};

int workers_for(const AttentionOperands& operands) {
  return worker_count(operands.query.numel() * operands.key.size(2), kMatmulGrain / 4);
}

// Each head's queries are split into `parts` jobs.
template <class Pass, class Task>
void run_pass(const Task& task, int64_t parts) {
  const Tensor& query = task.operands.query;
  const int64_t heads = query.size(1), queries = query.size(2);
  parallel_tasks(query.size(0) * heads * parts, workers_for(task.operands), [&](auto next) {
    Pass pass(task);
    while (const auto job = next()) {
      const int64_t in_batch = *job % (heads * parts), part = in_batch % parts;
      pass.run(*job / (heads * parts), in_batch / parts, in_batch, queries * part / parts,
               queries * (part + 1) / parts);
    }
  });
}

}  // namespace

void VectorKernels::run(const AttentionForwardTask& task) const {
  const int64_t wanted =
      ceil_div(4 * workers_for(task.operands), task.out.size(0) * task.out.size(1));
  const int64_t parts = std::min(wanted, ceil_div(task.out.size(2), kMostQueries));
  with_float_type(task.out.dtype(), [&]<class T> { run_pass<Forward<T>>(task, parts); });
}

void VectorKernels::run(const AttentionBackwardTask& task) const {
  const int64_t parts = task.key_gradient.size(1) / task.out.size(1);
  with_float_type(task.out.dtype(), [&]<class T> { run_pass<Backward<T>>(task, parts); });
}

}  // namespace rt::cpu::RT_ISA
