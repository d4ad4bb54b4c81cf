// The ways to run a convolution. `bias` is null or has one value per output channel.
#pragma once

#include "cpu/kernels/kernels.h"

namespace rt::cpu::RT_LEVEL {

// The filters, in place, times the image's patches, packed on the fly.
template <class T>
void convolve_as_product(const ConvolutionTask& task, const T* bias);

// Without packing, which a group of few filters would not pay back. The output is contiguous.
template <class T>
void convolve_directly(const ConvolutionTask& task, const T* bias);

// One filter per channel, on a channels-last input of T and a channels-last output.
template <class T>
void convolve_depthwise_channels_last(const ConvolutionTask& task, const T* bias);

}  // namespace rt::cpu::RT_LEVEL
