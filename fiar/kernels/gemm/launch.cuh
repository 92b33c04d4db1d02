// Launches the GEMM. Each function returns null, or what went wrong.
#pragma once

#include <cuda_runtime.h>

#include "gemm.cuh"

namespace fiar {

inline const char* describe(cudaError_t status) {
  cudaGetLastError();
  return status ? cudaGetErrorString(status) : nullptr;
}

// Boxes of one chunk of `box_rows` rows.
inline bool encode_map(CUtensorMap& map, const void* data, uint64_t rows, uint64_t row_bytes, uint32_t box_rows) {
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint64_t sizes[] = {row_bytes, rows};
  const cuuint32_t box[] = {kChunkBytes, box_rows}, steps[] = {1, 1};
  return encode && encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, const_cast<void*>(data), sizes, &row_bytes,
                          box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                          CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

template <typename Tile, typename Out, typename Epilogue>
const char* launch_gemm(const Problem& problem, const void* x, const void* weight, const Epilogue& epilogue,
                        cudaStream_t stream) {
  const auto kernel = gemm_kernel<Tile, Out, Epilogue>;
  const Tiling& tiling = problem.tiling;
  // This also makes the device's context current, which the driver's encoder needs.
  const auto status = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, 220 << 10);
  if (status) return describe(status);
  CUtensorMap weight_map, x_map;
  if (!encode_map(weight_map, weight, problem.n, problem.k_bytes, tiling.rows) ||
      !encode_map(x_map, x, problem.m, problem.k_bytes, problem.m)) {
    return "cuTensorMapEncodeTiled failed";
  }
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                      {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {unsigned(tiling.split), 1, 1};
  const cudaLaunchConfig_t config{dim3(tiling.split, (problem.n + tiling.rows - 1) / tiling.rows),
                                  dim3((tiling.row_warps * tiling.k_warps + kLoaders) * kLanes),
                                  size_t(tiling.shared_bytes),
                                  stream,
                                  attributes,
                                  tiling.split > 1 ? 2u : 1u};
  return describe(cudaLaunchKernelEx(&config, kernel, problem, epilogue, weight_map, x_map));
}

// When shapes are timed, this stands for an all-reduce: it lets the next kernel start, and takes its time.
__global__ void pause_kernel(uint32_t pause_ns) {
  const auto now_ns = [] {
    uint32_t time_ns;
    asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(time_ns));
    return time_ns;
  };
  wait_for_previous_kernel();
  launch_next_kernel();
  for (const uint32_t start_ns = now_ns(); now_ns() - start_ns < pause_ns;) {
  }
}

}  // namespace fiar

extern "C" const char* fiar_pause(uint32_t pause_ns, cudaStream_t stream) {
  cudaFuncSetAttribute(fiar::pause_kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 100);
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(1), dim3(1), 0, stream, &early, 1};
  return fiar::describe(cudaLaunchKernelEx(&config, fiar::pause_kernel, pause_ns));
}
