// An indexed matmul: a row is an input position, a column is a channel, and the depth is the taps
// of all filters. With a stride, a position is reached only by the taps of its own phase, so each
// phase is a matmul of its own, and no zeros are multiplied.
#include <map>

#include "core/parallel.h"
#include "cpu/blocking.h"
#include "cpu/caches.h"
#include "cpu/convolution/gradients.h"
#include "cpu/gemm/indexed_kernel.h"
#include "cpu/gemm/pack.h"
#include "cpu/scratch.h"

namespace rt::cpu::RT_ISA {
namespace {

constexpr int64_t kCols = kPanelCols<float>;

// Along each axis, position p has the phase (p + padding) % stride, and tap t the phase
// t * dilation % stride. If those agree, t took p to the output at the difference of the quotients.
class Plan {
 public:
  // Consecutive rows of the packed filters, which are [taps][filters][channels].
  struct Run {
    int64_t first, depth;
  };
  struct Phase {
    std::vector<Run> runs;
    std::vector<IndexedRow> positions;  // `c` is the position in its image, and they are in order.
  };

  explicit Plan(const ConvolutionBackwardTask& task) {
    AxisTriple before, after;
    for (int axis : {0, 1, 2}) {
      const int64_t stride = task.stride[axis], padding = task.padding[axis];
      const int64_t reach = (task.weight.size(2 + axis) - 1) * task.dilation[axis] / stride;
      const int64_t last = (task.input.size(2 + axis) - 1 + padding) / stride;
      before[axis] = std::max<int64_t>(reach - padding / stride, 0);
      after[axis] = std::max<int64_t>(last + 1 - task.grad.size(2 + axis), 0);
    }
    grad = with_margins(task.grad, before, after);

    // For each axis and index: the phase, and the quotient as an offset in `grad`.
    using Split = std::array<std::vector<std::pair<int64_t, int64_t>>, 3>;
    const auto split = [&](const Tensor& tensor, AxisTriple step, AxisTriple shift,
                           AxisTriple margin) {
      Split all;
      for (int axis : {0, 1, 2}) {
        for (int64_t i = 0; i < tensor.size(2 + axis); ++i) {
          const int64_t at = i * step[axis] + shift[axis], stride = task.stride[axis];
          all[axis].emplace_back(at % stride, (at / stride + margin[axis]) * grad.stride(2 + axis));
        }
      }
      return all;
    };
    const auto each_point = [](const Tensor& tensor, const Split& all, auto body) {
      for_each_point(extents_of(tensor), [&](int64_t z, int64_t y, int64_t x) {
        const auto &a = all[0][z], &b = all[1][y], &c = all[2][x];
        body(AxisTriple{a.first, b.first, c.first}, a.second + b.second + c.second);
      });
    };

    const int64_t filters = grad.size(1) / task.groups, filter_stride = grad.stride(1);
    each_point(task.weight, split(task.weight, task.dilation, {}, {}),
               [&](AxisTriple key, int64_t offset) {
                 std::vector<Run>& runs = phases[key].runs;
                 const int64_t first = taps.size();
                 if (runs.empty() || runs.back().first + runs.back().depth < first)
                   runs.push_back({first, 0});
                 runs.back().depth += filters;
                 for (int64_t filter = 0; filter < filters; ++filter)
                   taps.push_back(filter * filter_stride - offset);
               });
    int64_t position = 0;
    each_point(task.input, split(task.input, {1, 1, 1}, task.padding, before),
               [&](AxisTriple key, int64_t offset) {
                 if (const auto phase = phases.find(key); phase != phases.end())
                   phase->second.positions.push_back({offset, position});
                 ++position;
               });
  }

  Tensor grad;
  std::vector<int64_t> taps;  // For each row of the packed filters, its offset in `grad`.
  std::map<AxisTriple, Phase> phases;
};

// `weight` is [filters, channels, taps], and `packed` becomes [taps][filters][width].
void pack_filters(float* packed, int64_t width, const Tensor& weight) {
  const int64_t filters = weight.size(0), cols = weight.size(1), taps = weight.size(2);
  if (cols < width) std::fill_n(packed, taps * filters * width, 0);
  if (taps >= 8) {  // Enough to transpose in squares.
    for (int64_t filter = 0; filter < filters; ++filter)
      copy_tile(Tile::of(packed + filter * width, filters * width), pixels_of(weight, filter), taps,
                cols);
    return;
  }
  for (int64_t tap = 0; tap < taps; ++tap) {
    copy_tile(Tile::of(packed + tap * filters * width, width),
              Tile::of(weight, tap * weight.stride(2), weight.stride(0), weight.stride(1)), filters,
              cols);
  }
}

// The rows of a phase among some positions of the whole batch. Gives how many there are.
int64_t find_rows(IndexedRow* rows, const Plan::Phase& phase, int64_t image_stride,
                  int64_t positions, int64_t first, int64_t count, int64_t width) {
  int64_t found = 0;
  for (int64_t image = first / positions; image * positions < first + count; ++image) {
    const int64_t skipped = first - image * positions;
    for (auto row = std::ranges::lower_bound(phase.positions, skipped, {}, &IndexedRow::c);
         row != phase.positions.end() && row->c < skipped + count; ++row) {
      rows[found++] = {image * image_stride + row->a, (row->c - skipped) * width};
    }
  }
  return found;
}

}  // namespace

void input_gradient(const ConvolutionBackwardTask& task) {
  const Plan plan(task);
  const Tensor out = *try_flattened(*task.grad_input), weight = *try_flattened(task.weight);
  const int64_t channels = weight.size(1), filters = weight.size(0) / task.groups;
  const int64_t positions = out.size(2), rows = out.size(0) * positions, depth = plan.taps.size();
  const int64_t across = ceil_div(channels, kCols), blocks = task.groups * across;
  const int64_t widest = panel_width<float>(channels);
  const int workers = worker_count(task.grad.numel() * channels * weight.size(2), kMatmulGrain);
  // A band's sums stay in the L2 cache, beside what it reads. Every worker gets as many bands.
  const int64_t fitting = caches().l2_bytes / 8 / (widest * sizeof(float));
  const int64_t bands =
      std::min(round_up(ceil_div(rows, fitting), ceil_div(workers, blocks)), rows);

  parallel_tasks(blocks * bands, workers, [&](auto next) {
    const Scratch<float> packed(depth * widest), sums(ceil_div(rows, bands) * widest);
    const Scratch<IndexedRow> starts(ceil_div(rows, bands));
    int64_t packed_block = -1;
    while (const auto job = next()) {
      const int64_t block = *job / bands, group = block / across, col = block % across * kCols;
      const int64_t cols = std::min(kCols, channels - col), width = panel_width<float>(cols);
      if (std::exchange(packed_block, block) != block)
        pack_filters(packed.data(), width,
                     weight.narrow(0, group * filters, filters).narrow(1, col, cols));

      const int64_t first = rows * (*job % bands) / bands,
                    count = rows * (*job % bands + 1) / bands - first;
      const float* const grad = plan.grad.data<float>() + group * filters * plan.grad.stride(1);
      std::fill_n(sums.data(), count * width, 0);
      for (const auto& [key, phase] : plan.phases) {
        const std::span own(starts.data(), find_rows(starts.data(), phase, plan.grad.stride(0),
                                                     positions, first, count, width));
        for (const Plan::Run& run : phase.runs) {
          const int64_t slice = even_piece(run.depth, cached_depth(width), 1),
                        end = run.first + run.depth;
          for (int64_t k = run.first; k < end; k += slice) {
            multiply_indexed({grad, own, std::span(plan.taps).subspan(k, std::min(slice, end - k)),
                              &packed[k * width], width, sums.data()});
          }
        }
      }
      for_each_image(out, first, count, [&](Tile pixels, int64_t done, int64_t length) {
        copy_tile(pixels.at(0, group * channels + col), Tile::of(&sums[done * width], width),
                  length, cols);
      });
    }
  });
}

}  // namespace rt::cpu::RT_ISA
