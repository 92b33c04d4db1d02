// Reads a call's arguments, and declines any that a kernel cannot take as they are.
//
// Asking five tensors these questions costs Python more than a launch does. So a repeated call tries
// its kernel first, and only a declined one goes to runtime/signature.py to be refused or copied.
#pragma once

#include <tvm/ffi/any.h>
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/dtype.h>
#include <tvm/ffi/function.h>

#include <cstdint>
#include <vector>

namespace fiar {

namespace ffi = tvm::ffi;

union Word {  // one field of a functor
  void* address;
  int64_t integer;
  float number;
};
constexpr size_t kMaxWords = 32;

// One Operand, as backends/base.py writes it out.
struct Rule {
  int word;
  bool is_number, is_output, is_optional, works_in_place;
  int64_t offset_bytes, alignment_bytes;
  DLDataType dtype;
  std::vector<int64_t> shape, strides;  // a length of -1 is any

  explicit Rule(const ffi::Array<ffi::Any>& fields) : word(fields[0].cast<int>()) {
    if ((is_number = fields.size() == 1)) return;
    is_output = fields[1].cast<bool>();
    is_optional = fields[2].cast<bool>();
    works_in_place = fields[3].cast<bool>();
    offset_bytes = fields[4].cast<int64_t>();
    alignment_bytes = fields[5].cast<int64_t>();
    dtype = ffi::StringToDLDataType(fields[6].cast<ffi::String>());
    for (int64_t length : fields[7].cast<ffi::Array<int64_t>>()) shape.push_back(length);
    for (int64_t stride : fields[8].cast<ffi::Array<int64_t>>()) strides.push_back(stride);
  }
};

inline const DLTensor* tensor_on(DLDevice device, ffi::AnyView value) {
  const DLTensor* tensor = value.try_cast<DLTensor*>().value_or(nullptr);
  const bool is_there = tensor && tensor->device.device_type == device.device_type &&
                        (device.device_type == kDLCPU || tensor->device.device_id == device.device_id);
  return is_there ? tensor : nullptr;
}

inline char* data_of(const DLTensor* tensor) {
  return static_cast<char*>(tensor->data) + tensor->byte_offset;
}

class OperandReader {
 public:
  OperandReader(DLDevice device, const ffi::Array<ffi::Array<ffi::Any>>& rules) : device_(device) {
    for (const auto& fields : rules) rules_.emplace_back(fields);
  }

  // Puts each of `arguments` in its word. An absent tensor is null.
  bool read(const ffi::AnyView* arguments, Word* words) const {
    Span spans[kMaxWords];
    for (size_t i = 0; i < rules_.size(); ++i) {
      const Rule& rule = rules_[i];
      Word& word = words[rule.word];
      spans[i] = {};
      if (rule.is_number) {
        if (const auto integer = arguments[i].as<int64_t>()) word.integer = *integer;
        else word.number = arguments[i].cast<float>();
        continue;
      }
      if (!(rule.is_optional && arguments[i] == nullptr) && !locate(rule, arguments[i], spans[i])) {
        return false;
      }
      word.address = spans[i].start ? spans[i].start + rule.offset_bytes : nullptr;
      // Outputs come last. One may be an input exactly, element for element.
      for (size_t other = 0; rule.is_output && other < i; ++other) {
        const Span &own = spans[i], &theirs = spans[other];
        if (own.start >= theirs.end || theirs.start >= own.end) continue;
        const Rule& input = rules_[other];
        const bool in_place = rule.works_in_place && input.works_in_place && !input.is_output &&
                              own.start == theirs.start && own.end == theirs.end;
        if (!in_place) return false;
      }
    }
    return true;
  }

 private:
  struct Span {
    char *start, *end;
  };

  bool locate(const Rule& rule, ffi::AnyView value, Span& span) const {
    const DLTensor* tensor = tensor_on(device_, value);
    if (!tensor || tensor->dtype != rule.dtype || size_t(tensor->ndim) != rule.shape.size()) {
      return false;
    }
    int64_t last = 0;
    bool is_empty = false;
    for (int i = 0; i < tensor->ndim; ++i) {
      const int64_t length = tensor->shape[i];
      if (length != rule.shape[i] && rule.shape[i] != -1) return false;
      if (length > 1 && !(tensor->strides && tensor->strides[i] == rule.strides[i])) return false;
      last += (length - 1) * rule.strides[i];
      is_empty |= length == 0;
    }
    if (is_empty) return true;
    span = {data_of(tensor), data_of(tensor) + (last + 1) * rule.dtype.bits / 8};
    return tensor->data && reinterpret_cast<uintptr_t>(span.start) % rule.alignment_bytes == 0;
  }

  DLDevice device_;
  std::vector<Rule> rules_;
};

}  // namespace fiar
