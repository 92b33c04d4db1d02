// Launches any variant of the GPU kernel. Each is a library of its own, and is known by its address.
#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>

#include "../operands.h"
#include "call.h"

namespace fiar {
namespace {

// What HBM delivers in the time of one poll, and the most that is worth holding in L2.
constexpr int64_t kPrefetchBytesAPoll = 1 << 20, kMostPrefetchBytes = 16 << 20;

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  TVM_FFI_THROW(RuntimeError) << "CUDA error: " << cudaGetErrorString(status);
}

class OnDevice {
 public:
  explicit OnDevice(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    if (previous_ != device_) check(cudaSetDevice(device_));
  }
  ~OnDevice() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_;
};

struct Geometry {
  unsigned row_blocks, rows, threads;
  bool is_cluster, pdl, leaves_shared_memory;

  // `attributes` has room for three, and must outlive the result.
  cudaLaunchConfig_t config(cudaLaunchAttribute* attributes, cudaStream_t stream) const {
    unsigned count = 0;
    if (is_cluster) {
      attributes[count].id = cudaLaunchAttributeClusterDimension;
      attributes[count++].val.clusterDim = {row_blocks, 1, 1};
    }
    if (pdl) {
      attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    // An SM's split between L1 and shared memory is fixed while it runs a block. With the usual one,
    // the next GEMM's blocks could not start beside these.
    if (leaves_shared_memory) {
      attributes[count].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
      attributes[count++].val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
    }
    return {dim3(row_blocks, rows), dim3(threads), 0, stream, attributes, count};
  }
};

int64_t max_threads(int device, int64_t kernel) {
  const OnDevice on_device(device);
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(kernel)));
  return attributes.maxThreadsPerBlock;
}

// How many rows of this shape the device holds at once. Asking also loads the kernel.
int64_t resident_rows(int device, int64_t address, unsigned row_blocks, unsigned threads,
                      bool is_cluster) {
  const OnDevice on_device(device);
  const auto kernel = reinterpret_cast<const void*>(address);
  int count;
  if (is_cluster) {
    cudaLaunchAttribute attributes[3];
    const auto config = Geometry{row_blocks, 1, threads, true, false}.config(attributes, nullptr);
    check(cudaOccupancyMaxActiveClusters(&count, kernel, &config));
  } else {
    int sms;
    check(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device));
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, kernel, threads, 0));
    count = count * sms / row_blocks;
  }
  return std::min<int>(count, kMaxBlocks / row_blocks);
}

// A hint that cannot be followed is dropped.
void read_prefetch(DLDevice device, ffi::AnyView value, Call& call) {
  const DLTensor* tensor = tensor_on(device, value);
  if (!tensor || !tensor->data || reinterpret_cast<uintptr_t>(data_of(tensor)) % 16) return;
  int64_t elements = 1, last = 0;
  for (int i = 0; i < tensor->ndim; ++i) {
    elements *= tensor->shape[i];
    last += tensor->strides ? (tensor->shape[i] - 1) * tensor->strides[i] : 0;
  }
  const int64_t bytes = std::min(elements, last + 1) * tensor->dtype.bits / 8;
  call.prefetch = data_of(tensor);
  call.prefetch_bytes = std::clamp<int64_t>(bytes, 0, kMostPrefetchBytes) / 16 * 16;
}

ffi::Bytes pack_workspace(int rank, ffi::Array<int64_t> peers, int64_t multicast, int64_t buffer_bytes,
                          int64_t status, int64_t timeout_ns) {
  WorkspaceOf<kMaxWorld> space{};
  for (size_t peer = 0; peer < peers.size(); ++peer) {
    space.peers[peer] = reinterpret_cast<uint4*>(peers[peer]);
  }
  space.local = space.peers[rank];
  space.multicast = reinterpret_cast<uint4*>(multicast);
  space.buffer_vectors = buffer_bytes / sizeof(uint4);
  space.control = reinterpret_cast<Control*>(space.local + 2 * space.buffer_vectors);
  space.rank = rank;
  space.timeout_ns = reinterpret_cast<const uint64_t*>(timeout_ns);
  space.status = reinterpret_cast<Status*>(status);
  return {reinterpret_cast<const char*>(&space), sizeof(space)};
}

// Fixes all that depends on the workspace, the shape and the pattern, and returns the function that
// launches: (stream, *arguments, prefetch). That returns false, having done nothing, if it cannot
// take its tensors as they are. A `stream` of -1 is torch's current one. Such a call is also declined
// after a failure, or if that stream is not the one at `last_stream`, since the caller then has to
// put the two in order. `constants` has a word for every field of the three functors.
ffi::Function bind(int device, ffi::Bytes workspace, int64_t last_stream, bool pdl,
                   bool release_early, bool leaves_shared_memory, ffi::Array<ffi::Array<ffi::Any>> rules,
                   ffi::Array<int64_t> constants, int epilogue_word, int quantiser_word,
                   uint32_t vectors, uint32_t row_vectors, uint32_t first_token, int64_t hidden,
                   ffi::Array<uint32_t> tag, int64_t kernel, unsigned row_blocks, unsigned rows,
                   unsigned threads, bool is_cluster) {
  WorkspaceOf<kMaxWorld> space;
  std::memcpy(&space, workspace.data(), sizeof(space));
  const Geometry geometry{row_blocks, rows, threads, is_cluster, pdl, leaves_shared_memory};
  const int64_t warps = row_blocks * rows * threads / kWarp;
  const uint32_t piece_bytes = std::clamp<int64_t>(kPrefetchBytesAPoll / warps / 512, 1, 128) * 512;
  const Call bound{vectors, row_vectors, first_token, 1.0f / hidden, nullptr, 0, piece_bytes,
                   pdl,     release_early, {tag[0], tag[1], tag[2], tag[3]}};
  const OperandReader reader({kDLCUDA, device}, rules);
  std::array<Word, kMaxWords> fixed{};
  for (size_t i = 0; i < constants.size(); ++i) fixed.at(i).integer = constants[i];

  return ffi::Function::FromPacked([=](ffi::PackedArgs arguments, ffi::Any* is_taken) {
    auto words = fixed;
    *is_taken = false;
    if (!reader.read(arguments.data() + 1, words.data())) return;
    int64_t stream = arguments[0].cast<int64_t>();
    if (stream == -1) {
      stream = reinterpret_cast<int64_t>(TVMFFIEnvGetStream(kDLCUDA, device));
      const bool failed = static_cast<volatile Status*>(space.status)->failed;
      if (failed || stream != *reinterpret_cast<int64_t*>(last_stream)) return;
    }
    Call call = bound;
    read_prefetch({kDLCUDA, device}, arguments[arguments.size() - 1], call);
    const void* parameters[] = {&call, &words[0], &words[epilogue_word], &words[quantiser_word], &space};
    const OnDevice on_device(device);
    cudaLaunchAttribute attributes[3];
    const auto config = geometry.config(attributes, reinterpret_cast<cudaStream_t>(stream));
    check(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), const_cast<void**>(parameters)));
    *is_taken = true;
  });
}

int64_t control_bytes() { return sizeof(Control); }
int64_t tags_offset_bytes() { return offsetof(Control, tags); }
int64_t waits_offset_bytes() { return offsetof(Control, waited_ns); }

}  // namespace
}  // namespace fiar

TVM_FFI_DLL_EXPORT_TYPED_FUNC(bind, fiar::bind);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(control_bytes, fiar::control_bytes);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(max_threads, fiar::max_threads);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(pack_workspace, fiar::pack_workspace);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(resident_rows, fiar::resident_rows);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(tags_offset_bytes, fiar::tags_offset_bytes);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(waits_offset_bytes, fiar::waits_offset_bytes);
