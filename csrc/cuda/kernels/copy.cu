#include "cuda/kernels/map.cuh"

namespace rt::cuda {
namespace {

struct Identity {
  static RT_DEVICE Float apply(Float x) { return x; }
};

template <class Carrier>
struct Arguments {
  MapArguments<1, Carrier> map;
  uint32_t first;
};

// A Carrier holds every value of the source exactly.
template <class Carrier>
__global__ void __launch_bounds__(kBlockThreads)
    copy_elements(const __grid_constant__ Arguments<Carrier> arguments) {
  uint32_t offsets[2][kElementsEach];
  const int inside = arguments.map.indexer.locate_own(offsets, arguments.first);
  Carrier values[kElementsEach];
  load_elements(values, arguments.map.inputs[0], offsets[1]);
  arguments.map.out.store(values, offsets[0], inside);
}

struct BitsArguments {
  MapArguments<1> map;
  uint32_t element_bytes;
};

using Bits = Pack<float, 4>;

__global__ void __launch_bounds__(kBlockThreads)
    copy_bits(const __grid_constant__ BitsArguments arguments) {
  const MapArguments<1>& map = arguments.map;
  const auto at = [&](const Untyped& memory, size_t offset) {
    return reinterpret_cast<Bits*>(static_cast<char*>(memory.data) +
                                   offset * arguments.element_bytes);
  };
  uint32_t offsets[2][kPacksEach];
  const int inside = map.indexer.locate_own(offsets);
  Bits packs[kPacksEach];
#pragma unroll
  for (int k = 0; k < kPacksEach; ++k) packs[k] = *at(map.inputs[0].memory, offsets[1][k]);
#pragma unroll
  for (int k = 0; k < kPacksEach; ++k) {
    if (k < inside) *at(map.out, offsets[0][k]) = packs[k];
  }
}

// Within one dtype. Returns how many elements it has taken care of.
uint32_t copy_in_packs(const Walk& walk) {
  const DType dtype = walk.out.dtype();
  const int width = sizeof(Bits) / size_of(dtype);
  if (walk.nest[0].stride[1] != 1 || !suits_packs(walk, width, dtype, dtype, dtype)) return 0;
  const BitsArguments arguments{MapArguments<1>::of(walk, width), uint32_t(size_of(dtype))};
  launch_kernel(Gpu::of(walk.out), copy_bits, arguments.map.indexer.blocks_for<kPacksEach>(),
                kBlockThreads, arguments);
  return arguments.map.indexer.steps * width;
}

DType integer_as_wide_as(DType dtype) {
  if (!is_float(dtype)) return dtype;
  return is_half(dtype) ? DType::Int16 : dtype == DType::Float32 ? DType::Int32 : DType::Int64;
}

template <class Carrier>
void launch_elements(const Walk& walk, uint32_t first, bool as_bits = false) {
  Arguments<Carrier> arguments{MapArguments<1, Carrier>::of(walk, 1), first};
  MapArguments<1, Carrier>& map = arguments.map;
  if (as_bits) map.out.dtype = map.inputs[0].memory.dtype = integer_as_wide_as(map.out.dtype);
  launch_kernel(Gpu::of(walk.out), copy_elements<Carrier>,
                map.indexer.template blocks_for<kElementsEach>(first), kBlockThreads, arguments);
}

// From a float dtype to another, or to bool.
uint32_t convert_in_packs(const Walk& walk, DType source) {
  const DType target = walk.out.dtype();
  if (target != DType::Bool && widened(target) != DType::Float32) return 0;
  return with_float_type(source, [&]<class From> {
    const auto to = [&]<class To> {
      constexpr int kWidth = std::min(kPackWidth<From>, kPackWidth<To>);
      return map_in_packs<Identity, 1, kWidth, To, From, From>(walk);
    };
    return target == DType::Bool ? to.template operator()<bool>() : with_float_type(target, to);
  });
}

}  // namespace

void GpuKernels::run(const CopyTask& task) const {
  const Walk walk(task.out, std::span(&task.source, 1));
  const Tensor* tensor = task.source.tensor;
  const DType source = tensor ? tensor->dtype() : task.source.number.dtype();
  if (tensor && source == task.out.dtype()) {
    const uint32_t done = copy_in_packs(walk);
    if (done < task.out.numel()) launch_elements<int64_t>(walk, done, true);
    return;
  }
  if (!is_float(source)) return launch_elements<int64_t>(walk, 0);
  if (source == DType::Float64) return launch_elements<double>(walk, 0);
  const uint32_t done = convert_in_packs(walk, source);
  if (done < task.out.numel()) launch_elements<float>(walk, done);
}

}  // namespace rt::cuda
