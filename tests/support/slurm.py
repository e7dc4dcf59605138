"""A real Slurm of one node, on loopback, with its own key, sockets and state."""

import ipaddress
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from support.commands import wait_for

_PATH = f"{os.environ['PATH']}:/usr/sbin"
_PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun", "squeue", "scancel", "scontrol", "sinfo")
# It keeps no accounts, so sacct does not work. Jobs of `urgent` preempt the others.
_CONFIG = """\
ClusterName=test
SlurmctldHost={host}({address})
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
KillWait=5
NodeName=node NodeHostname={host} NodeAddr={address} CPUs=4
PartitionName=DEFAULT Nodes=node PriorityTier=1
PartitionName=main Default=YES
PartitionName=patient PreemptMode=REQUEUE GraceTime=5
PartitionName=urgent PriorityTier=2
"""


def _address():
    """Slurm's daemons listen either everywhere or where the machine's name leads."""
    with suppress(OSError):
        return socket.gethostbyname(socket.gethostname())
    return "0.0.0.0"


def why_not():
    """The reason that no cluster can start here, if there is one."""
    if missing := [name for name in _PROGRAMS if not shutil.which(name, path=_PATH)]:
        return f"it needs {', '.join(missing)} (apt install slurm-wlm)"
    if os.getuid():
        return "slurmd needs root"
    if not ipaddress.ip_address(_address()).is_loopback:
        return "this machine's name is not a loopback address, so Slurm would listen on the network"
    return None


class Slurm:
    def __init__(self, folder):
        self.folder = folder
        own = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "SBATCH_"))}
        self.env = own | {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": _PATH}

    def __call__(self, *words, check=True):
        done = subprocess.run(words, env=self.env, cwd=self.folder, capture_output=True, text=True, timeout=60)
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def jobs(self):
        """The state of each job that has not ended."""
        return dict(map(str.split, self("squeue", "--array", "--noheader", "--format=%i %T").splitlines()))

    def processes(self):
        """The daemons, the steps and the jobs, orphans included."""
        found = psutil.process_iter(["environ"])
        marked = [p for p in found if (p.info["environ"] or {}).get("SLURM_CONF") == self.env["SLURM_CONF"]]
        family = set(marked)
        for process in marked:  # Slurm's helpers have no environment
            with suppress(psutil.NoSuchProcess):
                family.update(process.children(), [p for p in process.parents()[:1] if p.name() == "slurmstepd"])
        return family

    def _start(self, *words):
        with (self.folder / f"{words[0]}.log").open("w") as log:
            return subprocess.Popen(words, env=self.env, cwd=self.folder, stdout=log, stderr=log)


def _end(slurm, daemons):
    for process in slurm.processes():
        with suppress(psutil.NoSuchProcess):
            process.kill()
    for daemon in daemons:
        daemon.kill()
        daemon.wait()


def _free_ports(address):
    with socket.create_server((address, 0)) as first, socket.create_server((address, 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]


@contextmanager
def running():
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))  # short, for the sockets
        folder.chmod(0o755)  # munged wants its socket to be in reach of all
        slurm, daemons, address = Slurm(folder), [], _address()
        stack.callback(_end, slurm, daemons)
        for name in ("state", "spool"):
            (folder / name).mkdir()
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        host = socket.gethostname().partition(".")[0]
        config = _CONFIG.format(folder=folder, host=host, address=address, ports=_free_ports(address))
        (folder / "slurm.conf").write_text(config)
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        daemons.append(slurm._start("munged", "--foreground", f"--socket={folder}/munge.socket", *files))
        try:
            wait_for((folder / "munge.socket").exists, 30)
            daemons += [slurm._start("slurmctld", "-D"), slurm._start("slurmd", "-D", "-N", "node")]
            wait_for(lambda: slurm("sinfo", "--noheader", "--partition=main", "--format=%T", check=False) == "idle", 60)
        except AssertionError as error:
            error.add_note("\n".join(log.read_text() for log in folder.glob("*.log")))
            raise
        yield slurm
