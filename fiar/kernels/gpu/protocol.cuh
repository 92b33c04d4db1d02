// The protocol of fiar's GPU all-reduce, and its primitives.
//
// Interface. Each rank owns two buffers and a Control block, mapped by every other rank. All ranks
// launch the same calls in the same order. Call n uses buffer n % 2.
//   one-shot: a rank pushes its input into its slot on every rank, then sums the slots it holds.
//   two-shot: it pushes each 512-byte granule to that granule's owner; the owner sums and pushes
//             the sum to every rank.
//   reduce-scatter: one-shot, with another input for each rank (steps/reduce_scatter.cuh).
//   all-gather: two-shot's second push alone (steps/all_gather.cuh).
//
// Arrival. An idle word holds kSentinel, and no word that is sent does. A 16-byte store need not
// land at once, so a vector has arrived when all four words differ from kSentinel. The reader then
// puts kSentinel back. A rank waits for every word that is sent to it, its own multicast echo too:
// an echo that landed after the clear would be summed as a peer's data two calls on.
//
// Tags. Beside its data, each launch pushes a tag of its collective, shape, dtype, strategy and
// chunk to every rank. The first warp does so, and does not end until it holds the same tag from all
// of them. It then clears them. No data waits for a tag.
//
// Reuse. The tags make each rank depend on every other in every call. So when a rank pushes for
// call n + 2, it has finished call n + 1, every peer has started call n + 1, and every peer has
// therefore finished clearing after call n.
//
// Progress. Pushes never wait, and a sum waits only for pushes, so the waits form no cycle. A block
// sends, sums and receives its own vectors only, so it waits for none but its counterparts on other
// ranks. A grid that shares the GPU with another kernel therefore advances, if blocks start in order,
// which is assumed. Clusters start only where one fits, so a call can wait behind half a GPU's work.
//
// A GEMM may make the send half of a call, from its epilogue (gemm/send.cuh). It pushes only once
// the kernel before it has ended, so all of the above holds: it has the same epoch, buffer and slots,
// and pushes nothing on a failed rank. It never waits for a peer, so it needs no deadline, and
// cannot hold an SM against another kernel. The call's own kernel follows while the data is on the
// wire, and does all the rest. Peers cannot tell which kernel sent, so each rank may choose alone.
//
// Failure. Every wait has a deadline. A rank that misses it writes NaN, marks itself and all peers
// failed, and names the absent ranks. A failed rank pushes nothing, or a replaying graph would
// overwrite data that the late rank then sums without any error.
//
// If tags differ, every rank holds one that is not its own, so on each a wait grows long. That wait
// finds the whole set, which is the same everywhere, and fails its rank. So no rank gets past the
// first call that differs. Its outputs may hold mixed sums, but the failure is in Status before it ends.
//
// Memory model, with the PTX ISA's sections. A push reaches a poll at another address of the same
// memory, with no proxy fence, since both are strong at system scope (8.6.1). A vector is four
// unordered words (8.2.4). st.async releases a cluster's sums at cluster scope, and the wait acquires
// there. Stream order or griddepcontrol.wait shows the epoch and the clears to the next launch.
// ASSUMED: that a clear lands after the multicast store that it erases, and before a peer's push two
// calls on. The model wants a proxy fence and system-scope fences there. Like FlashInfer's Lamport
// kernels, this relies on a rank's L2 ordering all access to its buffer. `fiar report` soaks it.
#pragma once

#include "call.h"

namespace fiar {

constexpr int kWorld = FIAR_WORLD_SIZE;
// For the layer benchmark: data counts as absent for this long a hop, as if it crossed a wire.
constexpr uint32_t kSimulatedWireNs = FIAR_SIMULATED_WIRE_NS;
constexpr uint32_t kSentinel = 0xFFFFFFFFu;  // NaN in every dtype, as is kSentinel - 1

using Workspace = WorkspaceOf<kWorld>;

// One thread's view of the call.
struct Progress {
  uint32_t epoch;
  bool failed;
  int overdue_rank;  // whose data this thread timed out on, or -1, or kCallsDiffer
  uint32_t sent_ns;  // only with a simulated wire
};
constexpr int kCallsDiffer = -2;

__device__ __forceinline__ uint64_t now_ns() {
  uint64_t time_ns;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time_ns));
  return time_ns;
}

// A hint that reads nothing, so it is safe before the previous kernel has ended.
__device__ __forceinline__ void warm(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ __forceinline__ uint32_t load_word(const uint32_t* address) {
  return *static_cast<const volatile uint32_t*>(address);
}

// What earlier launches left. Through L1, or all warps would queue for one sector of L2.
__device__ __forceinline__ uint32_t load_settled_word(const uint32_t* address) {
  uint32_t word;
  asm volatile("ld.relaxed.cta.global.b32 %0, [%1];" : "=r"(word) : "l"(address) : "memory");
  return word;
}

__device__ __forceinline__ void store_word(uint32_t* address, uint32_t value) {
  *static_cast<volatile uint32_t*>(address) = value;
}

__device__ __forceinline__ uint4 poll(const uint4* address) {
  uint4 v;
  asm volatile("ld.relaxed.sys.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address)
               : "memory");
  return v;
}

__device__ __forceinline__ void push(uint4* address, uint4 v) {
  asm volatile("st.relaxed.sys.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(v.x),
               "r"(v.y), "r"(v.z), "r"(v.w)
               : "memory");
}

__device__ __forceinline__ void push_multicast(const Workspace& space, uint32_t index, uint4 v) {
#if __CUDA_ARCH__ >= 900
  asm volatile("multimem.st.relaxed.sys.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(
                   space.multicast + index),
               "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
               : "memory");
#endif
}

// To every rank, this one too.
__device__ __forceinline__ void push_to_all(const Workspace& space, uint32_t index, uint4 v) {
  if (space.multicast) return push_multicast(space, index, v);
#pragma unroll 8
  for (int rank = 0; rank < kWorld; ++rank) push(space.peers[rank] + index, v);
}

__device__ __forceinline__ uint4 sentinels() {
  return {kSentinel, kSentinel, kSentinel, kSentinel};
}

__device__ __forceinline__ uint4 without_sentinel(uint4 v) {
  constexpr uint32_t kLast = kSentinel - 1;
  return {min(v.x, kLast), min(v.y, kLast), min(v.z, kLast), min(v.w, kLast)};
}

__device__ __forceinline__ uint32_t largest_word(uint4 v) { return max(max(v.x, v.y), max(v.z, v.w)); }

__device__ __forceinline__ bool arrived(uint4 v) { return largest_word(v) != kSentinel; }

// Each failed poll asks for one more piece per warp, so the prefetch ends when the wait does.
__device__ __forceinline__ void prefetch_piece(const Call& call, uint32_t spins) {
#if __CUDA_ARCH__ >= 900
  if (call.prefetch_bytes == 0 || threadIdx.x % kWarp != __ffs(__activemask()) - 1) return;
  const uint32_t block = (spins * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const uint32_t piece = (block * blockDim.x + threadIdx.x) / kWarp;
  const uint64_t start = uint64_t{piece} * call.prefetch_piece_bytes;
  if (start >= call.prefetch_bytes) return;
  const uint32_t bytes = min(call.prefetch_piece_bytes, call.prefetch_bytes - uint32_t(start));
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(call.prefetch + start), "r"(bytes));
#endif
}

__device__ __forceinline__ bool has_crossed(const Progress& progress, int hops) {
  return kSimulatedWireNs == 0 || uint32_t(now_ns()) - progress.sent_ns >= hops * kSimulatedWireNs;
}

__device__ __forceinline__ bool are_equal(uint4 a, uint4 b) {
  return ((a.x ^ b.x) | (a.y ^ b.y) | (a.z ^ b.z) | (a.w ^ b.w)) == 0;
}

// False until every rank's tag is there, so that all ranks name the same ones.
__device__ __forceinline__ bool calls_differ(const Workspace& space, const Call& call, uint32_t epoch) {
  const auto* words = reinterpret_cast<const uint32_t*>(space.control->tags[epoch % 2]);
  bool differ = false;
#pragma unroll 1
  for (int i = 0; i < 4 * kWorld; ++i) {
    const uint32_t word = load_word(words + i);
    if (word == 0) return false;
    differ |= word != (&call.tag.x)[i % 4];
  }
  return differ;
}

// Polls until `all_arrived()`, or the call has failed. The clock and the failure flag stay out of
// the way until the wait is already long.
template <typename Poll, typename Blame, typename Meanwhile>
__device__ __forceinline__ void wait_for(const Workspace& space, const Call& call, Progress& progress,
                                         Poll all_arrived, Blame first_missing, Meanwhile meanwhile) {
  uint64_t since_ns = 0;
#pragma unroll 1
  for (uint32_t spins = 0; !all_arrived() && !progress.failed; ++spins) {
    meanwhile(spins);
    if (spins < 255) prefetch_piece(call, spins);
    if (spins % 256 != 255) continue;
    progress.failed = load_word(&space.control->failed);
    if (since_ns == 0) since_ns = now_ns();
    // The timeout is in host memory, so only a wait of milliseconds goes to read it.
    if (progress.failed || spins % 16384 != 16383) continue;
    const bool differ = calls_differ(space, call, progress.epoch);
    if (differ || now_ns() - since_ns > *static_cast<const volatile uint64_t*>(space.timeout_ns)) {
      progress.failed = true;
      progress.overdue_rank = differ ? kCallsDiffer : first_missing();
      store_word(&space.control->failed, 1);
    }
  }
}

__device__ __forceinline__ Control* control_of(const Workspace& space, int rank) {
  return reinterpret_cast<Control*>(space.peers[rank] + 2 * space.buffer_vectors);
}

// One whole warp of a launch runs these three, one rank per lane.
__device__ __forceinline__ void send_tag(const Workspace& space, const Call& call, uint32_t epoch) {
#pragma unroll
  for (int first = 0; first < kWorld; first += kWarp) {
    const int rank = first + threadIdx.x;
    if (rank >= kWorld) break;
    push(&control_of(space, rank)->tags[epoch % 2][space.rank], call.tag);
    warm(&space.control->tags[epoch % 2][rank]);
  }
}

__device__ __forceinline__ uint4 peek_tag(const Workspace& space, uint32_t epoch) {
  return poll(&space.control->tags[epoch % 2][min(threadIdx.x, kWorld - 1)]);
}

__device__ __forceinline__ void receive_tags(const Workspace& space, const Call& call,
                                             Progress& progress, uint4 peeked) {
  uint4* tags = space.control->tags[progress.epoch % 2];
#pragma unroll 1
  for (int rank = threadIdx.x; rank < kWorld; rank += kWarp) {
    if (rank < kWarp && are_equal(peeked, call.tag)) continue;
    wait_for(
        space, call, progress, [&] { return are_equal(poll(tags + rank), call.tag); },
        [&] { return rank; }, [](uint32_t) {});
  }
  if (__any_sync(0xFFFFFFFFu, progress.failed)) return;  // they are the evidence
#pragma unroll 1
  for (int rank = threadIdx.x; rank < kWorld; rank += kWarp) tags[rank] = {};
}

__device__ __forceinline__ void tell_all_absent(const Workspace& space, int absent_rank) {
#pragma unroll 1
  for (int rank = 0; rank < kWorld; ++rank) {
    store_word(&control_of(space, rank)->absent[absent_rank], 1);
  }
}

// Run by failed threads as they leave.
__device__ __forceinline__ void report_failure(const Workspace& space, const Progress& progress) {
  const bool reports = progress.overdue_rank != -1 && atomicExch(&space.control->reported, 1) == 0;
  if (reports && progress.overdue_rank == kCallsDiffer) {
    const auto* words = reinterpret_cast<const uint32_t*>(space.control->tags[progress.epoch % 2]);
#pragma unroll 1
    for (int i = 0; i < 4 * kWorld; ++i) {
      store_word(&space.status->ranks[i / 4].tag[i % 4], load_word(words + i));
    }
    __threadfence_system();
    store_word(&space.status->failed, 1);
  } else if (reports) {
    // The overdue rank may itself be waiting, as an owner does, so ask who never started the call.
    bool named = false;
#pragma unroll 1
    for (int rank = 0; rank < kWorld; ++rank) {
      const Control* peer = control_of(space, rank);
      if (static_cast<int>(load_word(&peer->entered) - progress.epoch) > 0) continue;
      // A rank that is behind because it gave up on another has a culprit of its own to name.
      if (!load_word(&peer->failed)) tell_all_absent(space, rank);
      named = true;
    }
    if (!named) tell_all_absent(space, progress.overdue_rank);
    __threadfence_system();
#pragma unroll 1
    for (int rank = 0; rank < kWorld; ++rank) store_word(&control_of(space, rank)->failed, 1);
  } else if (static_cast<int>(threadIdx.x % kWarp) != __ffs(__activemask()) - 1) {
    return;
  }
  __threadfence_system();
#pragma unroll 1
  for (int rank = 0; rank < kWorld; ++rank) {
    if (load_word(&space.control->absent[rank])) {
      store_word(&space.status->ranks[rank].absent, 1);
      __threadfence_system();
      store_word(&space.status->failed, 1);
    }
  }
  while (load_word(&space.status->hold)) __nanosleep(1000000);
}

}  // namespace fiar
