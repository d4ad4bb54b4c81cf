#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace rt {

// Arguments that are invalid, or valid but beyond what a kernel can do. No output has been
// changed when it is thrown, so the caller may hand the same call to torch.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class... Parts>
std::string message(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Error(message(parts...));
}

inline void require(bool condition, const char* otherwise) {
  if (!condition) [[unlikely]] {
    fail(otherwise);
  }
}

}  // namespace rt
