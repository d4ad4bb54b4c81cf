// The ways to a convolution's gradients, and what they share.
#pragma once

#include "common/image_gradient_tasks.h"
#include "cpu/kernels/tile.h"

namespace rt::cpu::RT_ISA {

// In these three, the spatial dimensions of each tensor can be viewed as one.
void input_gradient(const ConvolutionBackwardTask& task);
void weight_gradient(const ConvolutionBackwardTask& task);
// Both at once, for one filter on each channel.
void depthwise_gradients(const ConvolutionBackwardTask& task);

inline AxisTriple extents_of(const Tensor& images) {
  return {images.size(2), images.size(3), images.size(4)};
}

inline int64_t positions_in(const Tensor& images) { return images.shape().slice(2, 5).product(); }

// [batch, channels, positions]
inline std::optional<Tensor> try_flattened(const Tensor& images) {
  return images.try_view({images.size(0), images.size(1), positions_in(images)});
}

// An image of such a tensor, with a row for each position and a column for each channel.
inline Tile pixels_of(const Tensor& flattened, int64_t image) {
  return Tile::of(flattened, image * flattened.stride(0), flattened.stride(2), flattened.stride(1));
}

// Calls `body(pixels, done, count)` for each image's piece of some positions of the whole batch.
template <class Body>
void for_each_image(const Tensor& flattened, int64_t first, int64_t total, const Body& body) {
  const int64_t positions = flattened.size(2);
  for (int64_t done = 0; done < total;) {
    const int64_t at = (first + done) % positions, count = std::min(total - done, positions - at);
    body(pixels_of(flattened, (first + done) / positions).at(at, 0), done, count);
    done += count;
  }
}

// Calls `body(z, y, x)` in row-major order.
template <class Body>
void for_each_point(const AxisTriple& extents, const Body& body) {
  for (int64_t z = 0; z < extents[0]; ++z) {
    for (int64_t y = 0; y < extents[1]; ++y) {
      for (int64_t x = 0; x < extents[2]; ++x) body(z, y, x);
    }
  }
}

// The images with zeros around them, so that patches have no bounds to check.
Tensor with_margins(const Tensor& images, const AxisTriple& before, const AxisTriple& after);

}  // namespace rt::cpu::RT_ISA
