// Runs the CPU kernel without Python, so that it can be built for other CPUs. Ranks are threads.
//
//   host_driver RANKS TOKENS HIDDEN DTYPE TWOSHOT < inputs, residual, weight > each rank's outputs
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "host_kernel.h"

int main(int, char** argv) {
  const int ranks = atoi(argv[1]), dtype = atoi(argv[4]);
  const fiar::Shape shape{uint64_t(atoi(argv[2])), uint64_t(atoi(argv[3])), uint64_t(dtype)};
  const size_t row_bytes = shape.hidden * (dtype == 2 ? 4 : 2), bytes = shape.tokens * row_bytes;
  std::vector<char> in((ranks + 1) * bytes + row_bytes), out(2 * ranks * bytes);
  if (fread(in.data(), 1, in.size(), stdin) != in.size()) return 2;

  const size_t buffer_bytes = (bytes + 63) / 64 * 64;
  const size_t rank_bytes = fiar::kHeaderBytes + 2 * buffer_bytes;
  char* memory = static_cast<char*>(aligned_alloc(64, ranks * rank_bytes));
  memset(memory, 0, ranks * rank_bytes);
  const auto run = dtype == 0   ? fiar::all_reduce<fiar::BFloat16>
                   : dtype == 1 ? fiar::all_reduce<fiar::Float16>
                                : fiar::all_reduce<fiar::Float32>;
  std::vector<std::thread> threads;
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      fiar::Group group(memory, -1, rank, ranks, rank_bytes, buffer_bytes, 120, false,
                        [] { return false; });
      char* own = &out[2 * rank * bytes];
      const fiar::Operands operands{&in[rank * bytes],  own,         &in[(ranks + 1) * bytes],
                                    &in[ranks * bytes], own + bytes, 1e-5f, 0.0f, dtype == 2};
      // Each strategy follows each, and the one that was asked for comes last.
      for (const int is_other : {0, 1, 1, 0, 0}) {
        if (run(group, shape, atoi(argv[5]) != is_other, operands)) exit(3);
      }
    });
  }
  for (auto& thread : threads) thread.join();
  free(memory);
  return fwrite(out.data(), 1, out.size(), stdout) != out.size();
}
