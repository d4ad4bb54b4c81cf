// The ways to run a convolution of volumes. `bias` is as in algorithms.h.
#pragma once

#include "common/image_tasks.h"
#include "cpu/convolution/algorithms.h"

namespace rt::cpu::RT_ISA {

// Dense volumes as images whose lines are those of all their slices.
inline Tensor as_lines(const Tensor& volumes) {
  const Dims& shape = volumes.shape();
  return volumes.view({shape[0], shape[1], shape[2] * shape[3], shape[4]});
}

// Applies an epilogue to all of some images, on all threads. `residual` stands in for its own.
void finish_images(Epilogue epilogue, const Tensor& out, const Tensor& residual);

// From patches, as a matmul or directly. It takes every task.
template <class T>
void convolve_volume_patches(const VolumeConvolutionTask& task, const T* bias);

// Returns false, and does nothing, unless Winograd's method suits the task and is cheaper. Here
// the output and the residual may have any strides in which a slice's lines follow one another.
bool convolve_volume_by_winograd(const VolumeConvolutionTask& task, const float* bias);

// The same for images, as the slices of one volume.
bool convolve_images_by_winograd(const ConvolutionTask& task, const float* bias, Epilogue epilogue);

}  // namespace rt::cpu::RT_ISA
