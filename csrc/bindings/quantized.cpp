// Quantized weights, as Python sees them.
#include "bindings/quantized.h"

#include "common/quantized.h"

namespace rt::bindings {

void define_quantized(nb::module_& module) {
  module.def("quantized_formats", [] {
    constexpr const char* kOffsets[] = {"none", "added", "zero_points"};
    nb::list rows;
    for (const quantized::Format& format : quantized::kFormats) {
      rows.append(nb::make_tuple(format.name, format.bits, name_of(format.factors),
                                 kOffsets[static_cast<int>(format.offsets)]));
    }
    return rows;
  });
}

}  // namespace rt::bindings
