#include "graph/reserve.h"

#include <pthread.h>

#include <map>

#include "common/kernels.h"
#include "core/registry.h"

namespace rt::graph {
namespace {

// Never destroyed: torch may free a tensor after the program's own statics have gone.
struct Registry {
  std::mutex mutex;
  std::map<const std::byte*, Reserve*, std::greater<>> by_address;
};

Registry& registry() {
  static Registry* const only = [] {
    constexpr auto unlock = [] { registry().mutex.unlock(); };
    pthread_atfork([] { registry().mutex.lock(); }, unlock, unlock);
    return new Registry;
  }();
  return *only;
}

void forget(const Reserve& reserve) {
  const std::lock_guard lock(registry().mutex);
  registry().by_address.erase(reserve.data());
}

// Whether the last result was appended to, or was put to another use, as in a beam search. Spare
// rows cost that other use a copy, and a program with no cache should never meet them.
std::atomic<bool> results_grow = false;

// A short cache doubles, and a long one grows by a quarter.
int64_t spare_rows(int64_t rows) { return std::max(std::min<int64_t>(rows, 128), rows / 4); }

bool is_foreign(const Device& device) {
  return device.memory() == MemoryKind::Discrete && Reserve::allocate_discrete;
}

size_t bytes_of(const Dims& shape, DType dtype) {
  return span_of(shape, contiguous_strides(shape)) * size_of(dtype);
}

}  // namespace

Reserve::Reserve(Device& device, const Dims& capacity, DType dtype, int dim, int64_t used)
    : Buffer((is_foreign(device) ? host_device() : device).allocator(),
             is_foreign(device) ? 0 : bytes_of(capacity, dtype)),
      bytes_(bytes_of(capacity, dtype)),
      foreign_(is_foreign(device) ? allocate_discrete(device, bytes_) : nullptr),
      capacity_(capacity),
      dtype_(dtype),
      dim_(dim),
      has_spare_(used < capacity[dim]),
      used_(used) {
  const std::lock_guard lock(registry().mutex);
  registry().by_address[data()] = this;
}

Reserve::~Reserve() { forget(*this); }

std::shared_ptr<Reserve> Reserve::holding(const Tensor& tensor) {
  const std::lock_guard lock(registry().mutex);
  const auto below = registry().by_address.lower_bound(tensor.bytes());
  if (below == registry().by_address.end()) return nullptr;
  Reserve& reserve = *below->second;
  const bool is_inside = tensor.bytes() < reserve.data() + reserve.bytes();
  return is_inside ? reserve.weak_from_this().lock() : nullptr;
}

bool Reserve::give_up_to(const Tensor& tensor) {
  results_grow = false;
  // `record_stream` does nothing to memory that torch has only borrowed.
  if (foreign_ || has_spare_ || tensor.shape() != capacity_ || !tensor.is_contiguous())
    return false;
  forget(*this);
  return true;
}

std::optional<Tensor> Reserve::extend(const Tensor& input, int dim, int64_t count) {
  if (dim != dim_ || input.dtype() != dtype_ || input.rank() != capacity_.size()) return {};
  const Dims strides = contiguous_strides(capacity_);
  const int64_t offset = (input.bytes() - data()) / size_of(dtype_);
  Dims shape = capacity_;
  shape[dim] = input.size(dim);
  const bool is_rows = shape == input.shape() && strides_match(shape, input.strides(), strides) &&
                       offset % strides[dim] == 0;
  int64_t end = offset / strides[dim] + shape[dim];
  // With no new rows, two results might each be all that was ever in a reserve.
  if (!is_rows || count == 0 || end + count > capacity_[dim]) return {};
  // It fails if the rows after these already belong to another result.
  if (!used_.compare_exchange_strong(end, end + count)) return {};
  shape[dim] += count;
  return Tensor::borrow(input.device(), input.bytes(), shape, strides, dtype_)
      .sharing(shared_from_this());
}

Tensor Reserve::append(const Tensor& input, const Tensor& rows, int dim) {
  const int64_t length = input.size(dim), count = rows.size(dim);
  std::optional<Tensor> out;
  if (const std::shared_ptr<Reserve> reserve = holding(input)) {
    results_grow = true;
    out = reserve->extend(input, dim, count);
  }
  if (!out) {
    Dims shape = input.shape(), capacity = shape;
    shape[dim] += count;
    capacity[dim] = shape[dim] + (results_grow ? spare_rows(shape[dim]) : 0);
    const auto made =
        std::make_shared<Reserve>(input.device(), capacity, input.dtype(), dim, shape[dim]);
    const Dims strides = contiguous_strides(capacity);
    out = Tensor::borrow(input.device(), made->data(), shape, strides, input.dtype()).sharing(made);
    launch(CopyTask{out->narrow(dim, 0, length), input});
  }
  launch(CopyTask{out->narrow(dim, length, count), rows});
  return *std::move(out);
}

}  // namespace rt::graph
