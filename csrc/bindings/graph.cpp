// Runs a graph for Python: one call, which holds the GIL only for the steps that torch takes. On a
// discrete device it holds it throughout, since steps only allocate in torch and join a queue.
#include "bindings/graph.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <unordered_map>

#include "bindings/arguments.h"
#include "bindings/devices.h"
#include "bindings/graph_memory.h"
#include "bindings/growing.h"
#include "bindings/native_call.h"
#include "bindings/signals.h"
#include "bindings/step_log.h"
#include "graph/executor.h"
#include "graph/overloads.h"

namespace rt::bindings {
namespace {

using graph::Slot;

struct PythonPlan {
  graph::Plan plan;
  nb::object steps;            // The literals' text points into these.
  std::vector<bool> may_grow;  // For each input, whether it can stay in its reserve.
  bool appends;
};

// By the tuples that they came from, each of which belongs to one overload.
using Literals = std::unordered_map<PyObject*, std::shared_ptr<const std::vector<ops::Value>>>;

// `given` is one of the Steps that Python lowers a graph to.
graph::Step to_step(nb::handle given, Literals& known) {
  graph::Step step;
  step.reads = nb::cast<std::vector<int>>(given.attr("reads"));
  const auto overload = nb::cast<std::optional<size_t>>(given.attr("overload"));
  if (!overload) return step;

  const ops::Op& op = *graph::all_overloads().at(*overload);
  const nb::tuple literals = nb::cast<nb::tuple>(given.attr("literals"));
  require(literals.size() == op.signature.parameters.size(), "a step lacks arguments");
  auto& values = known[literals.ptr()];
  if (!values) {
    Arguments arguments;
    std::ranges::copy(items_of(literals.ptr()), arguments.objects);
    ops::Call call;
    if (Converter(op, false).convert(arguments, call)) return step;
    values = std::make_shared<std::vector<ops::Value>>(call.values, call.values + call.count);
  }

  step.op = &op;
  step.literals = values;
  for (const auto& [parameter, item, slot] :
       nb::cast<std::vector<std::tuple<int, int, int>>>(given.attr("bindings"))) {
    step.bindings.push_back({parameter, item, slot});
  }
  step.destination = nb::cast<int>(given.attr("destination"));
  step.in_place = nb::cast<bool>(given.attr("in_place"));
  step.donated = nb::cast<int>(given.attr("donated"));
  if (nb::cast<bool>(given.attr("channels_last"))) {
    step.donated_format = ops::MemoryFormat::ChannelsLast;
  }
  return step;
}

// A tensor of torch's on the memory of `base`, which starts at `start`.
nb::object view_within(nb::handle base, const std::byte* start, const Tensor& view) {
  const int64_t offset = nb::cast<int64_t>(base.attr("storage_offset")()) +
                         (view.bytes() - start) / size_of(view.dtype());
  // Detached, because a graph runs only where no gradient is needed.
  nb::object result =
      base.attr("as_strided")(to_tuple(view.shape()), to_tuple(view.strides()), offset)
          .attr("detach")();
  wrap(result.ptr(), torch.remote_type);
  return result;
}

class Run final : public graph::Host {
 public:
  Run(const PythonPlan& plan, nb::handle call_torch, nb::handle report_steps)
      : plan_(plan.plan),
        may_grow_(plan.may_grow),
        appends_(plan.appends),
        device_(*plan_.device),
        call_torch_(call_torch),
        log_(report_steps),
        slots_(plan_.slot_count) {}

  nb::list run(const nb::tuple& inputs) {
    require(std::ssize(items_of(inputs.ptr())) == plan_.input_count, "wrong number of inputs");
    const auto dtype =
        std::ranges::find(torch.dtypes, call_without_arguments(torch.default_dtype).ptr());
    const DType default_float = DType(dtype - torch.dtypes);
    {
      const DisableTorchFunction off;
      prefetch_tensors(items_of(inputs.ptr()));
      for (int slot : plan_.used_inputs) {
        // The caller's tuple keeps it alive.
        PyObject* const input = PyTuple_GET_ITEM(inputs.ptr(), slot);
        if (is_growing(input) && may_grow_[slot]) {
          slots_[slot] = {rows_of(input), {std::shared_ptr<void>(), input}};
          continue;
        }
        if (is_growing(input)) settle(input);
        fill(slots_[slot], {std::shared_ptr<void>(), input});
      }
    }
    std::optional<DisableTorchFunction> for_torchs_steps;
    if (is_discrete_) for_torchs_steps.emplace();
    std::exception_ptr failure;
    leave_python();
    try {
      graph::execute(plan_, slots_, default_float, *this);
    } catch (...) {
      failure = std::current_exception();
    }
    if (thread_) enter_python();
    if (failure) std::rethrow_exception(failure);
    log_.flush();
    return to_objects(plan_.outputs, appends_);
  }

  Slot run(int step, std::span<Slot>) override {
    enter_python();
    log_.flush();
    Slot slot;
    {
      // Torch's attention reads a discrete device's cache where it lies.
      const nb::object arguments =
          nb::make_tuple(step, to_objects(plan_.steps[step].reads, appends_ && !is_discrete_));
      const nb::object result = call(call_torch_, arguments.ptr());
      const DisableTorchFunction off;
      fill(slot, hold(result));
    }
    leave_python();
    return slot;
  }

  bool watches_steps() const override { return is_discrete_ || log_.is_wanted(); }

  void begin_step(int step) override {
    if (is_discrete_) {
      dropped_.clear();
      memory_.begin_step();
    }
    if (log_.is_wanted()) log_.begin(plan_.steps[step]);
  }

  void end_step(int step, bool launched) override {
    if (is_discrete_) {
      memory_.end_step(slots_[plan_.steps[step].result]);
      if (launched && log_.is_timing()) device_.synchronize();
    }
    log_.end(step, launched);
  }

  bool wants_pause() override { return reports_each_step_ || signal_timer_.is_due(); }

  // The launch stays open, or simulated times would depend on the host's speed.
  void pause() override {
    take_gil();
    log_.flush();
    handle_signals();
    release_gil();
  }

 private:
  void leave_python() {
    release_gil();
    launch_.emplace(device_);
  }

  void enter_python() {
    launch_.reset();
    take_gil();
    dropped_.clear();
  }

  void release_gil() {
    if (!is_discrete_) thread_ = PyEval_SaveThread();
  }

  void take_gil() {
    if (thread_) park_if_ended([&] { PyEval_RestoreThread(std::exchange(thread_, nullptr)); });
  }

  // Slots are released without the GIL, so their objects wait until it is held again.
  std::shared_ptr<void> hold(nb::object object) {
    return {object.release().ptr(),
            [this](PyObject* dropped) { dropped_.push_back(nb::steal(dropped)); }};
  }

  void fill(Slot& slot, std::shared_ptr<void> held) {
    const nb::handle object(static_cast<PyObject*>(held.get()));
    slot.object = std::move(held);
    int overflow = 0;
    if (PyLong_CheckExact(object.ptr())) {
      slot.value = Scalar(int64_t(PyLong_AsLongLongAndOverflow(object.ptr(), &overflow)));
      slot.opaque = overflow;
    } else if (PyFloat_CheckExact(object.ptr())) {
      slot.value = Scalar(PyFloat_AS_DOUBLE(object.ptr()));
    } else {
      Tensor& tensor = slot.value.emplace<Tensor>();
      slot.opaque = !is_tensor(object.ptr()) || borrow_tensor(object.ptr(), tensor, is_discrete_) ||
                    !place(tensor);
    }
  }

  // A mapped device reads the host's tensors through one transfer each.
  bool place(Tensor& tensor) {
    if (&tensor.device() == &device_) return true;
    if (tensor.device().memory() != MemoryKind::Host || device_.memory() != MemoryKind::Mapped) {
      return false;
    }
    device_.record_transfer(Transfer::ToDevice, tensor.distinct_bytes());
    tensor = tensor.seen_by(device_);
    return true;
  }

  nb::list to_objects(const std::vector<int>& indices, bool may_grow) {
    const DisableTorchFunction off;
    nb::list objects;
    for (int index : indices) {
      Slot& slot = slots_[index];
      if (is_discrete_) StepMemory::expose(slot);
      if (slot.object && !slot.is_view) {
        objects.append(nb::handle(static_cast<PyObject*>(slot.object.get())));
      } else {
        objects.append(make_object(slot, may_grow));
      }
    }
    return objects;
  }

  nb::object make_object(const Slot& slot, bool may_grow) const {
    if (const Scalar* number = std::get_if<Scalar>(&slot.value)) return to_number(*number);
    if (const Tensor* tensor = std::get_if<Tensor>(&slot.value))
      return make_tensor(slot, *tensor, may_grow);
    nb::list pieces;
    for (const Tensor& piece : std::get<std::vector<Tensor>>(slot.value)) {
      pieces.append(make_tensor(slot, piece, may_grow));
    }
    return nb::tuple(pieces);
  }

  // A view gets all of its base's storage, as in torch.
  nb::object make_tensor(const Slot& slot, const Tensor& tensor, bool may_grow) const {
    if (nb::object growing = may_grow ? as_growing(tensor) : nb::object()) return growing;
    if (is_discrete_ && tensor.numel() == 0) {
      return empty_in_torch(device_, tensor.shape(), tensor.strides(), tensor.dtype());
    }
    if (is_discrete_ && tensor.buffer()) return to_python(tensor);  // It lies in a reserve.
    if (tensor.numel() == 0 && !tensor.buffer()) {
      return to_python(Tensor::empty(tensor.device(), tensor.shape(), tensor.dtype()));
    }
    if (!tensor.buffer()) {
      const nb::handle base(static_cast<PyObject*>(slot.object.get()));
      const auto start = nb::cast<uintptr_t>(base.attr("data_ptr")());
      return view_within(base, reinterpret_cast<const std::byte*>(start), tensor);
    }
    const auto span = [](const Tensor& x) { return span_of(x.shape(), x.strides()); };
    if (!slot.whole || tensor.numel() == 0 || span(tensor) == span(*slot.whole)) {
      return to_python(tensor);
    }
    return view_within(to_python(*slot.whole), slot.whole->bytes(), tensor);
  }

  const graph::Plan& plan_;
  const std::vector<bool>& may_grow_;
  const bool appends_;
  Device& device_;
  const bool is_discrete_ = device_.memory() == MemoryKind::Discrete;
  const nb::handle call_torch_;
  StepLog log_;
  // Only Python reads a simulated device's clock.
  const bool reports_each_step_ = log_.is_timing() && device_.memory() == MemoryKind::Mapped;
  PyThreadState* thread_ = nullptr;  // Set while the GIL is released.
  std::optional<SingleLaunch> launch_;
  SignalTimer signal_timer_;
  std::vector<nb::object> dropped_;
  StepMemory memory_;
  std::vector<Slot> slots_;  // After those two, which it fills as it is destroyed.
};

}  // namespace

void define_graph(nb::module_& module) {
  nb::class_<PythonPlan>(module, "Plan")
      .def("__init__",
           [](PythonPlan* self, const std::string& device, int input_count, nb::tuple steps,
              std::vector<int> outputs, const std::vector<int>& growing) {
             graph::Plan plan{&device_named(device), input_count, {}, std::move(outputs)};
             Literals known;
             for (nb::handle step : steps) plan.steps.push_back(to_step(step, known));
             graph::prepare(plan);
             std::vector<bool> may_grow(input_count);
             for (int slot : growing) may_grow.at(slot) = true;
             new (self) PythonPlan{std::move(plan), steps, std::move(may_grow), !growing.empty()};
           })
      .def(
          "run",
          [](const PythonPlan& plan, nb::tuple inputs, nb::callable call_torch,
             nb::handle report_steps) { return Run(plan, call_torch, report_steps).run(inputs); },
          nb::arg(), nb::arg(), nb::arg().none());
  module.def("active_mode", []() -> std::optional<std::string> {
    const FallbackReason reason = active_mode();
    return reason ? std::optional<std::string>(reason) : std::nullopt;
  });
}

}  // namespace rt::bindings
