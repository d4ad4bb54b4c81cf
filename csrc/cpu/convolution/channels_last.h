// Convolution of float32 images, with vectors that run along the channels.
#pragma once

#include "cpu/convolution/algorithms.h"

namespace rt::cpu::RT_ISA {

bool is_channels_last(const Tensor& images);
Tensor as_channels_last(const Tensor& images);

// With filters that were packed beforehand, and not for Winograd's method. The output and the
// residual are channels-last, and the epilogue's own bias is not read.
void convolve_packed_patches(const PackedConvolutionTask& task, const float* bias);

// With filters as torch keeps them, and the task's own bias or else the epilogue's. Returns false,
// and does nothing, unless the task suits it.
bool convolve_channels_last(const ConvolutionTask& task, const Epilogue& epilogue);

}  // namespace rt::cpu::RT_ISA
