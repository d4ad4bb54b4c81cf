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
constexpr int64_t kTaskWork = 32768;
// About this many for each worker are enough for all to finish together.
constexpr int64_t kMostTasks = 32;
// Reading weights takes longer than multiplying them, so a thread pays sooner than with floats.
constexpr int64_t kGrain = kMatmulGrain / 2;

// Up to this many rows, unpacking in registers for each tile beats unpacking once into memory.
constexpr int64_t kFewRows = kPanelTileRows > 2 ? 4 * kPanelTileRows : 1;
// A run of a panel that stays in the L1 cache while several tiles read it.
constexpr int64_t kRunBlocks = 24;
// Far enough to cover the latency of memory, also at the pace of a tall tile.
constexpr int64_t kBytesAhead = 6144;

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

int64_t strips_of(const QuantizedLayer& layer) {
  return ceil_div(layer.packed->size(0), kStripPanels);
}

// Some rows of the input times some strips of one matrix.
struct Job {
  const QuantizedLayer* layer;
  int64_t first_column;  // The layer's, in the output.
  int64_t first_row, rows, first_strip, last_strip;

  uintptr_t address_of(int64_t strip) const {
    const Tensor& packed = *layer->packed;
    const int64_t panel = std::min(strip * kStripPanels, packed.shape()[0]);
    return reinterpret_cast<uintptr_t>(packed.bytes() +
                                       panel * packed.shape()[1] * packed.shape()[2]);
  }
};

// Numbers the jobs: for each band, each worker's share of each matrix, in pieces. With one band, a
// worker thus starts on what a team has fetched for it.
class Jobs {
 public:
  Jobs(std::span<const QuantizedLayer> layers, int64_t rows, int64_t band, int workers,
       int64_t strips_each)
      : layers_(layers), rows_(rows), band_(band), workers_(workers), strips_each_(strips_each) {
    for (const QuantizedLayer& layer : layers) per_share_ += pieces_of(layer);
  }

  int64_t count() const { return ceil_div(rows_, band_) * workers_ * per_share_; }
  bool in_one_share(int64_t a, int64_t b) const {
    return std::min(a, b) >= 0 && a / per_share_ == b / per_share_;
  }

  Job operator[](int64_t number) const {
    const int64_t share = number / per_share_, first_row = share / workers_ * band_;
    const QuantizedLayer* layer = layers_.data();
    int64_t piece = number % per_share_, pieces = pieces_of(*layer), column = 0;
    for (; piece >= pieces; pieces = pieces_of(*++layer)) piece -= pieces, column += layer->width;
    piece += share % workers_ * pieces;
    const auto cut = [&](int64_t at) { return strips_of(*layer) * at / (workers_ * pieces); };
    return {layer,      column,        first_row, std::min(band_, rows_ - first_row),
            cut(piece), cut(piece + 1)};
  }

 private:
  int64_t pieces_of(const QuantizedLayer& layer) const {
    return ceil_div(strips_of(layer), workers_ * strips_each_);
  }

  const std::span<const QuantizedLayer> layers_;
  const int64_t rows_, band_, workers_, strips_each_;
  int64_t per_share_ = 0;
};

// A strip that would end past the last panel repeats it.
template <class Dot, class Block>
PackedStrip<Dot, Block> strip_at(const Tensor& packed, int64_t strip, int64_t block) {
  PackedStrip<Dot, Block> result;
  for (int i = 0; i < kStripPanels; ++i) {
    const int64_t panel = std::min(strip * kStripPanels + i, packed.shape()[0] - 1);
    result[i].blocks =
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

  void run() const {
    round_input();
    const int workers = worker_count(task_.out.numel() * cols_, kGrain);
    const int64_t strips = ceil_div(task_.out.size(1), kStripWidth);
    const int64_t band = is_few() ? rows_ : band_rows(rows_, strips, workers);
    const Jobs jobs(
        task_.layers, rows_, band, workers,
        std::max(ceil_div(kTaskWork, band * kStripWidth * cols_), strips / (workers * kMostTasks)));
    parallel_tasks(jobs.count(), workers, [&](const auto& next) {
      const Scratch<float> totals(band * kStripWidth);
      const Scratch<UnpackedBlock<Dot>> unpacked(is_few() ? 0 : run_blocks_);
      for (std::optional<int64_t> number, previous; (number = next()); previous = number) {
        // A worker goes up its own share, and down the others'.
        const int64_t likely = *number + (!previous || *number == *previous + 1 ? 1 : -1);
        const Job job = jobs[*number];
        if (job.first_strip == job.last_strip) continue;
        const Job after = jobs.in_one_share(*number, likely) ? jobs[likely] : job;
        run(job, after.address_of(after.first_strip), totals.data(), unpacked.data());
      }
    });
  }

 private:
  bool is_few() const { return rows_ <= kFewRows; }
  float& step(int64_t row) const { return sums_and_steps_[rows_ * blocks_ + row]; }

  // A few rows, or else those of each tile, are interleaved, so the micro-kernel reads one stream.
  Activations rounded(int64_t row) const {
    if (is_few()) return {&rounded_[row], &sums_and_steps_[row], rows_};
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

  // `then` is where the weights of this worker's next job are likely to begin.
  void run(const Job& job, uintptr_t then, float* totals, UnpackedBlock<Dot>* unpacked) const {
    const uintptr_t end = job.address_of(job.last_strip);
    quantized::with_block_type(job.layer->packed->size(2), [&]<class Block> {
      for (int64_t strip = job.first_strip; strip < job.last_strip; ++strip) {
        std::fill_n(totals, job.rows * kStripWidth, 0.0f);
        const int64_t done = is_few() ? 0 : multiply_unpacked<Block>(job, strip, totals, unpacked);
        if (done < job.rows) {
          const auto panels = strip_at<Dot, Block>(*job.layer->packed, strip, 0);
          for (int i = 0; i < kStripPanels; ++i) {
            multiply_packed(totals + done * kStripWidth + i * quantized::kPanelRows,
                            rounded(job.first_row + done), job.rows - done, panels[i].blocks, end,
                            then);
          }
        }
        store(job, strip * kStripWidth, totals);
      }
    });
    if (!task_.activation) return;
    const int64_t first = job.first_strip * kStripWidth;
    const int64_t width = std::min(job.last_strip * kStripWidth, job.layer->width) - first;
    finish_block({nullptr, nullptr, nullptr, task_.activation}, task_.out, 0,
                 {job.first_row, job.rows, job.first_column + first, width});
  }

  // Takes the whole tiles, and returns how many rows they have.
  template <class Block>
  int64_t multiply_unpacked(const Job& job, int64_t strip, float* totals,
                            UnpackedBlock<Dot>* unpacked) const {
    using Strip = PackedStrip<Dot, Block>;
    const auto packed = [&](int64_t at, int64_t block) {
      return strip_at<Dot, Block>(*job.layer->packed, at, block);
    };
    const int64_t tiles = job.rows / kTileRows;
    for (int64_t block = 0; tiles > 0 && block < blocks_; block += run_blocks_) {
      const int64_t run = std::min(run_blocks_, blocks_ - block);
      unpack_strip(unpacked, packed(strip, block), run);
      const Strip upcoming =
          block + run < blocks_ ? packed(strip, block + run) : packed(strip + 1, 0);
      const int lines = ceil_div(sizeof(Block), kCacheLine * tiles);
      UnpackedStrip<Dot, Block::kBits == 4> weights{unpacked, {}, lines};
      for (int64_t tile = 0; tile < tiles; ++tile) {
        for (int i = 0; i < kStripPanels; ++i) {
          weights.upcoming[i] =
              reinterpret_cast<const char*>(upcoming[i].blocks) + tile * run * lines * kCacheLine;
        }
        const int64_t row = job.first_row + tile * kTileRows;
        multiply_tile<Dot, kTileRows>(totals + tile * kTileRows * kStripWidth,
                                      rounded(row).at(0, block), weights, run);
        // The output's rows are too far apart for the processor to fetch them ahead by itself.
        for (int i = 0; block == 0 && i < kTileRows; ++i) {
          prefetch(out_.at(row + i, job.first_column + strip * kStripWidth).data);
        }
      }
    }
    return tiles * kTileRows;
  }

  // Tiles of even height take turns on short runs of blocks, and share the fetching, so memory is
  // read as one stream at a steady pace. The stream goes on at `then` once it reaches `end`.
  template <class Block>
  void multiply_packed(float* totals, Activations input, int rows, const Block* panel,
                       uintptr_t end, uintptr_t then) const {
    const int tiles = ceil_div(rows, kPanelTileRows), height = rows / tiles, taller = rows % tiles;
    const int64_t most = tiles > 1 ? kRunBlocks : blocks_;
    const int pace = (int{sizeof(Block)} + tiles - 1) / tiles;
    // The first tile gets through a run before the fetching does.
    const int64_t distance = kBytesAhead + (tiles - 1) * std::min(most, blocks_) * pace;
    for (int64_t block = 0; block < blocks_; block += most) {
      const int64_t run = std::min(most, blocks_ - block);
      Upcoming upcoming{reinterpret_cast<uintptr_t>(panel + block) + distance, end, then - end,
                        pace};
      for (int tile = 0; tile < tiles; ++tile, upcoming.next += run * pace) {
        const int row = tile * height + std::min(tile, taller);
        panel_kernel<Dot, Block>(height + (tile < taller))(
            totals + row * kStripWidth, input.at(row, block), {panel + block, &upcoming}, run);
      }
    }
  }

  // `column` counts within the layer.
  void store(const Job& job, int64_t column, float* totals) const {
    const int64_t width = std::min<int64_t>(kStripWidth, job.layer->width - column);
    const auto is_direct = [&](const Tile& tile) {
      return tile.has_rows_of<float>() && width == kStripWidth;
    };
    float bias[kStripWidth] = {}, added[kStripWidth] = {};
    if (const Tensor* given = job.layer->bias) {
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
