#pragma once

#include <cmath>

#include "cpu/kernels/kernels.h"

namespace rt::cpu::RT_ISA {

// The statistics of some elements, which can be merged with those of others.
struct Moments {
  double count = 0, mean = 0, squared_deviations = 0;

  void merge(const Moments& other) {
    const double distance = other.mean - mean, share = other.count / (count + other.count);
    squared_deviations += other.squared_deviations + distance * count * share * distance;
    mean += distance * share;
    count += other.count;
  }

  // What a norm multiplies by.
  double scale(double epsilon) const { return 1 / std::sqrt(squared_deviations / count + epsilon); }
};

// The NormTask of [images, positions, groups, channels].
void normalize_channels_last(const NormTask& task);

}  // namespace rt::cpu::RT_ISA
