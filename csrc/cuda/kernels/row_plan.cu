// How a program's tensors move, and how its rows are shared among threads.
#include <numeric>

#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/row_arguments.cuh"
#include "cuda/kernels/team.cuh"

namespace rt::cuda {
namespace {

// Small blocks spread a single row's worth of elements over several multiprocessors.
constexpr int64_t kUsualThreads = 128;
constexpr int kHeldOfHalf = kHeld / 2;

int64_t first_half_of(const Program& program, int64_t length) {
  const auto rotates = [](const Program::Step& step) {
    return step.action == Program::Action::RotateHalf;
  };
  if (std::ranges::any_of(program.steps, rotates)) return length / 2;
  // The quarters of a long row start on cache lines.
  return std::min(length, round_up(ceil_div(length, 2), length >= 1024 ? 128 : kHeldOfHalf));
}

bool moves_in_packs(const RowLoops& loops, int index, int64_t first_half, int width) {
  const Tensor& tensor = *loops.tensors()[index];
  if (tensor.dtype() != DType::Bool && widened(tensor.dtype()) != DType::Float32) return false;
  for (int level = 1; level < loops.depth(); ++level) {
    if (loops.stride(level, index) % width != 0) return false;
  }
  return loops.stride(0, index) == 1 && loops.size(0) % width == 0 && first_half % width == 0 &&
         is_aligned(tensor, width);
}

uint8_t access_to(const RowLoops& loops, int index, int64_t first_half) {
  const Tensor& tensor = *loops.tensors()[index];
  if (moves_in_packs(loops, index, first_half, kQuad)) {
    if (is_half(tensor.dtype())) return Access::kHalfQuads;
    return tensor.dtype() == DType::Bool ? Access::kBoolQuads : Access::kFloatQuads;
  }
  // To a sum, a row that repeats one element has them all.
  const bool is_expanded = loops.whole_rows && tensor.rank() > 0 && tensor.size(-1) > 1;
  return loops.stride(0, index) == 0 && !is_expanded ? Access::kSingle : Access::kElements;
}

// Returns whether a thread's quads lie in pairs. Halves then move 16 bytes at a time, but floats
// would leave gaps between the accesses of neighbouring threads.
bool describe_tensors(const RowLoops& loops, int64_t first_half, std::span<RowTensor> tensors) {
  bool in_pairs = true;
  for (int i = 0; RowTensor& described : tensors) {
    const Tensor& tensor = *loops.tensors()[i];
    require_32_bit_offsets(tensor);
    described.data = tensor.bytes();
    described.dtype = tensor.dtype();
    described.access = access_to(loops, i, first_half);
    described.column_stride = loops.stride(0, i);
    for (int level = 1; level < loops.depth(); ++level) {
      const int64_t inside = level > 1 ? loops.size(level - 1) * loops.stride(level - 1, i) : 0;
      described.gains[level - 1] = loops.stride(level, i) - inside;
      described.is_reused |= loops.stride(level, i) == 0 && loops.size(level) > 1;
    }
    in_pairs &= described.access == Access::kHalfQuads
                    ? moves_in_packs(loops, i, first_half, 2 * kQuad)
                    : described.access != Access::kFloatQuads;
    ++i;
  }
  for (RowTensor& tensor : tensors) {
    if (in_pairs && tensor.access == Access::kHalfQuads) tensor.access = Access::kHalfOctets;
  }
  return in_pairs;
}

int64_t most_threads(const Gpu& gpu, int cells) {
  const int64_t warps =
      most_dynamic_shared_bytes(gpu) / (std::max(cells, 1) * kCellBytes) / kWarpThreads;
  // Only a GPU with 100 KB can fail, on a program that holds some 50 tensors at once.
  require_supported(warps > 0, "the program needs more shared memory than the GPU has");
  return std::min<int64_t>(warps * kWarpThreads, kMostRowThreads);
}

int64_t team_for(int64_t members) {
  constexpr int64_t kSegment = RowGeometry::kSegment;
  return members <= kSegment ? std::bit_ceil(uint64_t(members)) : round_up(members, kSegment);
}

}  // namespace

RowPlan::RowPlan(const RowProgramTask& task) {
  require_supported(task.compute == DType::Float32, "no CUDA kernel for this dtype");
  require_supported(task.shape.product() <= INT32_MAX, "a tensor spans 2^31 elements or more");
  const Gpu& gpu = Gpu::of(task.out);
  const RowLoops loops(task);
  const int64_t length = loops.size(0), first_half = first_half_of(task.program, length);
  const bool in_pairs =
      describe_tensors(loops, first_half, {arguments.tensors, loops.tensors().size()});
  auto [cells, totals] = lower(task.program, arguments);

  int64_t members = ceil_div(first_half, kHeldOfHalf), windows = 1;
  int64_t threads = std::min(kUsualThreads, most_threads(gpu, cells));
  if (totals > 0) {
    if (members > most_threads(gpu, cells)) {
      arguments.first_total_cell = cells;
      cells += totals;
      windows = ceil_div(members, most_threads(gpu, cells));
    }
    members = team_for(ceil_div(members, windows));
    // A block has whole warps and whole teams, and only one team if that takes windows.
    int64_t fewest = std::lcm(members, kWarpThreads);
    if (windows > 1 || fewest > std::min(most_threads(gpu, cells), 2 * kUsualThreads)) {
      fewest = members = round_up(members, kWarpThreads);
    }
    threads = windows > 1 ? fewest : std::max<int64_t>(threads / fewest, 1) * fewest;
  }

  RowGeometry& geometry = arguments.geometry;
  geometry.threads = threads;
  geometry.cell_stride = threads * kCellBytes;
  geometry.rows = loops.count(1);
  geometry.windows = windows;
  geometry.members = Divisor::of(members);
  geometry.halves[0] = first_half;
  geometry.halves[1] = length - first_half;
  geometry.member_step = in_pairs ? 2 * kQuad : kQuad;
  geometry.quad_step = in_pairs ? kQuad : members * kQuad;
  geometry.length = length;
  geometry.inverse_length = 1.0 / length;
  geometry.levels = loops.depth() - 1;
  for (int level = 0; level < std::max(geometry.levels, RowGeometry::kHeldLevels); ++level) {
    geometry.sizes[level] = Divisor::of(level + 1 < loops.depth() ? loops.size(level + 1) : 1);
  }
  blocks = ceil_div(geometry.rows * members, threads);
  shared_bytes = cells * threads * kCellBytes;
}

}  // namespace rt::cuda
