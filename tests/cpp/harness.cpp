#include "harness.h"

#include <iostream>
#include <vector>

#include "tensors.h"

namespace rt::testing {
namespace {

struct Test {
  std::string name;
  void (*body)();
};

std::vector<Test>& all_tests() {
  static std::vector<Test> tests;
  return tests;
}

bool passes(const Test& test) {
  std::cout << test.name << " ... " << std::flush;  // Names the test if a sanitizer aborts it.
  restart_random_numbers();
  try {
    test.body();
    std::cout << "ok\n";
    return true;
  } catch (const Failure& failure) {
    std::cout << "FAILED\n  " << failure.reason << '\n';
  } catch (const std::exception& error) {
    std::cout << "FAILED\n  unexpected exception: " << error.what() << '\n';
  }
  return false;
}

}  // namespace

bool add_test(const char* name, void (*body)()) {
  all_tests().push_back({name, body});
  return true;
}

void check(bool passed, const char* claim, const char* file, int line) {
  if (!passed) throw Failure{message(file, ':', line, ": not true: ", claim)};
}

}  // namespace rt::testing

int main(int argc, char** argv) {
  int passed = 0, failed = 0;
  for (const auto& test : rt::testing::all_tests()) {
    if (argc > 1 && test.name.find(argv[1]) == std::string::npos) continue;
    ++(rt::testing::passes(test) ? passed : failed);
  }
  std::cout << passed << " passed, " << failed << " failed" << std::endl;
  return failed > 0 || passed == 0;
}
