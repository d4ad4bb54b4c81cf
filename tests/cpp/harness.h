// TEST(name) { ... } defines a test, which ends at its first failed CHECK.
// `backend_tests WORD` runs the tests whose names contain WORD.
#pragma once

#include <functional>
#include <string>

#include "core/error.h"

namespace rt::testing {

// Not a std::exception, so that CHECK_THROWS cannot mistake it for the one it expects.
struct Failure {
  std::string reason;
};

bool add_test(const char* name, void (*body)());
void check(bool passed, const char* claim, const char* file, int line);

template <class Exception>
bool throws(const std::function<void()>& action, const char* text) {
  try {
    action();
  } catch (const Exception& error) {
    return std::string(error.what()).find(text) != std::string::npos;
  }
  return false;
}

}  // namespace rt::testing

#define TEST(name)                                                           \
  void name();                                                               \
  [[maybe_unused]] const bool name##_added = testing::add_test(#name, name); \
  void name()

#define CHECK(...) testing::check(bool(__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)

// The statement throws an Exception whose message contains `text`.
#define CHECK_THROWS(Exception, text, ...)                                       \
  testing::check(testing::throws<Exception>([&] { (void)(__VA_ARGS__); }, text), \
                 #__VA_ARGS__ " throws " #Exception ": " text, __FILE__, __LINE__)
