// All that a captured graph assumes of a call's sources, as bytes to look it up by.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "bindings/devices.h"
#include "bindings/exchange.h"
#include "bindings/graph.h"
#include "bindings/streams.h"

namespace rt::bindings {
namespace {

class ReplayKey {
 public:
  // Each is a list of positions. The sources that are written are among those that stay in place.
  ReplayKey(const std::string& device, std::vector<int> copied, std::vector<int> in_place,
            std::vector<int> written)
      : device_(device_named(device)),
        copied_(std::move(copied)),
        in_place_(std::move(in_place)),
        written_(std::move(written)) {}

  // Bytes, or text that says why no capture can serve the call.
  nb::object operator()(const nb::tuple& sources) const {
    const DisableTorchFunction off;
    notice_streams();  // No step of a replay will.
    const std::span objects = items_of(sources.ptr());
    prefetch_tensors(objects);
    std::vector<int64_t> words;
    std::vector<Range> ranges(objects.size());
    for (const bool is_copied : {true, false}) {
      for (int at : is_copied ? copied_ : in_place_) {
        Range& range = ranges.at(at);
        if (const FallbackReason reason = describe(objects[at], is_copied, words, range)) {
          return nb::str(reason);
        }
      }
    }
    for (int written : written_) {
      const Range a = ranges.at(written);
      const auto overlaps = [&](int at) {
        return a.start < ranges[at].end && ranges[at].start < a.end;
      };
      if (std::ranges::any_of(copied_, overlaps))
        return nb::str("an input lies in memory that the graph writes");
    }
    return nb::bytes(words.data(), words.size() * sizeof(int64_t));
  }

 private:
  struct Range {
    const std::byte *start = nullptr, *end = nullptr;
  };
  enum Kind { kInt = -1, kFloat = -2 };  // A tensor's is its dtype.

  FallbackReason describe(PyObject* object, bool is_copied, std::vector<int64_t>& words,
                          Range& range) const {
    if (PyLong_CheckExact(object)) {
      int overflow = 0;
      words.insert(words.end(), {kInt, PyLong_AsLongLongAndOverflow(object, &overflow)});
      return overflow ? "an integer needs more than 64 bits" : nullptr;
    }
    if (PyFloat_CheckExact(object)) {
      words.insert(words.end(), {kFloat, std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(object))});
      return nullptr;
    }
    if (!is_tensor(object)) return "an operand is neither a tensor nor a number";
    Tensor tensor;
    if (const FallbackReason reason = borrow_tensor(object, tensor, true)) return reason;
    if (&tensor.device() != &device_) return "an operand is on another device";
    words.insert(words.end(), {int64_t(tensor.dtype()), tensor.rank()});
    for (int dim = 0; dim < tensor.rank(); ++dim) {
      // The last token of a growing text has another stride in each call, which nothing reads.
      const int64_t size = tensor.shape()[dim];
      words.insert(words.end(), {size, size == 1 ? 0 : tensor.strides()[dim]});
    }
    if (!is_copied) words.push_back(reinterpret_cast<intptr_t>(tensor.bytes()));
    const int64_t bytes = span_of(tensor.shape(), tensor.strides()) * size_of(tensor.dtype());
    range = {tensor.bytes(), tensor.bytes() + bytes};
    return nullptr;
  }

  const Device& device_;
  const std::vector<int> copied_, in_place_, written_;
};

}  // namespace

void define_graph_keys(nb::module_& module) {
  nb::class_<ReplayKey>(module, "ReplayKey")
      .def(nb::init<const std::string&, std::vector<int>, std::vector<int>, std::vector<int>>())
      .def("__call__", &ReplayKey::operator());
}

}  // namespace rt::bindings
