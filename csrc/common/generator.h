// A source of random numbers that belongs to the host program, and that others draw from too.
#pragma once

#include <cstdint>
#include <mutex>

namespace rt {

// The state of a 32-bit Mersenne Twister, laid out as torch's is.
struct Twister {
  static constexpr int kWords = 624;

  int left;  // One more than the words not yet drawn.
  bool seeded;
  uint32_t next;
  uint32_t words[kWords];
};

struct Generator {
  std::mutex* mutex;  // Guards the twister.
  Twister* twister;
};

}  // namespace rt
