// The GPU kernel's entry points.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/dtype.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include "cuda_kernel.cuh"
#include "operands.h"

namespace fiar {
namespace {

namespace ffi = tvm::ffi;
using Kernel = void (*)(Call, Workspace);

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

template <typename T>
Kernel kernel_for(bool twoshot, bool many_rows) {
  if (twoshot) {
    return many_rows ? all_reduce_kernel<TwoShot<T>, true> : all_reduce_kernel<TwoShot<T>, false>;
  }
  return many_rows ? all_reduce_kernel<OneShot<T>, true> : all_reduce_kernel<OneShot<T>, false>;
}

Kernel kernel_for(const ffi::String& dtype, bool twoshot, bool many_rows) {
  if (dtype == "bfloat16") return kernel_for<__nv_bfloat16>(twoshot, many_rows);
  if (dtype == "float16") return kernel_for<__half>(twoshot, many_rows);
  return kernel_for<float>(twoshot, many_rows);
}

struct Geometry {
  unsigned cluster_blocks, clusters, threads;
  bool pdl;

  // `attributes` has room for two, and must outlive the result.
  cudaLaunchConfig_t config(cudaLaunchAttribute* attributes, cudaStream_t stream) const {
    unsigned count = 0;
    if (cluster_blocks > 1) {
      attributes[count].id = cudaLaunchAttributeClusterDimension;
      attributes[count++].val.clusterDim = {cluster_blocks, 1, 1};
    }
    if (pdl) {
      attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    return {dim3(cluster_blocks, clusters), dim3(threads), 0, stream, attributes, count};
  }
};

// How many clusters of this shape the device holds at once. Asking also loads the kernel.
int64_t resident_clusters(int device, ffi::String dtype, bool twoshot, bool many_rows,
                          unsigned cluster_blocks, unsigned threads) {
  const OnDevice on_device(device);
  const Kernel kernel = kernel_for(dtype, twoshot, many_rows);
  int count;
  if (cluster_blocks == 1) {
    int sms;
    check(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device));
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, kernel, threads, 0));
    count *= sms;
  } else {
    cudaLaunchAttribute attributes[2];
    const auto config = Geometry{cluster_blocks, 1, threads, false}.config(attributes, nullptr);
    check(cudaOccupancyMaxActiveClusters(&count, kernel, &config));
  }
  return std::min<int>(count, kMaxBlocks / cluster_blocks);
}

// Fixes all that depends on the workspace and the shape, and returns the function that launches.
// That returns false, having done nothing, if it cannot take its tensors as they are.
// A `stream` of -1 is torch's current one. Such a call is also declined after a failure, or if that
// stream is not the one at `last_stream`, since the caller then has to put the two in order.
ffi::Function bind(int device, int rank, ffi::Array<int64_t> peers, int64_t multicast,
                   int64_t buffer_bytes, int64_t status, int64_t last_stream, double timeout_s,
                   bool pdl, bool release_early, ffi::String dtype, bool twoshot, uint32_t vectors,
                   uint32_t row_vectors, int64_t hidden, unsigned cluster_blocks, unsigned clusters,
                   unsigned threads) {
  Workspace space{};
  for (int peer = 0; peer < kWorld; ++peer) space.peers[peer] = reinterpret_cast<uint4*>(peers[peer]);
  space.local = space.peers[rank];
  space.multicast = reinterpret_cast<uint4*>(multicast);
  space.buffer_vectors = buffer_bytes / sizeof(uint4);
  space.control = reinterpret_cast<Control*>(space.local + 2 * space.buffer_vectors);
  space.rank = rank;
  space.timeout_ns = timeout_s * 1e9;
  space.status = reinterpret_cast<Status*>(status);
  const Kernel kernel = kernel_for(dtype, twoshot, uint64_t{clusters} * row_vectors < vectors);
  const Geometry geometry{cluster_blocks, clusters, threads, pdl};

  const DLDataType type = ffi::StringToDLDataType(dtype);
  const int64_t per_vector = 128 / type.bits;
  const OperandRules rules{{kDLCUDA, device}, type, vectors * per_vector, row_vectors * per_vector, 16};

  using Value = ffi::AnyView;
  return ffi::Function::FromTyped([=](int64_t stream, Value x, Value out, Value weight,
                                      Value residual, Value residual_out, float eps,
                                      float weight_bias, Value fp8_scale) {
    const auto at = rules.read(x, out, weight, residual, residual_out, fp8_scale);
    if (!at) return false;
    if (stream == -1) {
      stream = reinterpret_cast<int64_t>(TVMFFIEnvGetStream(kDLCUDA, device));
      const bool failed = static_cast<volatile Status*>(space.status)->failed;
      if (failed || stream != *reinterpret_cast<int64_t*>(last_stream)) return false;
    }
    const Call call{static_cast<const uint4*>(at->x),
                    static_cast<const uint4*>(at->residual),
                    static_cast<const uint4*>(at->weight),
                    at->out,
                    static_cast<uint4*>(at->residual_out),
                    static_cast<const float*>(at->fp8_scale),
                    vectors,
                    row_vectors,
                    1.0f / hidden,
                    eps,
                    weight_bias,
                    at->weight_is_fp32,
                    release_early};
    const OnDevice on_device(device);
    cudaLaunchAttribute attributes[2];
    const auto config = geometry.config(attributes, reinterpret_cast<cudaStream_t>(stream));
    check(cudaLaunchKernelEx(&config, kernel, call, space));
    return true;
  });
}

int64_t control_bytes() { return sizeof(Control); }

}  // namespace
}  // namespace fiar

TVM_FFI_DLL_EXPORT_TYPED_FUNC(bind, fiar::bind);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(control_bytes, fiar::control_bytes);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(resident_clusters, fiar::resident_clusters);
