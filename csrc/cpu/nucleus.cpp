#include "cpu/nucleus.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

#include "cpu/scratch.h"

namespace rt::cpu {
namespace {

// Relative. Well above what a float32 softmax changes when its terms come in another order.
constexpr double kMargin = 1e-5;

// Sixteen for each power of two, up to a probability of 1.
constexpr size_t bucket_of(float probability) { return std::bit_cast<uint32_t>(probability) >> 19; }
constexpr size_t kBuckets = bucket_of(1) + 1;

double sum_of(std::span<const float> values) {
  constexpr size_t kChains = 8;
  double sums[kChains] = {}, sum = 0;
  for (; values.size() >= kChains; values = values.subspan(kChains)) {
    for (size_t i = 0; i < kChains; ++i) sums[i] += values[i];
  }
  for (const double part : sums) sum += part;
  for (const float value : values) sum += value;
  return sum;
}

}  // namespace

std::optional<float> least_in_nucleus(std::span<const float> probabilities, double dropped,
                                      size_t fewest) {
  double below = sum_of(probabilities);
  if (!(dropped > 0 && std::abs(below - 1) < kMargin)) return {};

  // Most are so small that all such together are dropped. Only their sum matters.
  const float negligible = dropped / 2 / probabilities.size();
  const Scratch<float> memory(probabilities.size());
  size_t count = 0;
  for (const float probability : probabilities) {
    memory[count] = probability;
    count += probability > negligible;
  }
  const std::span<const float> candidates(memory.data(), count);
  below -= sum_of(candidates);

  double masses[kBuckets] = {};
  for (const float each : candidates) masses[std::min(bucket_of(each), kBuckets - 1)] += each;
  size_t bucket = bucket_of(negligible);
  for (; bucket < kBuckets && below + masses[bucket] <= dropped; ++bucket) below += masses[bucket];
  std::vector<float> near;
  size_t kept = 0;
  for (const float each : candidates) {
    if (bucket_of(each) == bucket) near.push_back(each);
    kept += bucket_of(each) >= bucket;
  }
  std::ranges::sort(near);
  auto least = near.begin();
  for (; least != near.end() && below + *least <= dropped; --kept) below += *least++;
  if (least == near.end() || kept < fewest) return {};

  const auto is_close_or_above = [bar = float(*least * (1 - kMargin))](float x) {
    return x >= bar;
  };
  const bool is_clear = std::min(dropped - below, below + *least - dropped) > kMargin * dropped &&
                        size_t(std::ranges::count_if(candidates, is_close_or_above)) == kept;
  return is_clear ? std::optional(*least) : std::nullopt;
}

}  // namespace rt::cpu
