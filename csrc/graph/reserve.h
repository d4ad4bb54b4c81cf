// Memory with room after its rows, so that a cache can grow without being copied.
//
// Rows are written once, and only past those in use. So the tensors that earlier appends gave keep
// their values, provided that nothing else writes to a tensor while it lies in a reserve.
#pragma once

#include <atomic>

#include "core/tensor.h"

namespace rt::graph {

class Reserve : public Buffer, public std::enable_shared_from_this<Reserve> {
 public:
  // `input` and then `rows`, along `dim`. In place if `input` ends where its reserve's rows do.
  static Tensor append(const Tensor& input, const Tensor& rows, int dim);

  // The reserve in which a tensor lies, or null.
  static std::shared_ptr<Reserve> holding(const Tensor& tensor);

  // Makes it ordinary memory if `tensor` is all that was ever in it. If not, that must be copied.
  bool give_up_to(const Tensor& tensor);

  Reserve(Device& device, const Dims& capacity, DType dtype, int dim, int64_t used);
  ~Reserve();

  // Where a discrete device's reserves come from, if not from its allocator.
  static inline std::shared_ptr<std::byte> (*allocate_discrete)(Device&, int64_t bytes) = nullptr;

  std::byte* data() const { return foreign_ ? foreign_.get() : Buffer::data(); }
  size_t bytes() const { return bytes_; }

 private:
  // A tensor on the same rows as `input`, and on `count` more.
  std::optional<Tensor> extend(const Tensor& input, int dim, int64_t count);

  const size_t bytes_;
  const std::shared_ptr<std::byte> foreign_;  // If it is set, the Buffer is empty.
  const Dims capacity_;
  const DType dtype_;
  const int dim_;
  const bool has_spare_;
  std::atomic<int64_t> used_;
};

}  // namespace rt::graph
