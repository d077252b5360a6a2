"""SGLang's server, with a stand-in for Mooncake's engine: memory moves over a Unix socket."""

import ctypes
import os
import runpy
import sys
import types
from multiprocessing.connection import Client, Listener
from threading import Thread

from sglang.srt.plugins import load_plugins


class TransferEngine:
    def initialize(self, *_):
        self.number = 1024 + os.getpid() % 60000
        Thread(target=_take_writes, args=[Listener(_path(self.number))], daemon=True).start()
        return 0

    def get_rpc_port(self):
        return self.number

    def register_memory(self, *_):
        return 0

    batch_register_memory = register_memory

    def batch_transfer_sync_write(self, peer, sources, targets, sizes):
        data = map(ctypes.string_at, map(int, sources), map(int, sizes))
        with Client(_path(peer.rpartition(":")[2])) as link:
            link.send(list(zip(map(int, targets), data, strict=True)))
            return link.recv()

    def transfer_sync_write(self, peer, *span):
        return self.batch_transfer_sync_write(peer, *([part] for part in span))


def _path(number):
    return f"{os.environ['WIRE_FOLDER']}/{number}"


def _take_writes(listener):
    while link := listener.accept():
        with link:
            for address, data in link.recv():
                ctypes.memmove(address, data, len(data))
            link.send(0)


# SGLang's processes import this module anew, as their main module.
sys.modules["mooncake"] = types.ModuleType("mooncake")
sys.modules["mooncake.engine"] = types.SimpleNamespace(TransferEngine=TransferEngine)
load_plugins()
from sglang.srt.disaggregation.mooncake.conn import MooncakeKVSender  # noqa: E402

MooncakeKVSender.supports_host_tensor_indices = False  # on 0.5.23, that needs CUDA

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
