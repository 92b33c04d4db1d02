// The CPU kernel's entry points.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <new>
#include <tuple>

#include "host_kernel.h"
#include "operands.h"

namespace fiar {
namespace {

// Set while Python holds the exception that its signal handler raised.
thread_local bool signal_pending = false;

bool interrupted() { return signal_pending = TVMFFIEnvCheckSignals() != 0; }

int64_t to_python(Outcome outcome) {
  if (!signal_pending) return outcome;
  signal_pending = false;
  throw ffi::EnvErrorAlreadySet();
}

Group& group_at(int64_t address) { return *reinterpret_cast<Group*>(address); }

int64_t group_bytes() { return sizeof(Group); }

// Builds a Group in memory that the caller keeps.
void attach(int64_t group, int64_t memory, int file, int rank, int size, int64_t rank_bytes,
            int64_t buffer_bytes, double timeout_s, bool spin) {
  new (&group_at(group)) Group(reinterpret_cast<char*>(memory), file, rank, size, rank_bytes,
                               buffer_bytes, timeout_s, spin, interrupted);
}

using Rules = ffi::Array<ffi::Array<ffi::Any>>;

// The function gives an Outcome, or -1, having done nothing, if it cannot take its tensors as they are.
template <typename Run>
ffi::Function with_operands(const Rules& rules, Run run) {
  const OperandReader reader({kDLCPU, 0}, rules);
  return ffi::Function::FromPacked([=](ffi::PackedArgs arguments, ffi::Any* result) {
    Word words[kMaxWords];
    *result = reader.read(arguments.data(), words) ? to_python(run(words)) : -1;
  });
}

// Returns the function that makes calls of this shape. `dtype` counts bfloat16, float16, float32.
// `share_bytes` is 0 but for a reduce-scatter.
ffi::Function bind(int64_t group, Rules rules, int64_t tokens, int64_t hidden, int form, int dtype,
                   bool twoshot, int64_t share_bytes, bool has_norm, bool weight_is_fp32) {
  const Shape shape{uint64_t(tokens), uint64_t(hidden), uint64_t(form)};
  return with_operands(rules, [=](const Word* words) {
    // After the prologue's words come the operands of RmsNorm, or the one of Sum.
    const Word *x = words, *at = words + (share_bytes ? 2 : 1);
    const auto& [weight, residual, eps, weight_bias, out, residual_out] =
        std::tie(at[0], at[1], at[2], at[3], at[4], at[5]);
    const Operands operands =
        has_norm ? Operands{x->address, out.address, weight.address, residual.address,
                            residual_out.address, eps.number, weight_bias.number, weight_is_fp32}
                 : Operands{x->address, at[0].address};
    const auto run = [&](auto element) {
      using T = decltype(element);
      return share_bytes ? reduce_scatter<T>(group_at(group), shape, share_bytes, operands)
                         : all_reduce<T>(group_at(group), shape, twoshot, operands);
    };
    return dtype == 0 ? run(BFloat16{}) : (dtype == 1 ? run(Float16{}) : run(Float32{}));
  });
}

ffi::Function bind_gather(int64_t group, Rules rules, int64_t tokens, int64_t hidden, int form,
                          int64_t row_bytes, int64_t begin, int64_t end) {
  const Shape shape{uint64_t(tokens), uint64_t(hidden), uint64_t(form)};
  return with_operands(rules, [=](const Word* words) {  // Shard's two, and then Joined's
    return all_gather(group_at(group), shape, row_bytes, begin, end,
                      static_cast<const char*>(words[0].address), static_cast<char*>(words[2].address));
  });
}

// A step that sends nothing else.
int64_t compare_tags(int64_t address, int64_t tokens, int64_t hidden, int form) {
  Group& group = group_at(address);
  if (const Outcome outcome = group.verdict()) return outcome;
  group.begin_step();
  return to_python(group.meet_on({uint64_t(tokens), uint64_t(hidden), uint64_t(form)}));
}

void set_timeout(int64_t group, double timeout_s) { group_at(group).set_timeout(timeout_s); }

int64_t verdict(int64_t group) { return group_at(group).verdict(); }

int64_t report_absent(int64_t group, ffi::Array<int> ranks) {
  return group_at(group).publish(kAbsent, {ranks.begin(), ranks.end()});
}

int64_t waited_ns(int64_t group, int peer) { return group_at(group).waited_ns[peer]; }

// Whether the verdict names `rank`, and the tag of its last step.
ffi::Array<int64_t> rank_status(int64_t address, int rank) {
  const Group& group = group_at(address);
  const Shape& shape = group.shape(rank);
  return {int64_t(group.header(rank).blamed.load()), int64_t(shape.tokens), int64_t(shape.hidden),
          int64_t(shape.form)};
}

}  // namespace
}  // namespace fiar

TVM_FFI_DLL_EXPORT_TYPED_FUNC(attach, fiar::attach);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(bind, fiar::bind);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(bind_gather, fiar::bind_gather);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(compare_tags, fiar::compare_tags);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(group_bytes, fiar::group_bytes);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(set_timeout, fiar::set_timeout);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(rank_status, fiar::rank_status);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(report_absent, fiar::report_absent);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(verdict, fiar::verdict);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(waited_ns, fiar::waited_ns);
