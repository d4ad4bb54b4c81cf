// Each slice of a volume is laid out as tap planes, with slices of zeros before and after. A tap
// along the depth is then one more offset, and the engines for images do the rest.
#include <cstring>

#include "core/parallel.h"
#include "cpu/convolution/patches.h"
#include "cpu/convolution/tap_planes.h"
#include "cpu/convolution/volumes.h"
#include "cpu/gemm/gemm.h"
#include "cpu/kernels/staging.h"

namespace rt::cpu::RT_ISA {
namespace {

class VolumePlanes {
 public:
  explicit VolumePlanes(const VolumeConvolutionTask& task)
      : task_(task),
        slices_((task.out.size(2) - 1) * task.stride[0] +
                (task.weight.size(2) - 1) * task.dilation[0] + 1),
        out_(task.out.select(0, 0)),
        filter_(Tensor::borrow(task.out.device(), nullptr, filter_shape(),
                               contiguous_strides(filter_shape()), task.weight.dtype())),
        slice_(slice_task_, task.out.size(3)) {
    require_worthwhile(slices_ <= 16 * task.weight.size(2) * task.out.size(2),
                       "the windows are far apart");
    channel_elements = slices_ * slice_.channel_elements;
    volume_elements = task.input.size(1) * channel_elements;
    const Dims &shape = task.weight.shape(), &strides = task.weight.strides();
    offsets.resize(shape.slice(1, 5).product());
    for (int64_t z = 0; z < shape[2]; ++z) {
      for (int64_t tap = 0; tap < shape[3] * shape[4]; ++tap) {
        const int64_t k =
            z * strides[2] + tap / shape[4] * strides[3] + tap % shape[4] * strides[4];
        const int64_t offset = z * task.dilation[0] * slice_.channel_elements + slice_.offsets[tap];
        for (int64_t channel = 0; channel < shape[1]; ++channel)
          offsets[k + channel * strides[1]] = offset + channel * channel_elements;
      }
    }
  }

  // Of the output's lines, in so many volumes.
  std::vector<int64_t> line_starts(int64_t volumes) const {
    std::vector<int64_t> starts;
    for (int64_t volume = 0; volume < volumes; ++volume) {
      for (int64_t z = 0; z < task_.out.size(2); ++z) {
        const int64_t slice =
            volume * volume_elements + z * task_.stride[0] * slice_.channel_elements;
        for (int64_t y = 0; y < task_.out.size(3); ++y) starts.push_back(slice + y * pitch());
      }
    }
    return starts;
  }
  int64_t pitch() const { return slice_.pitch; }

  void fill(const Tile& target, int64_t volume) {
    input_ = task_.input.select(0, volume);
    if (input_.stride(3) != 1) input_ = contiguous_copy(input_);
    const int64_t elements = slice_.channel_elements, depth = input_.size(1);
    const int64_t grain = ceil_div(kElementGrain, std::max<int64_t>(elements, 256));
    parallel_for(input_.size(0) * slices_, grain, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const Tile planes = target.moved(i * elements);
        const int64_t z = i % slices_ - task_.padding[0];
        if (z >= 0 && z < depth) {
          slice_.fill(planes, i / slices_, z, 0);
        } else {
          std::memset(planes.data, 0, elements * size_of(planes.dtype));
        }
      }
    });
  }

  int64_t channel_elements, volume_elements;
  std::vector<int64_t> offsets;

 private:
  Dims filter_shape() const { return {1, 1, task_.weight.size(3), task_.weight.size(4)}; }
  static AxisPair across(const AxisTriple& axes) { return {axes[1], axes[2]}; }

  const VolumeConvolutionTask& task_;
  const int64_t slices_;
  // To TapPlanes, a volume's channels are images and its slices are their channels.
  Tensor input_;
  const Tensor out_, filter_;
  const ConvolutionTask slice_task_{out_,
                                    input_,
                                    filter_,
                                    nullptr,
                                    across(task_.stride),
                                    across(task_.padding),
                                    across(task_.dilation),
                                    1};
  const TapPlanes slice_;
};

// oneDNN reads channels-last volumes where they lie, and has vectors to spare for small slices.
bool suits_torch(const VolumeConvolutionTask& task, bool direct) {
  if (task.out.dtype() != DType::Float32 || task.input.size(1) < 16) return false;
  const bool channels_last = !task.out.is_contiguous();
  if (task.weight.size(1) == 1) return channels_last || task.out.size(3) * task.out.size(4) < 256;
  return channels_last && !direct && !has_work(task.epilogue);
}

// torch gives a batch to oneDNN, whose x86 kernels are faster on small padded volumes. With very
// few positions, its repacking of the filters costs more.
bool is_batch_of_small_volumes([[maybe_unused]] const VolumeConvolutionTask& task) {
#ifdef __x86_64__
  const Dims &out = task.out.shape(), &weight = task.weight.shape();
  const int64_t positions = out.slice(2, 5).product();
  return task.out.dtype() == DType::Float32 && task.groups == 1 && !has_work(task.epilogue) &&
         std::min(weight[0], weight[1]) >= 32 && std::min({weight[2], weight[3], weight[4]}) > 1 &&
         task.padding != AxisTriple{} && out[0] > 1 && positions <= 256 &&
         out[0] * positions >= 128;
#else
  return false;
#endif
}

}  // namespace

template <class T>
void convolve_volume_patches(const VolumeConvolutionTask& task, const T* bias) {
  constexpr int64_t kElementsAtOnce = 1 << 21, kFewPositions = 200, kFewFilters = 8;
  const Tensor out = as_lines(task.out);
  const int64_t volumes = out.size(0), filters = out.size(1), lines = out.size(2);
  const int64_t positions = lines * out.size(3), depth = task.weight.numel() / filters;
  leave_to_bfloat16_hardware(out.dtype(), {1, filters, volumes * positions, depth});
  const bool direct = filters / task.groups <= kFewFilters;
  require_worthwhile(
      out.numel() * depth < (direct ? 1 << 21 : 1 << 25) || !suits_torch(task, direct),
      "torch has a kernel across the channels for this layout");
  require_worthwhile(out.numel() * depth < 1 << 24 || !is_batch_of_small_volumes(task),
                     "torch has a kernel for batches of small volumes");
  VolumePlanes layout(task);
  // Small volumes make one matmul between them, which reads the filters once.
  const bool joined = !direct && volumes > 1 && positions < kFewPositions;
  const bool in_place = !joined && (!direct || out.is_contiguous());
  const int64_t at_once = std::clamp<int64_t>(kElementsAtOnce / layout.volume_elements, 1, volumes);

  const Tensor storage = Tensor::empty(
      out.device(), {at_once * layout.volume_elements + kPatchOverrun<T>}, dtype_of<T>);
  T* const planes = storage.data<T>();
  Epilogue epilogue = in_place ? task.epilogue : Epilogue{};
  Tensor residual;
  if (epilogue.residual) epilogue.residual = &residual;
  for (int64_t first = 0; first < volumes; first += at_once) {
    const int64_t count = std::min(at_once, volumes - first);
    for (int64_t i = 0; i < count; ++i)
      layout.fill(Tile::of(planes + i * layout.volume_elements), first + i);
    std::fill_n(planes + count * layout.volume_elements, kPatchOverrun<T>, 0);
    const std::vector<int64_t> starts = layout.line_starts(joined ? count : 1);
    const Patches<T> patches{planes, layout.channel_elements, layout.offsets, starts};

    const Tensor part = out.narrow(0, first, count);
    if (task.epilogue.residual)
      residual = as_lines(*task.epilogue.residual).narrow(0, first, count);
    const Dims shape = joined ? Dims{1, filters, count * lines, out.size(3)} : part.shape();
    const Tensor sums = in_place ? part : Tensor::empty(out.device(), shape, out.dtype());
    const PatchConvolution<T> conv{sums, task.weight, task.groups, bias, epilogue, patches};
    direct ? filter_patches(conv, task.out.size(3), layout.pitch()) : multiply_patches(conv);
    if (in_place) continue;
    launch(CopyTask{
        part, joined ? sums.view({filters, count, lines, out.size(3)}).transpose(0, 1) : sums});
    finish_images(task.epilogue, part, residual);
  }
}

template void convolve_volume_patches(const VolumeConvolutionTask&, const float*);
template void convolve_volume_patches(const VolumeConvolutionTask&, const double*);

}  // namespace rt::cpu::RT_ISA
