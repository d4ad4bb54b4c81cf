// The one kernel behind every reduction. Its order of operations depends only on the shape and the
// GPU's size, so results repeat from run to run.
//
// What it computes is up to a fold F, which has these static members:
//   Total identity();
//   Total add(Total, float x, float the_lines_first_x, uint32_t position);  // In rising positions.
//   Total combine(Total, Total);                                            // In any order.
//   void finish(Total, const FoldOutput&, uint32_t offset);
#pragma once

#include "cuda/kernels/indexer.cuh"
#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/team.cuh"

namespace rt::cuda {

struct FoldOutput {
  Untyped memory;
  double divisor = 1;
  bool square_root = false;
  uint32_t length = 0;  // Of a line, in elements.
  int64_t* indices = nullptr;
};

struct FoldArguments {
  const void* input;
  void* segment_totals;  // Null if there is one segment, whose totals are finished.
  FoldOutput out;
  Indexer<2> kept;      // The input's offset and the output's, for each line.
  Indexer<1> reduced;   // Added to the input's offset, for each step along the line.
  uint32_t out_stride;  // Across lines, between the outputs of one pack.
  uint32_t segment_steps, outputs;
  Teams teams;
};

// Stands for the input's type when the input is the totals of segments.
struct Totals {};

template <class F>
RT_DEVICE_CALL void store_total(const FoldArguments& arguments, uint32_t offset,
                                typename F::Total total) {
  auto* totals = static_cast<typename F::Total*>(arguments.segment_totals);
  if (!totals) return F::finish(total, arguments.out, offset);
  totals[blockIdx.y * arguments.outputs + offset] = total;
}

template <int Width>
inline constexpr int kLoadsInFlight = Width == 1 ? 8 : 4;

// A team folds one segment (the grid's y) of one line. Along a line, a pack's elements end up in
// one output. Across lines, a "line" is `Width` of them, and each element has an output of its own.
// Unless it is told that three blocks will do, the compiler spills the largest totals.
template <class F, class T, int Width>
__global__ void __launch_bounds__(kBlockThreads, sizeof(typename F::Total) > 8 ? 3 : 0)
    fold_lines(const __grid_constant__ FoldArguments arguments) {
  using Total = typename F::Total;
  constexpr bool kMerges = std::is_same_v<T, Totals>;
  using Element = std::conditional_t<kMerges, Total, T>;
  constexpr int kLoads = kLoadsInFlight<Width>;
  const Team team(arguments.teams);
  const bool across = arguments.teams.across;
  uint32_t start[2][1];
  const bool active = arguments.kept.locate_run(start, team.line, 0, arguments.kept.steps);
  const Element* input = static_cast<const Element*>(arguments.input) + start[0][0];
  [[maybe_unused]] const Pack<Element, Width> head = load_pack<Width>(input, 0);

  Total totals[Width];
#pragma unroll
  for (Total& total : totals) total = F::identity();

  const uint32_t begin = blockIdx.y * arguments.segment_steps;
  const uint32_t limit = begin + arguments.segment_steps, steps = arguments.reduced.steps;
  const uint32_t end = !active ? 0 : limit < steps ? limit : steps;
#pragma unroll 1
  for (uint32_t first = begin + team.member; first < end; first += kLoads * team.members) {
    uint32_t offsets[1][kLoads];
    const int inside = arguments.reduced.locate_run(offsets, first, team.members, end);
    Pack<Element, Width> packs[kLoads];
#pragma unroll
    for (int k = 0; k < kLoads; ++k) packs[k] = load_pack<Width>(input, offsets[0][k]);
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      // Not a branch, into which the compiler would move the load.
#pragma unroll
      for (int i = 0; i < Width; ++i) {
        Total grown;
        if constexpr (kMerges) {
          grown = F::combine(totals[i], packs[k].element);
        } else {
          const uint32_t step = first + k * team.members;
          grown = F::add(totals[i], packs[k][i], across ? head[i] : head[0],
                         across ? step : step * Width + i);
        }
        totals[i] = k == 0 || k < inside ? grown : totals[i];
      }
    }
  }

  const auto combine = [](Total a, Total b) { return F::combine(a, b); };
  if (across) {
    team.reduce(totals, combine);
  } else {
#pragma unroll
    for (int i = 1; i < Width; ++i) totals[0] = F::combine(totals[0], totals[i]);
    totals[0] = team.reduced(totals[0], combine);
  }
  if (!active || team.member != 0) return;
#pragma unroll
  for (int i = 0; i < Width; ++i) {
    if (i == 0 || across)
      store_total<F>(arguments, start[1][0] + i * arguments.out_stride, totals[i]);
  }
}

// The geometry of a fold over the dimensions in which `out_shape` has size 1.
struct FoldPlan {
  FoldPlan(const Tensor& input, const Dims& out_shape, int pack_width);

  FoldArguments arguments{};  // All but `segment_totals` and `out`.
  bool packed;
  dim3 blocks;  // With several segments, their totals need a second fold.
};

template <class F, class T>
void fold(const Tensor& input, const Dims& out_shape, const FoldOutput& out) {
  constexpr int kWidth = std::is_same_v<T, Totals> ? 1 : kPackWidth<T>;
  FoldPlan plan(input, out_shape, kWidth);
  const int64_t segments = plan.blocks.y, outputs = out_shape.product();
  Tensor totals;
  if (segments > 1) {
    totals = Tensor::empty(input.device(), {segments * outputs, sizeof(typename F::Total)},
                           DType::UInt8);
  }
  plan.arguments.segment_totals = totals.bytes();
  plan.arguments.out = out;
  launch_kernel(Gpu::of(input), plan.packed ? fold_lines<F, T, kWidth> : fold_lines<F, T, 1>,
                plan.blocks, plan.arguments.teams.threads(), plan.arguments);
  // The view only gives the plan its shape and strides, which count whole totals.
  if (segments > 1)
    fold<F, Totals>(totals.as_strided({segments, outputs}, {outputs, 1}), {1, outputs}, out);
}

}  // namespace rt::cuda
