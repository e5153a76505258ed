"""Real ranks on loopback."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

_OPTIONS = {"cwd": Path(__file__).parents[1], "text": True}
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1"} | (
    {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(count, module, *arguments):
    launch = [f"--nproc-per-node={count}", "--master-addr=127.0.0.1", f"--master-port={_free_port()}"]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, "-m", module, *map(str, arguments)]
    done = subprocess.run(
        command, env=os.environ | _ENVIRONMENT, capture_output=True, timeout=300, **_OPTIONS
    )
    assert done.returncode == 0, done.stderr
    return done


@contextmanager
def unsupervised_ranks(module, *arguments_by_rank):
    """With no launcher to stop the others when one fails, as on several machines."""
    environment = (
        os.environ
        | _ENVIRONMENT
        | {"MASTER_PORT": str(_free_port()), "WORLD_SIZE": str(len(arguments_by_rank))}
    )
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", module, *map(str, arguments)],
            env=environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            stderr=subprocess.PIPE,
            **_OPTIONS,
        )
        for rank, arguments in enumerate(arguments_by_rank)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()
