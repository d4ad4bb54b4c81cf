#include "bindings/growing.h"

#include "bindings/graph_memory.h"
#include "bindings/shortcuts.h"
#include "common/copy_of.h"
#include "graph/reserve.h"

namespace rt::bindings {
namespace {

using graph::Reserve;

PyObject* settle_in_python;

// A copy for the tensor to move to, or None if it can keep the memory that it has.
nb::object leave_reserve(nb::handle growing) {
  require(is_growing(growing.ptr()), "it is not a growing tensor");
  const Tensor rows = rows_of(growing.ptr());
  const std::shared_ptr<Reserve> reserve = Reserve::holding(rows);
  if (!reserve || reserve->give_up_to(rows)) return nb::none();
  std::optional<TorchAllocations> in_torch;
  if (rows.device().memory() == MemoryKind::Discrete) in_torch.emplace();
  const Tensor copy = copy_of(rows, contiguous_strides(rows.shape()), rows.dtype());
  return in_torch ? in_torch->to_python(copy) : to_python(copy);
}

}  // namespace

PyTypeObject* growing_type = nullptr;

nb::object as_growing(const Tensor& tensor) {
  if (tensor.numel() == 0 || !tensor.buffer() || !Reserve::holding(tensor)) return {};
  return to_python(tensor, growing_type);
}

Tensor rows_of(PyObject* growing) {
  dlpack::Tensor exported;
  Tensor rows;
  require(export_from_torch(growing, exported) && !borrow_exported(growing, exported, rows),
          "a growing tensor has lost its memory");
  return Tensor(rows).sharing(Reserve::holding(rows));
}

void settle(PyObject* growing) {
  call(settle_in_python, nb::make_tuple(nb::handle(growing)).ptr());
}

void define_growing(nb::module_& module) {
  Reserve::allocate_discrete = allocate_in_torch;
  module.def("leave_reserve", leave_reserve);
  module.def("set_growing_type", [](nb::type_object type, nb::callable settle) {
    growing_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());
    growing_type->tp_getattr = get_attribute_by_text;
    settle_in_python = settle.release().ptr();
  });
}

}  // namespace rt::bindings
