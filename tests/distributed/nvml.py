"""A stand-in for libnvidia-ml alone: nvidia-ml-py's functions and structures are the real ones."""

import ctypes
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import pynvml

CLUSTER = bytes(range(1, 17))


@dataclass
class Card:
    uuid: str
    cluster: bytes = CLUSTER
    clique: int = 7
    state: int = pynvml.NVML_GPU_FABRIC_STATE_COMPLETED
    status: int = pynvml.NVML_SUCCESS
    fabric_error: int = pynvml.NVML_SUCCESS
    no_access_to: tuple = ()


class Library:
    """Each method is the C function of that name. A handle is a card's index plus one."""

    def __init__(self, cards, lacks):
        self.cards, self.lacks, self.users = cards, lacks, 0

    def function(self, name):
        if name in self.lacks:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
        return lambda *arguments: getattr(self, name)(*arguments) or pynvml.NVML_SUCCESS

    def card(self, handle):
        assert self.users > 0
        return self.cards[ctypes.cast(handle, ctypes.c_void_p).value - 1]

    def nvmlInitWithFlags(self, flags):
        self.users += 1

    def nvmlShutdown(self):
        self.users -= 1

    def nvmlSystemGetDriverVersion(self, text, size):
        text.value = b"580.65.06"

    def nvmlDeviceGetCount_v2(self, count):
        count._obj.value = len(self.cards)

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        ctypes.c_void_p.from_buffer(handle._obj).value = index.value + 1

    def nvmlDeviceGetHandleByUUID(self, uuid, handle):
        for index, card in enumerate(self.cards):
            if card.uuid.encode() == uuid.value:
                return self.nvmlDeviceGetHandleByIndex_v2(ctypes.c_uint(index), handle)
        return pynvml.NVML_ERROR_NOT_FOUND

    def nvmlDeviceGetUUID(self, handle, text, size):
        text.value = self.card(handle).uuid.encode()

    def nvmlDeviceGetP2PStatus(self, handle, peer, capability, status):
        refused = self.card(peer).uuid in self.card(handle).no_access_to
        status._obj.value = pynvml.NVML_P2P_STATUS_NOT_SUPPORTED if refused else 0

    def nvmlDeviceGetGpuFabricInfoV(self, handle, reference):
        fabric = reference._obj
        assert fabric.version & 0xFFFFFF == ctypes.sizeof(fabric), "a version holds its size"
        return self.nvmlDeviceGetGpuFabricInfo(handle, reference)

    def nvmlDeviceGetGpuFabricInfo(self, handle, reference):
        card, fabric = self.card(handle), reference._obj
        ctypes.memmove(ctypes.addressof(fabric) + type(fabric).clusterUuid.offset, card.cluster, 16)
        fabric.cliqueId, fabric.state, fabric.status = card.clique, card.state, card.status
        return card.fabric_error


@contextmanager
def driver(*cards, lacks=()):
    library = Library(cards, lacks)
    with mock.patch.multiple(
        pynvml, _LoadNvmlLibrary=lambda: None, _nvmlGetFunctionPointer=library.function
    ):
        yield
    assert library.users == 0, "NVML was left initialised"


@contextmanager
def no_driver():
    missing = pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    with mock.patch.object(pynvml, "_LoadNvmlLibrary", side_effect=missing):
        yield
