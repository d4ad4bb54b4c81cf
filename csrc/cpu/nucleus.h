// Where top-p sampling cuts a distribution, found without sorting it.
#pragma once

#include <optional>
#include <span>

namespace rt::cpu {

// The least probability that stays when the smallest are dropped for as long as their sum is at
// most `dropped`. Nothing if fewer than `fewest` would stay, or if rounding or the order of ties
// could decide which do: then only the caller's own sort and sum give the caller's result.
std::optional<float> least_in_nucleus(std::span<const float> probabilities, double dropped,
                                      size_t fewest);

}  // namespace rt::cpu
