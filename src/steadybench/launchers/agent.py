"""Jobs for the process that speaks for a node: torch's elastic agent, and the store that the nodes share.

The agent finds the other nodes and numbers the ranks. The ranks themselves are ordinary workers, started by the
launcher, so the agent has nothing to poll and sleeps while they measure.
"""

import json
import os
import socket
import threading
import time
import zlib
from contextlib import suppress
from datetime import timedelta
from typing import Any

from torch._C._distributed_c10d import PrefixStore, TCPStore
from torch.distributed import DistError
from torch.distributed.elastic.agent.server.api import SimpleElasticAgent, WorkerGroup, WorkerSpec
from torch.distributed.elastic.rendezvous import RendezvousError, RendezvousParameters
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler

from steadybench.config.torchrun import TorchrunConfig
from steadybench.core.errors import PointFailure
from steadybench.measure.session import Session

_CHUNK = 2**22  # the store refuses a value over 8 MiB
_LEAVE_SECONDS = 5


class _Agent(SimpleElasticAgent):
    def gather(self) -> WorkerGroup:
        group = self.get_worker_group()
        self._initialize_workers(group)
        group.spec.rdzv_handler.shutdown()  # no node may join later, and its heartbeat would run during the calls
        return group

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        return {worker.local_rank: worker_group.spec.args[worker.local_rank] for worker in worker_group.workers}

    def _not_ours(self, *arguments: Any, **options: Any) -> Any:
        raise NotImplementedError("the launcher watches and stops the ranks")

    _stop_workers = _monitor_workers = _shutdown = _not_ours


def _host(config: TorchrunConfig) -> TCPStore | None:
    """The endpoint's store, unless that is another node's to host.

    torch would listen on every interface. Its rendezvous takes over this one, which keeps loopback to loopback.
    """
    host, port = config.address
    given = config.rdzv_configs
    must = given.get("rank", 0) == 0 if config.rdzv_backend == "static" else given.get("is_host")
    if must is not None and not must:
        return None
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        if not (config.on_loopback or must):
            socket.create_server((host, 0), family=family).close()  # fails unless the address is this node's
        listener = socket.create_server((host if config.on_loopback else "", port), family=family)
    except OSError as error:
        if config.spans_nodes and not isinstance(error, socket.gaierror):
            return None
        raise PointFailure(
            f"launcher.rdzv_endpoint={config.rdzv_endpoint} cannot be opened: {error.strerror}. "
            "Choose another host or port."
        ) from None
    port = listener.getsockname()[1]
    return TCPStore(
        host, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )


class Node:
    def __init__(self, session: Session, pids: list[int]) -> None:
        config = session.experiment.launcher
        assert isinstance(config, TorchrunConfig)
        self.config, self._session = config, session
        self._server: TCPStore | None = None
        self.round = 0  # of exchanges
        self._leaving = threading.Lock()
        deadline = time.monotonic() + config.patience
        while not self._try_to_meet(pids, deadline):
            if time.monotonic() > deadline:
                raise PointFailure(
                    f"The {config.min_nodes} nodes did not meet at {config.rdzv_endpoint} in {config.patience} "
                    "seconds. Run the same command on each, check that they can reach that address, or raise "
                    "launcher.rdzv_timeout.",
                    "timeout",
                )
            time.sleep(0.2)
        if config.spans_nodes:
            session.cleanup.callback(self._leave, self.store)
            threading.Thread(target=self._await_failure, args=(self._connect(),), daemon=True).start()

    def _try_to_meet(self, pids: list[int], deadline: float) -> bool:
        """False also when the endpoint still serves the trial before this one, or has just stopped."""
        config = self.config
        self._server = self._server or _host(config)
        self.address = host, port = config.address[0], self._server.port if self._server else config.address[1]
        left = max(1, round(deadline - time.monotonic()))
        settings = {"rank": 0, "read_timeout": min(left, 60), "last_call_timeout": 1, **config.rdzv_configs}
        settings |= {"timeout": left, "join_timeout": left, "is_host": self._server is not None}
        parameters = RendezvousParameters(
            config.rdzv_backend,
            f"[{host}]:{port}" if ":" in host else f"{host}:{port}",
            config.rdzv_id,
            config.min_nodes,
            config.min_nodes,
            local_addr=config.local_addr or ("127.0.0.1" if config.on_loopback else None),
            **settings,
        )
        try:
            if not self._server:
                socket.create_connection(self.address, timeout=left).close()  # torch would wait long, and loudly
            handler = get_rendezvous_handler(parameters)
            spec = WorkerSpec("rank", len(pids), handler, entrypoint="steadybench", args=tuple(pids), max_restarts=0)
            self.group = _Agent(spec).gather()
            self.store = self._connect()
            return bool(self.store.add("arrived", 1) <= config.min_nodes)
        except (OSError, DistError, RendezvousError) as error:
            if not config.spans_nodes:
                raise
            if not isinstance(error, ConnectionRefusedError):
                print(f"The nodes have not met: {error}")
            return False

    def _connect(self) -> Any:
        return PrefixStore("steadybench", TCPStore(*self.address, timeout=timedelta(seconds=self.config.patience)))

    def _await_failure(self, store: Any) -> None:
        """Sleeps until some node announces one. The first stands for all nodes."""
        try:
            store.wait(["failure"], timedelta(days=20))
            failure = PointFailure(*json.loads(store.get("failure")))
            self._leave(store)
        except DistError:
            failure = PointFailure(
                f"The node at {self.config.rdzv_endpoint} left before the trial had ended. See its own output.",
                "crashed",
            )
        self._session.abandon(failure)

    def _leave(self, store: Any) -> None:
        """The store ends with its host, so the host leaves last."""
        with self._leaving, suppress(DistError):
            store.set(f"left/{self.group.group_rank}", "")
            if self._server:
                nodes = [f"left/{node}" for node in range(self.config.min_nodes)]
                store.wait(nodes, timedelta(seconds=_LEAVE_SECONDS))


def meet(session: Session, pids: list[int]) -> list[dict[str, str]]:
    """Job: wait for the other nodes, and give torchrun's environment variables for each rank of this one."""
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # the ranks use the endpoint's store, not a second one
    node = session.kept = Node(session, pids)
    shared = {
        "MASTER_ADDR": node.address[0],
        "MASTER_PORT": node.address[1],
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_RUN_ID": node.group.spec.rdzv_handler.get_run_id(),
        "GROUP_RANK": node.group.group_rank,
        "GROUP_WORLD_SIZE": node.group.group_world_size,
        "LOCAL_WORLD_SIZE": len(pids),
    }
    ranks = [
        shared | {"RANK": worker.global_rank, "LOCAL_RANK": worker.local_rank, "WORLD_SIZE": worker.world_size}
        for worker in node.group.workers
    ]
    return [{name: str(value) for name, value in rank.items()} for rank in ranks]


def exchange(session: Session, value: Any) -> list[Any]:
    """Job: every node's value, in the nodes' order."""
    node: Node = session.kept
    node.round += 1
    data, key = zlib.compress(json.dumps(value).encode()), f"{node.round}/{node.group.group_rank}"
    starts = range(0, len(data), _CHUNK)
    try:
        for index, start in enumerate(starts):
            node.store.set(f"{key}/{index}", data[start : start + _CHUNK])
        node.store.set(key, str(len(starts)))
        return [_read(node.store, f"{node.round}/{other}") for other in range(node.config.min_nodes)]
    except DistError as error:
        raise PointFailure("Another node stopped answering. See its own output.", "crashed") from error


def _read(store: Any, key: str) -> Any:
    chunks = [store.get(f"{key}/{index}") for index in range(int(store.get(key)))]
    return json.loads(zlib.decompress(b"".join(chunks)))


def announce(session: Session, message: str, status: str) -> None:
    """Job: end the trial on every node."""
    session.kept.store.compare_set("failure", "", json.dumps([message, status]))
