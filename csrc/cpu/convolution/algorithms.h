// The ways to run a convolution. `bias` is null or has one value per output channel, and is added
// before the epilogue.
#pragma once

#include "cpu/fusion/epilogue.h"

namespace rt::cpu::RT_ISA {

// The filters, in place, times the image's patches, packed on the fly.
template <class T>
void convolve_as_matmul(const ConvolutionTask& task, const T* bias, const Epilogue& epilogue);

// Without packing, which a group of few filters would not pay back. The output is contiguous.
template <class T>
void convolve_directly(const ConvolutionTask& task, const T* bias, const Epilogue& epilogue);

// One filter per channel, on a channels-last input of T and a channels-last output.
template <class T>
void convolve_depthwise_channels_last(const ConvolutionTask& task, const T* bias,
                                      const Epilogue& epilogue);

// One filter per channel, on a contiguous input and output. `bias` can be read in whole vectors.
template <class T>
void convolve_depthwise_planar(const ConvolutionTask& task, const T* bias,
                               const Epilogue& epilogue);

// All images are channels-last, and the epilogue's own bias is not read.
void convolve_by_winograd(const PackedConvolutionTask& task, const float* bias);

}  // namespace rt::cpu::RT_ISA
