// The protocol of fiar's CPU all-reduce, over one shared file that every rank maps.
//
// Interface. Each rank has a header and two buffers. Step n uses buffer n % 2, but for a pair.
//   one-shot: a rank copies its input into its buffer, meets the others, and sums all the buffers.
//   two-shot: after that meeting it sums only its share of the rows, in place; they meet again, and
//             each reads the others' shares.
//   reduce-scatter, all-gather: as one-shot, but a rank sums only its share, or only copies.
//
// Arrival. A meeting is one counter that only grows. Adding to it releases what the rank wrote, and
// seeing it reach the target acquires what all wrote, on weakly ordered CPUs too.
//
// Reuse. A rank writes a buffer again only after the meeting of the step between, which no rank
// joins before it has finished reading.
//
// A pair of ranks uses only the first buffers, and trades them at each step, so that each rank
// writes the cache lines that it has just read. That is safe because, after a step's last meeting,
// a buffer has one reader: the rank that did not write it.
//
// Failure. A rank holds a lock on its byte of the file, which the kernel drops when it dies. The
// first rank to find a peer dead, late or at odds publishes the verdict, and all ranks adopt it.
// So does one that finds a peer absent from the gloo fallback.
#pragma once

#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>
#include <vector>

namespace fiar {

constexpr int kMaxRanks = 256;
constexpr size_t kHeaderBytes = 512;

// Mirrored in backends/host.py.
enum Outcome : uint32_t { kDone, kDead, kLate, kDifferent, kInterrupted, kAbsent, kBeingWritten };

struct Shape {  // a step's tag, as in backends/tags.py
  uint64_t tokens, hidden, form;
  bool operator==(const Shape& other) const {
    return tokens == other.tokens && hidden == other.hidden && form == other.form;
  }
};

struct Header {
  // Only rank 0's copies of these are used.
  alignas(64) std::atomic<uint32_t> arrivals;
  std::atomic<uint32_t> sleepers;
  alignas(64) std::atomic<uint32_t> verdict;

  alignas(64) std::atomic<uint32_t> meetings;  // that this rank has joined
  std::atomic<uint32_t> blamed;
  std::atomic<pid_t> process;
  Shape shapes[2];

  // When it joined its last two meetings. Peers read this line only after a long wait.
  alignas(64) std::atomic<int64_t> joined_ns[2];
};
static_assert(sizeof(Header) <= kHeaderBytes && std::atomic<uint32_t>::is_always_lock_free);

class Group {
 public:
  using Clock = std::chrono::steady_clock;

  // `interrupted` is asked during long waits. Spinning only pays while each rank has a core.
  Group(char* memory, int file, int rank, int size, size_t rank_bytes, size_t buffer_bytes,
        double timeout_s, bool spin, bool (*interrupted)())
      : rank(rank), size(size), memory_(memory), file_(file), rank_bytes_(rank_bytes),
        buffer_bytes_(buffer_bytes), timeout_s_(timeout_s), spin_(spin), interrupted_(interrupted) {
    header(rank).process.store(getpid());
  }

  const int rank, size;
  int64_t waited_ns[kMaxRanks] = {};  // for each peer, over all meetings

  std::chrono::duration<double> timeout() const {
    return std::chrono::duration<double>(timeout_s_.load());
  }
  void set_timeout(double timeout_s) { timeout_s_ = timeout_s; }  // a wait in progress follows it

  Header& header(int of) const { return *reinterpret_cast<Header*>(memory_ + of * rank_bytes_); }

  char* buffer(int of) const {
    if (size == 2) return memory_ + (of + steps_) % 2 * rank_bytes_ + kHeaderBytes;
    return memory_ + of * rank_bytes_ + kHeaderBytes + steps_ % 2 * buffer_bytes_;
  }

  const Shape& shape(int of) const { return header(of).shapes[steps_ % 2]; }

  Outcome verdict() const {
    uint32_t verdict = header(0).verdict.load(std::memory_order_acquire);
    // Bounded, since the writer could die between its two stores.
    for (int tries = 0; verdict == kBeingWritten && tries < 1000; ++tries) {
      usleep(1000);
      verdict = header(0).verdict.load(std::memory_order_acquire);
    }
    return verdict == kBeingWritten ? kDead : Outcome(verdict);
  }

  // Returns the verdict that stands, which is an earlier one if there is any.
  Outcome publish(Outcome outcome, const std::vector<int>& ranks) {
    uint32_t none = kDone;
    if (header(0).verdict.compare_exchange_strong(none, kBeingWritten)) {
      for (const int peer : ranks) header(peer).blamed.store(1);
      header(0).verdict.store(outcome);
      wake_all();
    }
    return verdict();
  }

  // Moves on to the other buffer, which must hold this rank's input before meet_on().
  void begin_step() { ++steps_; }

  Outcome meet_on(const Shape& own) {
    header(rank).shapes[steps_ % 2] = own;
    if (const Outcome outcome = meet()) return outcome;
    for (int peer = 0; peer < size; ++peer) {
      if (!(shape(peer) == own)) return publish(kDifferent, {});
    }
    return kDone;
  }

  Outcome meet() {
    Header& shared = header(0);
    const auto start = Clock::now();
    const int64_t start_ns = std::chrono::nanoseconds(start.time_since_epoch()).count();
    header(rank).joined_ns[++meetings_ % 2].store(start_ns, std::memory_order_relaxed);
    const bool is_last = shared.arrivals.fetch_add(1) + 1 == meetings_ * size;
    // After the arrival, so that a rank that stalls between the two is still named.
    header(rank).meetings.store(meetings_, std::memory_order_release);
    if (is_last) {
      if (shared.sleepers.load()) wake_all();
      return kDone;
    }
    for (auto now = start; spin_ && now - start < kSpinTime; now = Clock::now()) {
      for (int i = 0; i < 32; ++i) {
        if (complete(shared.arrivals.load(std::memory_order_acquire))) {
          return now - start > kYieldAfter ? count_waits(start_ns) : kDone;
        }
        relax();
      }
      // The scheduler may have put the awaited rank on this very core.
      if (now - start > kYieldAfter) sched_yield();
    }
    Clock::duration waited{};
    for (auto checked = start;;) {
      shared.sleepers.fetch_add(1);
      const uint32_t seen = shared.arrivals.load();
      const timespec nap{0, std::chrono::nanoseconds(kCheckInterval).count()};
      if (!complete(seen)) syscall(SYS_futex, &shared.arrivals, FUTEX_WAIT, seen, &nap, nullptr, 0);
      shared.sleepers.fetch_sub(1);
      if (complete(shared.arrivals.load(std::memory_order_acquire))) return count_waits(start_ns);
      if (const Outcome outcome = verdict()) return outcome;
      const auto now = Clock::now();
      if (now - checked < kCheckInterval) continue;
      // A long gap is this rank's own: the whole job may have been suspended.
      waited += std::min<Clock::duration>(now - checked, kLongestGap);
      checked = now;
      if (const Outcome outcome = look_for_trouble(waited > timeout())) return outcome;
    }
  }

 private:
  static constexpr std::chrono::microseconds kSpinTime{500}, kYieldAfter{10};
  static constexpr std::chrono::milliseconds kCheckInterval{50};
  static constexpr std::chrono::milliseconds kLongestGap{500};

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  bool complete(uint32_t arrivals) const { return int32_t(arrivals - meetings_ * size) >= 0; }

  Outcome count_waits(int64_t since_ns) {
    for (int peer = 0; peer < size; ++peer) {
      const int64_t joined_ns = header(peer).joined_ns[meetings_ % 2].load(std::memory_order_relaxed);
      waited_ns[peer] += std::max<int64_t>(joined_ns - since_ns, 0);
    }
    return kDone;
  }

  void wake_all() const {
    syscall(SYS_futex, &header(0).arrivals, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  bool alive(int peer) const {
    // A process cannot see its own locks, so ranks that are threads only ever time out.
    if (header(peer).process.load() == getpid()) return true;
    struct flock lock {};
    lock.l_type = F_WRLCK;
    lock.l_whence = SEEK_SET;
    lock.l_start = peer;
    lock.l_len = 1;
    return fcntl(file_, F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
  }

  Outcome look_for_trouble(bool overdue) {
    if (interrupted_()) return publish(kInterrupted, {rank});
    std::vector<int> dead, late;
    for (int peer = 0; peer < size; ++peer) {
      if (peer != rank && !alive(peer)) dead.push_back(peer);
      if (int32_t(header(peer).meetings.load() - meetings_) < 0) late.push_back(peer);
    }
    // Checked last: a rank that has left after this meeting did nothing wrong.
    if (complete(header(0).arrivals.load())) return kDone;
    if (!dead.empty()) return publish(kDead, dead);
    return overdue ? publish(kLate, late) : kDone;
  }

  char* const memory_;
  const int file_;
  const size_t rank_bytes_, buffer_bytes_;
  std::atomic<double> timeout_s_;
  const bool spin_;
  bool (*const interrupted_)();
  uint32_t steps_ = 0, meetings_ = 0;
};

}  // namespace fiar
