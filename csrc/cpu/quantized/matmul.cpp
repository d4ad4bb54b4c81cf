// The loops around the micro-kernel. Threads share out the strips of the weights, so that each
// weight is read from memory once for every band of input rows.
#include <numeric>

#include "common/quantized_tasks.h"
#include "core/parallel.h"
#include "cpu/caches.h"
#include "cpu/fusion/epilogue.h"
#include "cpu/quantized/backward.h"
#include "cpu/quantized/jobs.h"
#include "cpu/quantized/one_row.h"
#include "cpu/quantized/output.h"
#include "cpu/quantized/rounded_input.h"
#include "cpu/simd/instructions.h"

namespace rt::cpu::RT_ISA {
namespace {

// A task is about this many multiply-adds or more, so that fetching it is a small part of it.
constexpr int64_t kTaskWork = 32768;
// About this many for each worker are enough for all to finish together.
constexpr int64_t kMostTasks = 32;
// Reading weights takes longer than multiplying them, so a thread pays sooner than with floats.
constexpr int64_t kGrain = kMatmulGrain / 2;

// Up to this many rows, unpacking in registers for each tile beats unpacking once into memory.
constexpr int64_t kFewRows = kPanelTileSums > 2 ? 4 * kPanelTileSums : 1;
// A run of a panel that stays in the L1 cache while several tiles read it.
constexpr int64_t kRunBlocks = 24;
// Far enough to cover the latency of memory, also at the pace of a tall tile.
constexpr int64_t kBytesAhead = 6144;

// Many enough that unpacking a strip is a small part of the work, and few enough that the rounded
// input of a typical layer stays in half of the L2 cache. Fewer, if threads would lack strips.
int64_t band_rows(int64_t rows, int64_t tile_rows, int64_t block_bytes, int64_t strips,
                  int workers) {
  constexpr int64_t kTypicalBlocks = 768 / quantized::kBlockCols, kFewest = 4 * kMostTileRows;
  const int64_t most = std::max(caches().l2_bytes / 2 / (kTypicalBlocks * block_bytes), kFewest);
  const int64_t for_threads = std::min(ceil_div(2 * workers, strips), ceil_div(rows, kFewest));
  const int64_t bands = std::max(ceil_div(rows, most), workers > 1 ? for_threads : 1);
  return round_up(ceil_div(rows, bands), tile_rows);
}

// A strip that would end past the last panel repeats it.
PackedStrip strip_at(const PackedMatrix& weight, int64_t strip, int64_t block) {
  const quantized::Matrix matrix = weight.matrix();
  PackedStrip result{{}, weight.format};
  for (int i = 0; i < kStripPanels; ++i) {
    const int64_t panel = std::min(strip * kStripPanels + i, weight.packed->shape()[0] - 1);
    result.panels[i] = matrix.block(panel, block).words;
  }
  return result;
}

// Each layer's micro-kernel, and what they need between them.
struct Plan {
  explicit Plan(const FusedQuantizedMatmulTask& task) {
    for (int i = 0; const QuantizedLayer& layer : task.layers) {
      const MicroKernel& kernel = micro_kernel_for(
          *layer.weight.format, layer.width * task.input.size(1), task.input.size(0));
      kernels[i++] = (kernel.packing.bits == 8 ? narrow : wide) = &kernel;
      tile_rows = std::lcm(tile_rows, kernel.tile_rows);
      input_block_bytes =
          std::max<int64_t>(input_block_bytes, kernel.packing.block_bytes() / kernel.packing.rows);
      unpacked_block_bytes = std::max(unpacked_block_bytes, kernel.unpacked_block_bytes);
    }
  }

  const MicroKernel* kernels[kMaxRank];
  const MicroKernel *narrow = nullptr, *wide = nullptr;  // One with 8-bit inputs, and with 16.
  int64_t tile_rows = 1, input_block_bytes = 0, unpacked_block_bytes = 0;
};

class Matmul {
 public:
  explicit Matmul(const FusedQuantizedMatmulTask& task)
      : task_(task),
        plan_(task),
        rows_(task.out.size(0)),
        cols_(task.input.size(1)),
        blocks_(quantized::block_count(cols_)),
        // Runs short enough for the L1 cache measured slower: a line of weights lasts a whole
        // tile's step.
        run_blocks_(
            std::clamp<int64_t>(caches().l2_bytes / 4 / plan_.unpacked_block_bytes, 1, blocks_)),
        workers_(worker_count(task.out.numel() * cols_ * (task.gated ? 2 : 1), kGrain)),
        strips_(ceil_div(task.out.size(1), kStripWidth)),
        band_(is_few()
                  ? rows_
                  : band_rows(rows_, plan_.tile_rows, plan_.input_block_bytes, strips_, workers_)),
        narrow_(rounded_for(plan_.narrow)),
        wide_(rounded_for(plan_.wide)) {}

  void run() const {
    const Jobs jobs(task_.gated ? task_.layers.first(1) : task_.layers, rows_, band_, workers_,
                    is_few() ? Jobs::kTapering : strips_of_a_job());
    const auto table_size = [](const auto& input) {
      return input ? input->outliers().table_size() : 0;
    };
    parallel_tasks(jobs.count(), workers_, [&](const auto& next) {
      const Workspace workspace{
          Scratch<float>((band_ + 1) * kStripWidth),  // A group may end past the last row.
          Scratch<float>(std::max(table_size(narrow_), table_size(wide_))),
          Scratch<std::byte>(is_few() ? 0 : run_blocks_ * plan_.unpacked_block_bytes)};
      for (std::optional<int64_t> number, previous; (number = next()); previous = number) {
        // A worker goes up its own share, and down the others'.
        const int64_t likely = *number + (!previous || *number == *previous + 1 ? 1 : -1);
        const Job job = jobs[*number];
        if (job.first_strip == job.last_strip) continue;
        const Job after = jobs.in_one_share(*number, likely) ? jobs[likely] : job;
        Job last = job;
        if (task_.gated) ++last.layer;
        run(job, (task_.gated ? last : after).start(), workspace);
        activate(job);
        if (task_.gated) run(last, after.start(), workspace);
      }
    });
  }

 private:
  struct Workspace {
    Scratch<float> totals, outliers_table;
    Scratch<std::byte> unpacked;
  };

  bool is_few() const { return rows_ <= kFewRows; }
  int64_t strips_of_a_job() const {
    return std::max(ceil_div(kTaskWork, band_ * kStripWidth * cols_),
                    strips_ / (workers_ * kMostTasks));
  }
  std::optional<RoundedInput> rounded_for(const MicroKernel* kernel) const {
    if (!kernel) return {};
    return std::optional<RoundedInput>(std::in_place, task_.input, kernel->packing,
                                       is_few() ? rows_ : kernel->tile_rows, band_);
  }
  const MicroKernel& kernel_of(const Job& job) const {
    return *plan_.kernels[job.layer - task_.layers.data()];
  }
  const RoundedInput& input_of(const Job& job) const {
    return kernel_of(job).packing.bits == 8 ? *narrow_ : *wide_;
  }

  // `then` is where the weights of this worker's next job are likely to begin.
  void run(const Job& job, uintptr_t then, const Workspace& workspace) const {
    const uintptr_t end = job.address_of(job.last_strip);
    if (rows_ == 1) {
      const Upcoming upcoming{job.start() + kBytesAhead, end, then - end,
                              job.layer->weight.format->block_bytes()};
      return multiply_one_row(task_, job, kernel_of(job), input_of(job), upcoming);
    }
    float *const totals = workspace.totals.data(), *const table = workspace.outliers_table.data();
    const Outliers& outliers = input_of(job).outliers();
    for (int64_t strip = job.first_strip; strip < job.last_strip; ++strip) {
      const PackedStrip packed = strip_at(job.layer->weight, strip, 0);
      const Output output(task_, *job.layer, job.first_column, strip, outliers, table);
      // A few rows read the weights from memory, in a stream that this should not run ahead of.
      const auto prepare_outliers = [&] {
        if (!outliers.empty()) outliers.dequantize(table, packed, job.first_row);
      };
      if (!is_few()) prepare_outliers();
      const int64_t done =
          is_few() ? 0 : multiply_unpacked(job, strip, output, totals, workspace.unpacked.data());
      if (done == job.rows) continue;
      std::fill_n(totals, (job.rows - done + 1) * kStripWidth, 0.0f);
      for (int i = 0; i < kStripPanels; ++i) {
        multiply_packed(job, done, totals + i * quantized::kPanelRows, packed.panels[i], end, then);
      }
      if (is_few()) prepare_outliers();
      output.finish(job.first_row + done, job.rows - done, totals);
    }
  }

  void activate(const Job& job) const {
    if (!task_.activation) return;
    const int64_t first = job.first_strip * kStripWidth;
    const int64_t width = std::min(job.last_strip * kStripWidth, job.layer->width) - first;
    finish_block({nullptr, nullptr, nullptr, task_.activation}, task_.out, 0,
                 {job.first_row, job.rows, job.first_column + first, width});
  }

  // Takes the whole tiles, and returns how many rows they have. Each is stored at once, so that the
  // next one's work hides the misses in the output.
  int64_t multiply_unpacked(const Job& job, int64_t strip, const Output& output, float* totals,
                            std::byte* unpacked) const {
    const MicroKernel& kernel = kernel_of(job);
    const PackedMatrix& weight = job.layer->weight;
    const int64_t height = kernel.tile_rows, tiles = job.rows / height;
    for (int64_t block = 0; tiles > 0 && block < blocks_; block += run_blocks_) {
      const int64_t run = std::min(run_blocks_, blocks_ - block);
      kernel.unpack(unpacked, strip_at(weight, strip, block), run);
      const PackedStrip upcoming = block + run < blocks_ ? strip_at(weight, strip, block + run)
                                                         : strip_at(weight, strip + 1, 0);
      const int64_t pace = ceil_div(weight.format->block_bytes(), tiles);
      UnpackedStrip weights{unpacked, weight.format->has_offsets(), {}, pace};
      Activations input = input_of(job).at(job.first_row, block);
      for (int64_t tile = 0; tile < tiles; ++tile, input.data += blocks_ * input.block_stride) {
        for (int i = 0; i < kStripPanels; ++i) {
          weights.upcoming[i] =
              reinterpret_cast<const char*>(upcoming.panels[i]) + tile * run * pace;
        }
        const int64_t row = job.first_row + tile * height;
        float* const own = totals + (run < blocks_ ? tile * height * kStripWidth : 0);
        const bool is_last = block + run == blocks_;
        if (block == 0) std::fill_n(own, height * kStripWidth, 0.0f);
        if (is_last) output.fetch(row, height);
        kernel.multiply_strip(own, input, weights, run);
        if (is_last) output.finish(row, height, own);
      }
    }
    return tiles * height;
  }

  // The job's rows from `first` on. Tiles of even height take turns on short runs of blocks, and
  // share the fetching, so memory is read as one stream at a steady pace. The stream goes on at
  // `then` once it reaches `end`.
  void multiply_packed(const Job& job, int64_t first, float* totals, const uint32_t* panel,
                       uintptr_t end, uintptr_t then) const {
    const MicroKernel& kernel = kernel_of(job);
    const quantized::Format& format = *job.layer->weight.format;
    const int group_rows = kernel.packing.rows;
    const int groups = group_rows == 1 ? job.rows - first : ceil_div(job.rows - first, group_rows);
    // Decoding a batch comes here for every panel, and the divisions below would hold it up.
    if (groups <= kernel.panel_groups) {
      const Upcoming upcoming{reinterpret_cast<uintptr_t>(panel) + kBytesAhead, end, then - end,
                              format.block_bytes()};
      return kernel.multiply_panel[groups - 1](totals, input_of(job).at(job.first_row + first, 0),
                                               panel, format, upcoming, blocks_);
    }
    const int tiles = ceil_div(groups, kernel.panel_groups);
    const int height = groups / tiles, taller = groups % tiles;
    const int pace = (format.block_bytes() + tiles - 1) / tiles;
    // The first tile gets through a run before the fetching does.
    const int64_t distance = kBytesAhead + (tiles - 1) * std::min(kRunBlocks, blocks_) * pace;
    for (int64_t block = 0; block < blocks_; block += kRunBlocks) {
      const int64_t run = std::min(kRunBlocks, blocks_ - block);
      const uint32_t* const words = panel + block * format.block_words();
      Upcoming upcoming{reinterpret_cast<uintptr_t>(words) + distance, end, then - end, pace};
      for (int tile = 0; tile < tiles; ++tile, upcoming.next += run * pace) {
        const int row = (tile * height + std::min(tile, taller)) * group_rows;
        kernel.multiply_panel[height + (tile < taller) - 1](
            totals + row * kStripWidth, input_of(job).at(job.first_row + first + row, block), words,
            format, upcoming, run);
      }
    }
  }

  const FusedQuantizedMatmulTask& task_;
  const Plan plan_;
  const int64_t rows_, cols_, blocks_, run_blocks_;
  const int workers_;
  const int64_t strips_, band_;
  const std::optional<RoundedInput> narrow_, wide_;
};

}  // namespace

void VectorKernels::run(const FusedQuantizedMatmulTask& task) const { Matmul(task).run(); }

void VectorKernels::run(const QuantizedMatmulTask& task) const {
  if (task.backward) return multiply_backward(task);
  const QuantizedLayer layer{task.weight, task.bias, task.out.size(1)};
  run(FusedQuantizedMatmulTask{task.out, task.input, {&layer, 1}, nullptr, nullptr});
}

}  // namespace rt::cpu::RT_ISA
