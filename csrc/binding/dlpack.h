// The parts of DLPack 1.3's binary interface that bnext reads.
#pragma once

#include <cstdint>

namespace bnext::dlpack {

inline constexpr uint32_t major_version = 1, minor_version = 3;

enum DeviceType : int32_t { cpu = 1, cuda = 2 };
enum TypeCode : uint8_t {
  signed_integer = 0,
  unsigned_integer = 1,
  ieee_float = 2,
  brain_float = 4,
  boolean = 6
};

struct Device {
  int32_t type, index;

  bool operator==(const Device& other) const { return type == other.type && index == other.index; }
};

struct Tensor {
  void* data;
  Device device;
  int32_t rank;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  const int64_t* sizes;    // borrowed from the Python tensor
  const int64_t* strides;  // in elements
  uint64_t byte_offset;
};

// The functions return 0, or set a Python exception.
struct Exchange {
  uint32_t major, minor;
  const Exchange* older;
  void* owning_conversions[3];
  int (*borrow_tensor)(void* python_tensor, Tensor* out);
  int (*current_stream)(int32_t device_type, int32_t device_index, void** out);
};

}  // namespace bnext::dlpack
