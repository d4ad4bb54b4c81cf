// Shares out the squares of Winograd's method, and the products of their points, among threads.
#include "cpu/convolution/winograd.h"

#include "core/parallel.h"
#include "cpu/caches.h"
#include "cpu/convolution/filters.h"
#include "cpu/convolution/squares.h"

namespace rt::cpu::RT_ISA {
namespace {

template <int Outputs>
class Schedule {
  using Corner = typename Squares<Outputs>::Corner;
  static constexpr int kPoints = Squares<Outputs>::kPoints;
  static constexpr int64_t kFewest = 4 * kTileRows;  // Squares that pay for reading the weights.

 public:
  Schedule(const PackedConvolutionTask& task, const float* scale, const float* bias)
      : task_(task),
        squares_(task, scale, bias),
        channels_(task.input.size(1)),
        filters_(task.out.size(1)) {}

  void run() const {
    const int64_t squares = squares_.count();
    const int workers = worker_count(squares * kPoints * channels_ * filters_, kMatmulGrain);
    // A thread that takes squares through all three stages keeps them in its cache, but reads all
    // the weights. That needs enough squares for each; otherwise the threads share every stage.
    const int64_t fitting =
        caches().l2_bytes / 2 / (kPoints * std::max(channels_, filters_) * sizeof(float));
    if (workers > 1 && squares < workers * kFewest) return run_block(0, squares, true);
    const int64_t rounds = std::max<int64_t>(squares / std::max(fitting, kFewest) / workers, 1);
    const int64_t blocks = rounds * workers;
    parallel_tasks(blocks, workers, [&](auto next) {
      while (const auto block = next()) {
        const int64_t first = squares * *block / blocks;
        run_block(first, squares * (*block + 1) / blocks - first, false);
      }
    });
  }

  // For a task whose filters are not packed. A thread takes some squares and some filters through
  // all three stages: transforming either again is quicker than fetching it from another core.
  bool run_unpacked() const {
    constexpr int64_t kStep = 64;  // Whole tiles and whole cache lines of filters.
    const int64_t squares = squares_.count(), steps = ceil_div(filters_, kStep);
    const int64_t workers = worker_count(squares * kPoints * channels_ * filters_, kMatmulGrain);
    int64_t bands = std::max(ceil_div(squares, kMostSquares), std::min(workers, squares / kFewest));
    const int64_t groups = std::min(steps, ceil_div(workers, bands));
    bands = std::min(round_up(bands, ceil_div(workers, groups)), ceil_div(squares, kTileRows));
    const Scratch<bool> is_even(groups * squares);
    std::atomic<bool> is_tame = true, has_fractions = false;
    parallel_tasks(bands * groups, workers, [&](auto next) {
      while (const auto job = next()) {
        const int64_t band = *job / groups, group = *job % groups, first = squares * band / bands;
        const auto cut = [&](int64_t at) {
          return std::min(steps * at / groups * kStep, filters_);
        };
        const FilterTraits traits =
            run_part(first, squares * (band + 1) / bands - first, cut(group),
                     cut(group + 1) - cut(group), &is_even[group * squares + first]);
        if (!traits.is_tame) is_tame = false;
        if (traits.has_fractions) has_fractions = true;
      }
    });
    if (!is_tame || !has_fractions) return false;
    std::vector<Corner> uneven;
    for (int64_t i = 0; i < squares; ++i) {
      if (!is_even[i]) uneven.push_back(squares_.corner(i));
    }
    const Tensor plain = uneven.empty() ? Tensor() : FilterPacker(task_.packed, nullptr).packed(1);
    parallel_for(uneven.size(), 1, [&](int64_t i, int64_t end) {
      for (; i < end; ++i) squares_.compute_directly(uneven[i], plain.data<float>());
    });
    return true;
  }

 private:
  // An odd number of cache lines apart, the points of a square fall into different sets.
  static int64_t plane_for(int64_t values) { return (values / kPackedCols | 1) * kPackedCols; }

  // Leaves out the uneven squares.
  FilterTraits run_part(int64_t first, int64_t count, int64_t first_filter, int64_t filters,
                        bool* is_even) const {
    const int64_t plane = plane_for(count * channels_);
    const Scratch<float> points(kPoints * plane);
    for (int64_t i = 0; i < count; ++i)
      is_even[i] = squares_.from_input(squares_.corner(first + i), &points[i * channels_], plane);
    const auto finish = [&](int64_t filter, int64_t width, const float* products, int64_t stride) {
      for (int64_t i = 0; i < count; ++i) {
        if (is_even[i])
          squares_.to_output(squares_.corner(first + i), filter, width, products + i * width,
                             stride);
      }
    };
    const FilterTraits traits = multiply_points<Outputs>(
        {task_.packed, first_filter, filters, count, points.data(), plane, finish});
    for (int64_t i = 0; squares_.activates_later() && i < count; ++i) {
      if (is_even[i]) squares_.activate(squares_.corner(first + i), first_filter, filters);
    }
    return traits;
  }

  void run_block(int64_t first, int64_t count, bool shared) const {
    const int64_t plane = plane_for(count * std::max(channels_, filters_));
    // A thread on its own writes each point's products over the point before.
    const int64_t lead = shared ? kPoints : 1;
    const int64_t size = (lead + kPoints) * plane;
    // What many threads share can be more than scratch memory keeps between calls.
    const Scratch<float> own(shared ? 0 : size);
    const Tensor common = Tensor::empty(task_.out.device(), {shared ? size : 0}, DType::Float32);
    float* const products = shared ? common.data<float>() : own.data();
    float* const points = products + lead * plane;
    const auto each_square = [&](auto body) {
      parallel_for(count, shared ? 1 : count, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) body(i);
      });
    };
    const Scratch<bool> is_even(count);
    each_square([&](int64_t i) {
      is_even[i] = squares_.from_input(squares_.corner(first + i), points + i * channels_, plane);
    });
    const PackedGemm gemm{.batches = kPoints,
                          .rows = count,
                          .cols = filters_,
                          .a = points,
                          .grid = {channels_},
                          .segments = kOneSegment,
                          .segment_length = channels_,
                          .a_batch_stride = plane,
                          .b = task_.packed.data<float>(),
                          .out = products,
                          .out_stride = filters_,
                          .out_batch_stride = plane};
    gemm.run(shared ? gemm.workers() : 1);
    each_square([&](int64_t i) {
      const Corner at = squares_.corner(first + i);
      if (!is_even[i])
        return squares_.compute_directly(at, gemm.b + kPoints * channels_ * filters_);
      squares_.to_output(at, 0, filters_, products + i * filters_, plane);
      if (squares_.activates_later()) squares_.activate(at, 0, filters_);
    });
  }

  const PackedConvolutionTask& task_;
  const Squares<Outputs> squares_;
  const int64_t channels_, filters_;
};

}  // namespace

void convolve_by_winograd(const PackedConvolutionTask& task, const float* bias) {
  task.packed.size(0) == 16 + 9 ? Schedule<2>(task, nullptr, bias).run()
                                : Schedule<4>(task, nullptr, bias).run();
}

bool convolve_unpacked_by_winograd(const PackedConvolutionTask& task, Method method,
                                   const float* scale, const float* bias) {
  const Tensor filters = method == Method::TransformedAhead
                             ? transform_filters(task.packed.unsqueeze(2))
                             : task.packed;
  if (!filters.defined()) return false;
  const Tensor input = as_channels_last(task.input);
  const PackedConvolutionTask ready{task.out,     input,         filters,      task.stride,
                                    task.padding, task.dilation, task.epilogue};
  if (method == Method::SmallSquares) return Schedule<2>(ready, scale, bias).run_unpacked();
  if (method == Method::LargeSquares) return Schedule<4>(ready, scale, bias).run_unpacked();
  Schedule<4>(ready, scale, bias).run();
  return true;
}

}  // namespace rt::cpu::RT_ISA
