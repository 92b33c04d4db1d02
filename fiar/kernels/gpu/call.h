// What the launcher and the kernel both know.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace fiar {

constexpr int kMaxWorld = 72;
constexpr int kMaxBlocks = 512;
constexpr int kWarp = 32;

// Nearly every call waits for the wire, and counting that wait delays its next poll. So one call
// stands for many. Multiples of the golden ratio pick it, as they keep in step with no period.
constexpr uint32_t kCallsPerSample = 32;
__host__ __device__ constexpr bool is_sampled(uint32_t epoch) {
  return epoch * 0x9E3779B9u <= UINT32_MAX / kCallsPerSample;
}

struct Control {  // follows the buffers, and starts as zeros
  uint32_t failed;
  uint32_t reported;
  uint32_t entered;  // calls that this rank has started
  uint32_t absent[kMaxWorld];
  unsigned long long gemm_sent_ns;  // only with a simulated wire
  alignas(128) unsigned long long waited_ns[kMaxWorld];  // for each peer, over all calls
  // Calls finished. In device memory for graph replay; one copy a block, so none waits for another.
  alignas(128) uint32_t epochs[kMaxBlocks];
  uint4 tags[2][kMaxWorld];  // by buffer and sender
};

struct Status {  // pinned host memory
  uint32_t failed;
  uint32_t hold;  // while the host has this set, a failed launch does not end
  struct {
    uint32_t absent;
    uint32_t tag[4];  // zeros unless the ranks made different calls
  } ranks[kMaxWorld];
};

// A kernel for fewer ranks takes the start of the launcher's.
template <int kRanks>
struct WorkspaceOf {
  uint4* local;
  uint4* multicast;  // null where there is none
  Control* control;
  Status* status;
  const uint64_t* timeout_ns;  // pinned too, so that captured calls follow a change
  uint32_t buffer_vectors;
  int rank;
  uint4* peers[kRanks];
};

// What a GEMM needs to make the send half of a call.
template <int kRanks>
struct Destination {
  uint32_t vectors, is_twoshot;
  WorkspaceOf<kRanks> space;
};

struct Call {
  uint32_t vectors;  // in this launch
  uint32_t row_vectors;
  uint32_t first_token;  // of this launch, in a call that is cut into chunks
  float inverse_hidden;
  const char* prefetch;  // what to pull into L2 while peers are late
  uint32_t prefetch_bytes;
  uint32_t prefetch_piece_bytes;  // for one warp after one poll
  bool starts_early, release_early;
  uint4 tag;  // no word of it is zero
};

}  // namespace fiar
