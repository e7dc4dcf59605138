"""Two nodes on one machine."""

import socket
from concurrent.futures import ThreadPoolExecutor


def two_nodes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        endpoint = f"launcher.rdzv_endpoint=127.0.0.1:{free.getsockname()[1]}"
    return "launcher=torchrun", "launcher.nproc_per_node=1", "launcher.min_nodes=2", endpoint


def side_by_side(function, *arguments):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(function, arguments))
