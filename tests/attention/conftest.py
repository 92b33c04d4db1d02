import pytest


@pytest.fixture
def stock_flashinfer(monkeypatch):
    """Undoes the guard afterwards, which the product never does."""
    from fiar.attention import staging, staging_buffers, wrappers

    before = {cls: dict(vars(cls)) for cls in wrappers.wrapper_classes()}
    monkeypatch.setattr(staging_buffers, "_pools", {})
    monkeypatch.setattr(staging_buffers.this_thread, "buffers", staging_buffers.ThreadBuffers())
    yield
    staging_buffers.this_thread.buffers = None  # returned while their stream still exists
    staging._guarded_subclass.cache_clear()
    for cls, attributes in before.items():
        for name, value in dict(vars(cls)).items():
            if name not in attributes:
                delattr(cls, name)
            elif value is not attributes[name]:
                setattr(cls, name, attributes[name])


@pytest.fixture
def simulated_gpu(stock_flashinfer, monkeypatch):
    from tests.attention.gpus import SimulatedGpu

    return SimulatedGpu(monkeypatch)


@pytest.fixture
def real_gpu(stock_flashinfer):
    from tests.attention.gpus import RealGpu

    gpu = RealGpu()
    yield gpu
    gpu.finish()


@pytest.fixture(params=["simulated_gpu", pytest.param("real_gpu", marks=pytest.mark.gpu)])
def any_gpu(request):
    return request.getfixturevalue(request.param)
