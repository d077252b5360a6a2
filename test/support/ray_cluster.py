"""A Ray cluster on this host's loopback. As a program, it scores a file and kills an actor."""

import os
import signal
import sys
from pathlib import Path
from unittest import mock


def start(**options):
    # The first keeps Ray to the loopback, on Linux too.
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
    import ray
    from ray._private.node import Node

    # Even with reports off, Ray's API server asks the clouds' metadata addresses where it runs.
    with mock.patch.object(Node, "start_api_server"):
        ray.init("local", object_store_memory=80 * 2**20, **options)


if __name__ == "__main__":
    url, folder = sys.argv[1], Path(sys.argv[2])
    start(num_cpus=4)
    import ray

    from sglang_ext import TableScorer

    class Mortal(TableScorer):
        def __init__(self):
            super().__init__(url, top_k=2)
            (folder / f"actor.{os.getpid()}").touch()

        def __call__(self, table):
            scored = super().__call__(table)
            if 33 in table["id"].to_pylist() and not (folder / "killed").exists():
                (folder / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return scored

    rows = ray.data.read_parquet(str(folder / "in.parquet")).repartition(6)
    pool = ray.data.ActorPoolStrategy(size=2)
    scored = rows.map_batches(Mortal, batch_format="pyarrow", batch_size=5, compute=pool)
    scored.write_parquet(str(folder / "out"))
