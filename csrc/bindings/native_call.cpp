#include "bindings/native_call.h"

#include "bindings/arguments.h"
#include "bindings/torch_allocations.h"
#include "bindings/torch_profiler.h"

namespace rt::bindings {
namespace {

// On fewer, letting go of the GIL costs more than the kernel takes.
constexpr int64_t kFewElements = 256;

// These modes act inside torch's dispatcher, which a native call never reaches.
FallbackReason ask_for_dispatcher_mode() {
  if (ask(torch.dispatch_mode_count) || ask(torch.pre_dispatch_active))
    return "a TorchDispatchMode is active";
  if (ask(torch.autocast_enabled)) return "autocast is on";
  if (ask(torch.jit_tracing)) return "torch.jit is tracing";
  return ask(torch.functorch_active) ? "a torch.func transform is active" : nullptr;
}

// Asking takes as long as a small kernel. But each of those modes changes the thread's dispatch
// keys, so keys that were once found harmless need no second look.
FallbackReason dispatcher_mode() {
  using Keys = std::array<uint64_t, 2>;
  struct Memory {
    const Keys* current = static_cast<const Keys*>(torch.find_thread_dispatch_keys());
    std::optional<Keys> harmless;
  };
  thread_local Memory memory;
  if (memory.current && *memory.current == memory.harmless) return nullptr;
  const FallbackReason reason = ask_for_dispatcher_mode();
  if (memory.current && !reason) memory.harmless = *memory.current;
  return reason;
}

ops::Result run_without_gil(const ops::Op& op, const ops::Call& call) {
  PyThreadState* const thread = PyEval_SaveThread();
  std::exception_ptr failure;
  ops::Result result;
  try {
    result = op.run(call);
  } catch (...) {
    failure = std::current_exception();
  }
  park_if_ended([&] { PyEval_RestoreThread(thread); });
  if (failure) std::rethrow_exception(failure);
  return result;
}

nb::object to_python(const Route& route, const ops::Result& result,
                     const std::optional<TorchAllocations>& allocations) {
  const auto convert = [&](const Tensor& tensor) {
    return allocations ? allocations->to_python(tensor) : bindings::to_python(tensor);
  };
  if (const Scalar* truth = std::get_if<Scalar>(&result.value)) return nb::bool_(truth->as<bool>());
  if (const auto* tensors = std::get_if<std::vector<Tensor>>(&result.value)) {
    nb::list items;
    for (const Tensor& tensor : *tensors) items.append(convert(tensor));
    return nb::tuple(items);
  }
  nb::object values = convert(std::get<Tensor>(result.value));
  if (!result.indices.defined()) return values;
  return route.result_type(nb::make_tuple(values, convert(result.indices)));
}

FallbackReason run(const Route& route, const ops::Op& op, const Arguments& arguments,
                   Attempt& attempt) {
  if (const FallbackReason reason = active_mode()) return reason;
  ops::Call call;
  Converter converter(op, torch.grad_enabled() && (route.differentiable || arguments.destination));
  if (const FallbackReason reason = converter.convert(arguments, call)) return reason;
  Placement& placement = converter.placement;
  attempt.mixes_discrete_and_host = placement.any_discrete() && converter.any_array_on_host;
  // First, so that torch also differentiates what it computes there.
  if (const FallbackReason reason =
          placement.any_discrete() ? placement.place(op, call) : nullptr) {
    return reason;
  }
  PyObject* const destination = arguments.destination;
  if (converter.needs_gradient) {
    attempt.needs_gradient = !destination || arguments.in_place;
    return "a gradient is needed";
  }
  if (destination && ask(torch.is_inference, destination) && !ask(torch.inference_mode_enabled)) {
    return "an inference tensor is written outside inference mode";
  }

  std::optional<SingleLaunch> single_launch;
  std::optional<TorchAllocations> allocations;
  if (placement.any_discrete()) {
    allocations.emplace();
  } else if (!placement.on_host()) {
    if (converter.asks_for_host) return "the result is asked for on the host";
    if (const FallbackReason reason = placement.place(op, call)) return reason;
    single_launch.emplace(placement.device());
  }

  ops::Result result;
  try {
    std::unique_ptr<TorchEventWithInputs> event;
    if (torch_is_profiling()) [[unlikely]]
      event = std::make_unique<TorchEventWithInputs>(op.name, arguments.objects);
    result =
        converter.elements < kFewElements || allocations ? op.run(call) : run_without_gil(op, call);
  } catch (const Error& error) {
    attempt.is_invalid = !destination && dynamic_cast<const InvalidArgument*>(&error);
    return (attempt.message = error.what()).c_str();
  }
  attempt.launched = !std::holds_alternative<std::monostate>(result.value);
  if (attempt.launched && single_launch) placement.record_transfers();
  if (!attempt.launched) {
    attempt.result = nb::borrow(arguments.objects[0]);
  } else if (destination) {
    checked(
        PyObject_CallOneArg(torch.increment_versions, checked(PyTuple_Pack(1, destination)).ptr()));
    attempt.result = nb::borrow(destination);
  } else {
    attempt.result = to_python(route, result, allocations);
  }
  return nullptr;
}

}  // namespace

FallbackReason active_mode() {
  if (const FallbackReason reason = dispatcher_mode()) return reason;
  PyObject* level = PyDict_GetItemWithError(torch.forward_ad_state, torch.forward_ad_level_name);
  const bool is_on = level && PyLong_AsLong(level) >= 0 && !ask(torch.forward_ad_is_ignored);
  return is_on ? "forward-mode AD is on" : nullptr;
}

void try_native(const Route& route, PyObject* args, PyObject* kwargs, Attempt& attempt) {
  attempt.reason = "no kernel for these arguments";
  for (const Overload& overload : route.overloads) {
    Arguments arguments;
    if (!match(route, overload, args, kwargs, arguments)) continue;
    attempt.reason = run(route, *overload.op, arguments, attempt);
    return;
  }
}

}  // namespace rt::bindings
