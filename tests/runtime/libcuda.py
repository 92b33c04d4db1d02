"""Stand-ins for the driver's functions. The types and constants are cuda-bindings' own."""

import ctypes
from unittest import mock

from cuda.bindings import driver


def as_libcuda(stand_in):
    names = [name for name in dir(stand_in) if name.startswith("cu")]
    return mock.patch.multiple(driver, **{name: getattr(stand_in, name) for name in names})


class PeerMemory:
    """GPU memory in this process. Stores through a mapping vanish if `loses_stores`."""

    def __init__(self, loses_stores=False, maps=True):
        self.loses_stores, self.maps, self.held = loses_stores, maps, {}
        self.nowhere = ctypes.create_string_buffer(1024)

    def cuMemAlloc(self, size_bytes):
        memory = ctypes.create_string_buffer(b"\xff" * size_bytes)
        self.held[ctypes.addressof(memory)] = memory
        return 0, driver.CUdeviceptr(ctypes.addressof(memory))

    def cuMemFree(self, address):
        del self.held[int(address)]

    def cuMemsetD32(self, address, value, count):
        (ctypes.c_uint32 * count).from_address(int(address))[:] = [value] * count
        return (0,)

    def cuMemcpyDtoH(self, array, address, size_bytes):
        ctypes.memmove(array.ctypes.data, int(address), size_bytes)
        return (0,)

    def cuIpcGetMemHandle(self, address):
        handle = driver.CUipcMemHandle()
        ctypes.c_uint64.from_address(handle.getPtr()).value = int(address)
        return 0, handle

    def cuIpcOpenMemHandle(self, handle, flags):
        if not self.maps:
            return driver.CUresult.CUDA_ERROR_PEER_ACCESS_UNSUPPORTED, None
        address = ctypes.c_uint64.from_address(handle.getPtr()).value
        return 0, ctypes.addressof(self.nowhere) if self.loses_stores else address

    def cuIpcCloseMemHandle(self, address):
        return (0,)

    def cuCtxSynchronize(self):
        return (0,)
