// The part of the DLPack 1.3 ABI that we use, declared from its specification.
#pragma once

#include <cstdint>

namespace rt::dlpack {

struct Version {
  uint32_t major, minor;
};
inline constexpr Version kVersion{1, 3};

struct Device {
  int32_t type, id;
  bool operator==(const Device&) const = default;
};
inline constexpr int32_t kCpu = 1, kCuda = 2;

struct DataType {
  uint8_t code, bits;
  uint16_t lanes;
  bool operator==(const DataType&) const = default;
};
enum TypeCode : uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kBool = 6 };

struct Tensor {
  void* data;
  Device device;
  int32_t rank;
  DataType dtype;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;
};

struct ManagedTensor {
  Version version;
  void* owner;
  void (*deleter)(ManagedTensor*);
  uint64_t flags;
  Tensor tensor;
};

// The table behind `__dlpack_c_exchange_api__`. Its functions return 0, or set a Python error.
struct ExchangeApi {
  Version version;
  const void* older_api;
  void* allocate;
  int (*export_managed)(void* object, ManagedTensor** out);
  int (*import_managed)(ManagedTensor* tensor, void** out_object);
  int (*export_borrowed)(void* object, Tensor* out);
  int (*current_stream)(int32_t device_type, int32_t device_id, void** out_stream);
};

}  // namespace rt::dlpack
