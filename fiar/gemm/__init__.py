"""A GEMM for a few tokens, which streams its weight while an all-reduce is still running."""
