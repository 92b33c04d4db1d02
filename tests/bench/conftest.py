from tests.attention.conftest import real_gpu, simulated_gpu, stock_flashinfer  # noqa: F401
