// The loops around the micro-kernel. Threads share out the strips of the weights, so that each
// weight is read from memory once for every band of input rows.
#include "core/parallel.h"
#include "cpu/caches.h"
#include "cpu/fusion/epilogue.h"
#include "cpu/quantized/micro_kernel.h"
#include "cpu/scratch.h"

namespace rt::cpu::RT_ISA {
namespace {

using V = Vec<float>;

// A task is about this many multiply-adds or more, so that fetching it is a small part of it.
constexpr int64_t kTaskWork = 65536;
// Reading weights takes longer than multiplying them, so a thread pays sooner than with floats.
constexpr int64_t kGrain = kMatmulGrain / 2;

// Many enough that unpacking a strip is a small part of the work, and few enough that the rounded
// input of a typical layer stays in half of the L2 cache. Fewer, if threads would lack strips.
int64_t band_rows(int64_t rows, int64_t strips, int workers) {
  constexpr int64_t kTypicalRowBytes = 768 / quantized::kBlockCols * sizeof(ActivationBlock);
  constexpr int64_t kFewest = 4 * kTileRows;
  const int64_t most = std::max(caches().l2_bytes / 2 / kTypicalRowBytes, kFewest);
  const int64_t for_threads = std::min(ceil_div(2 * workers, strips), ceil_div(rows, kFewest));
  const int64_t bands = std::max(ceil_div(rows, most), workers > 1 ? for_threads : 1);
  return round_up(ceil_div(rows, bands), kTileRows);
}

// Some rows of the input times some strips of one matrix.
struct Job {
  const QuantizedLayer& layer;
  int64_t first_column;  // The layer's, in the output.
  int64_t first_row, rows, first_strip, last_strip;
};

int64_t strips_of(const QuantizedLayer& layer) {
  return ceil_div(layer.packed->size(0), kStripPanels);
}

// A strip that would end past the last panel repeats it.
template <class Dot, class Block>
PackedStrip<Dot, Block> strip_at(const Tensor& packed, int64_t strip, int64_t block) {
  PackedStrip<Dot, Block> result;
  for (int i = 0; i < kStripPanels; ++i) {
    const int64_t panel = std::min(strip * kStripPanels + i, packed.shape()[0] - 1);
    result.panels[i] =
        reinterpret_cast<const Block*>(packed.bytes()) + panel * packed.shape()[1] + block;
  }
  return result;
}

template <class Dot>
class Matmul {
 public:
  explicit Matmul(const FusedQuantizedMatmulTask& task)
      : task_(task),
        rows_(task.out.size(0)),
        cols_(task.input.size(1)),
        blocks_(quantized::block_count(cols_)),
        // Runs short enough for the L1 cache measured slower: a line of weights lasts a whole
        // tile's step.
        run_blocks_(
            std::clamp<int64_t>(caches().l2_bytes / 4 / sizeof(UnpackedBlock<Dot>), 1, blocks_)),
        out_(Tile::matrix(task.out)),
        rounded_(rows_ * blocks_),
        sums_and_steps_(rows_ * (blocks_ + 1)) {}

  // With one band, a worker starts on the share of each matrix that a team has fetched for it.
  void run() const {
    round_input();
    const int64_t layers = task_.layers.size(), work = task_.out.numel() * cols_;
    const int workers = worker_count(work, kGrain);
    const int64_t strips = ceil_div(task_.out.size(1), kStripWidth);
    const int64_t band = band_rows(rows_, strips, workers), bands = ceil_div(rows_, band);
    const int64_t pieces = std::clamp(work / (bands * layers * workers * kTaskWork), int64_t{1},
                                      ceil_div(strips, layers * workers));
    parallel_tasks(bands * workers * layers * pieces, workers, [&](const auto& next) {
      const Scratch<float> totals(band * kStripWidth);
      const Scratch<UnpackedBlock<Dot>> unpacked(rows_ < kTileRows ? 0 : run_blocks_);
      while (const auto number = next()) {
        const int64_t index = *number / pieces % layers, share = *number / pieces / layers;
        const int64_t piece = share % workers * pieces + *number % pieces;
        const int64_t first_row = share / workers * band;
        int64_t column = 0;
        for (const QuantizedLayer& earlier : task_.layers.first(index)) column += earlier.width;
        const QuantizedLayer& layer = task_.layers[index];
        const auto cut = [&](int64_t at) { return strips_of(layer) * at / (workers * pieces); };
        const Job job{layer,      column,        first_row, std::min(band, rows_ - first_row),
                      cut(piece), cut(piece + 1)};
        if (job.first_strip < job.last_strip) run(job, totals.data(), unpacked.data());
      }
    });
  }

 private:
  float& step(int64_t row) const { return sums_and_steps_[rows_ * blocks_ + row]; }

  // The rows of a tile are interleaved, so the micro-kernel reads one stream.
  Activations rounded(int64_t row) const {
    const int64_t first = row - row % kTileRows, at = first * blocks_ + row % kTileRows;
    return {&rounded_[at], &sums_and_steps_[at], std::min<int64_t>(kTileRows, rows_ - first)};
  }

  void round_input() const {
    const Tile input = Tile::matrix(task_.input);
    const bool sums = std::ranges::any_of(task_.layers, [](const QuantizedLayer& layer) {
      return layer.packed->size(2) == sizeof(quantized::Int4Block);
    });
    parallel_for(rows_, ceil_div(kElementGrain, cols_), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        step(row) = round_activations(rounded(row), input.at(row, 0), cols_, Dot::kElements, sums);
      }
    });
  }

  void run(const Job& job, float* totals, UnpackedBlock<Dot>* unpacked) const {
    quantized::with_block_type(job.layer.packed->size(2), [&]<class Block> {
      for (int64_t strip = job.first_strip; strip < job.last_strip; ++strip) {
        std::fill_n(totals, job.rows * kStripWidth, 0.0f);
        multiply<Block>(job, strip, totals, unpacked);
        store(job, strip * kStripWidth, totals);
      }
    });
    if (!task_.activation) return;
    const int64_t first = job.first_strip * kStripWidth;
    const int64_t width = std::min(job.last_strip * kStripWidth, job.layer.width) - first;
    finish_block({nullptr, nullptr, nullptr, task_.activation}, task_.out, 0,
                 {job.first_row, job.rows, job.first_column + first, width});
  }

  template <class Block>
  void multiply(const Job& job, int64_t strip, float* totals, UnpackedBlock<Dot>* unpacked) const {
    using Strip = PackedStrip<Dot, Block>;
    const auto packed = [&](int64_t at, int64_t block) {
      return strip_at<Dot, Block>(*job.layer.packed, at, block);
    };
    const int64_t tiles = job.rows / kTileRows;
    for (int64_t block = 0; tiles > 0 && block < blocks_; block += run_blocks_) {
      const int64_t run = std::min(run_blocks_, blocks_ - block);
      unpack_strip(unpacked, packed(strip, block), run);
      const Strip upcoming =
          block + run < blocks_ ? packed(strip, block + run) : packed(strip + 1, 0);
      const int lines = ceil_div(sizeof(Block), kCacheLine * tiles);
      UnpackedStrip<Dot, Strip::kHasOffsets> weights{unpacked, {}, lines};
      for (int64_t tile = 0; tile < tiles; ++tile) {
        for (int i = 0; i < kStripPanels; ++i) {
          weights.upcoming[i] =
              reinterpret_cast<const char*>(upcoming.panels[i]) + tile * run * lines * kCacheLine;
        }
        const int64_t row = job.first_row + tile * kTileRows;
        multiply_strip<Dot, kTileRows>(totals + tile * kTileRows * kStripWidth,
                                       rounded(row).at(0, block), weights, run);
        // The output's rows are too far apart for the processor to fetch them ahead by itself.
        for (int i = 0; block == 0 && i < kTileRows; ++i) {
          prefetch(out_.at(row + i, job.first_column + strip * kStripWidth).data);
        }
      }
    }
    for (int64_t row = tiles * kTileRows; row < job.rows; row += kFewRows) {
      const auto kernel = job.rows - row == 1   ? multiply_strip<Dot, 1, Strip>
                          : job.rows - row == 2 ? multiply_strip<Dot, 2, Strip>
                                                : multiply_strip<Dot, kFewRows, Strip>;
      kernel(totals + row * kStripWidth, rounded(job.first_row + row), packed(strip, 0), blocks_);
    }
  }

  // `column` counts within the layer.
  void store(const Job& job, int64_t column, float* totals) const {
    const int64_t width = std::min<int64_t>(kStripWidth, job.layer.width - column);
    const auto is_direct = [&](const Tile& tile) {
      return tile.has_rows_of<float>() && width == kStripWidth;
    };
    float bias[kStripWidth] = {}, added[kStripWidth] = {};
    if (const Tensor* given = job.layer.bias) {
      copy_tile(Tile::of(bias), Tile::of(*given, 0, 0, given->stride(0)).at(0, column), 1, width);
    }
    const int64_t at_column = job.first_column + column;
    const Tile out = out_.at(job.first_row, at_column), staged = Tile::of(totals, kStripWidth);
    const Tile residual = task_.residual
                              ? Tile::matrix(*task_.residual).at(job.first_row, at_column)
                              : Tile::of(added);
    const Tile& target = is_direct(out) ? out : staged;
    for (int64_t row = 0; row < job.rows; ++row) {
      const float* addend = residual.at(row, 0).as<float>();
      if (task_.residual && !is_direct(residual)) {
        copy_tile(Tile::of(addend = added), residual.at(row, 0), 1, width);
      }
      for (int at = 0; at < kStripWidth; at += V::kLanes) {
        const V sum = fma(V::load(totals + row * kStripWidth + at), step(job.first_row + row),
                          V::load(bias + at));
        (sum + V::load(addend + at)).store(target.as<float>() + row * target.row_stride + at);
      }
    }
    if (!is_direct(out)) copy_tile(out, staged, job.rows, width);
  }

  const FusedQuantizedMatmulTask& task_;
  const int64_t rows_, cols_, blocks_, run_blocks_;
  const Tile out_;
  const Scratch<ActivationBlock> rounded_;
  const Scratch<float> sums_and_steps_;
};

}  // namespace

void VectorKernels::run(const FusedQuantizedMatmulTask& task) const {
  with_integer_dot([&]<class Dot> { Matmul<Dot>(task).run(); });
}

void VectorKernels::run(const QuantizedMatmulTask& task) const {
  const QuantizedLayer layer{&task.packed, task.bias, task.out.size(1)};
  run(FusedQuantizedMatmulTask{task.out, task.input, {&layer, 1}, nullptr, nullptr});
}

}  // namespace rt::cpu::RT_ISA
