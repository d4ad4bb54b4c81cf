#pragma once

#include <memory>
#include <optional>

#include "core/buffer.h"
#include "core/device.h"
#include "core/dtype.h"
#include "core/layout.h"

namespace rt {

// Typed indexing, `accessor(i, j)`, of memory that the calling code can address. Unchecked.
template <class T, int Rank>
class Accessor {
 public:
  Accessor(T* data, const Dims& strides) : data_(data) {
    std::copy_n(strides.begin(), Rank, strides_.begin());
  }

  template <class... Index>
    requires(sizeof...(Index) == Rank)
  T& operator()(Index... index) const {
    int dim = 0;
    int64_t offset = 0;
    ((offset += index * strides_[dim++]), ...);
    return data_[offset];
  }

 private:
  T* data_;
  std::array<int64_t, Rank> strides_;
};

// A strided window on a device's memory. Copies and views share that memory.
// Dimension numbers may count from the end; invalid arguments throw InvalidArgument.
class Tensor {
 public:
  Tensor() = default;

  static Tensor empty(Device& device, const Dims& shape, DType dtype);
  static Tensor empty(Device& device, const Dims& shape, const Dims& strides, DType dtype);
  // Memory that someone else keeps alive.
  static Tensor borrow(Device& device, void* data, const Dims& shape, const Dims& strides,
                       DType dtype);

  // The same tensor, which then keeps alive the buffer that it lies in.
  Tensor sharing(std::shared_ptr<Buffer> buffer) && {
    buffer_ = std::move(buffer);
    return std::move(*this);
  }

  // The same memory, as a device that can also address it sees it.
  Tensor seen_by(Device& device) const { return borrow(device, data_, shape_, strides_, dtype_); }

  bool defined() const { return device_ != nullptr; }
  Device& device() const { return *device_; }
  DType dtype() const { return dtype_; }
  const std::shared_ptr<Buffer>& buffer() const { return buffer_; }  // Null if borrowed.

  int rank() const { return shape_.size(); }
  const Dims& shape() const { return shape_; }
  const Dims& strides() const { return strides_; }
  int64_t size(int dim) const { return shape_[wrap_dim(dim, rank())]; }
  int64_t stride(int dim) const { return strides_[wrap_dim(dim, rank())]; }
  int64_t numel() const { return shape_.product(); }
  int64_t distinct_bytes() const;  // A broadcast element counts once.
  bool is_contiguous() const { return strides_match(shape_, strides_, contiguous_strides(shape_)); }
  bool is_dense() const { return rt::is_dense(shape_, strides_); }

  std::byte* bytes() const { return data_; }
  template <class T>
  T* data() const {
    if (dtype_ != dtype_of<T>)
      fail("a ", name_of(dtype_), " tensor read as ", name_of(dtype_of<T>));
    return reinterpret_cast<T*>(data_);
  }
  template <class T, int Rank>
  Accessor<T, Rank> accessor() const {
    if (rank() != Rank) fail("a tensor of shape ", shape_, " indexed with rank ", Rank);
    return {data<T>(), strides_};
  }

  Tensor transpose(int first, int second) const;
  Tensor permute(const Dims& order) const;
  Tensor narrow(int dim, int64_t start, int64_t length) const;
  Tensor select(int dim, int64_t index) const;
  Tensor unsqueeze(int dim) const;
  Tensor expand(const Dims& shape) const;
  Tensor view(const Dims& shape) const;
  std::optional<Tensor> try_view(const Dims& shape) const;
  // Any layout that stays within the memory this tensor spans.
  Tensor as_strided(const Dims& shape, const Dims& strides) const;

 private:
  std::shared_ptr<Buffer> buffer_;
  Device* device_ = nullptr;
  std::byte* data_ = nullptr;
  Dims shape_;
  Dims strides_;
  DType dtype_ = DType::Float32;
};

}  // namespace rt
