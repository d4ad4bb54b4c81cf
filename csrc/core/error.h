#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace rt {

// A call that did not run. No output has been changed, so the caller may hand it to torch.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The call is wrong.
struct InvalidArgument : Error {
  using Error::Error;
};

// The call may be right, but it is beyond the kernels.
struct Unsupported : Error {
  using Error::Error;
};

// The call is right, and the kernels were not made for its sizes or for this processor.
struct TorchIsFaster : Error {
  using Error::Error;
};

struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Why torch must take a call, when that is known without running it. Null if it need not.
using FallbackReason = const char*;

template <class... Parts>
std::string message(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw InvalidArgument(message(parts...));
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void unsupported(const Parts&... parts) {
  throw Unsupported(message(parts...));
}

inline void require(bool condition, const char* otherwise) {
  if (!condition) [[unlikely]] {
    fail(otherwise);
  }
}

inline void require_supported(bool condition, const char* otherwise) {
  if (!condition) [[unlikely]] {
    unsupported(otherwise);
  }
}

inline void require_worthwhile(bool condition, const char* otherwise) {
  if (!condition) [[unlikely]] {
    throw TorchIsFaster(otherwise);
  }
}

}  // namespace rt
