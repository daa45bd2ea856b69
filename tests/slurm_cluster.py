"""A real one-node Slurm cluster for tests. It needs neither root nor cgroups, and listens only on loopback."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.helpers import wait_for

PATH = os.environ["PATH"] + os.pathsep + "/usr/sbin"
HOST = socket.gethostname().split(".")[0]
NSS_WRAPPER = "libnss_wrapper.so"
PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun", "squeue", "scancel", "scontrol", "sinfo")
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
PlugStackConfig={home}/no-plugins.conf
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 CPUs=4
PartitionName=main Nodes=node Default=YES MaxTime=INFINITE State=UP
PartitionName=short Nodes=node MaxTime=1 State=UP
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=spare Nodes=node PriorityTier=0 GraceTime=300 State=UP
"""


class Cluster:
    def __init__(self, home):
        self.home = home
        self.env = {"SLURM_CONF": str(home / "slurm.conf"), "PATH": PATH}
        # Slurm binds to the address of the machine's name, so nss_wrapper makes that loopback, in a container too.
        (home / "hosts").write_text(f"127.0.0.1 localhost {socket.gethostname()} {HOST}\n")
        self.env |= {"LD_PRELOAD": NSS_WRAPPER, "NSS_WRAPPER_HOSTS": str(home / "hosts")}

    def run(self, *words, check=True):
        done = subprocess.run(words, env=os.environ | self.env, capture_output=True, text=True, timeout=60)
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def queue(self):
        """Return the state of each job in the queue, by job ID."""
        return dict(line.split() for line in self.run("squeue", "-h", "-r", "-o", "%i %T").splitlines())

    def clear(self):
        self.run("scancel", "--user", getpass.getuser(), check=False)
        wait_for(lambda: not self.queue(), 60)

    def processes(self):
        """Return the processes of the daemons and of the jobs. A job is not a child of a daemon."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                # slurmstepd writes its title over its environment, but stays in the daemons' folder.
                paths = Path(process.environ().get("SLURM_CONF", "")), Path(process.cwd())
                if process.pid != os.getpid() and any(path.is_relative_to(self.home) for path in paths):
                    found.append(process)
        return found


def _free_ports():
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]


def _stop(daemon):
    daemon.terminate()
    with suppress(subprocess.TimeoutExpired):
        daemon.wait(10)
    daemon.kill()
    daemon.wait()


def _kill_remaining_processes(cluster):
    for process in cluster.processes():
        with suppress(psutil.Error):
            process.kill()


@contextmanager
def one_node():
    preload_error = subprocess.run(["true"], env=os.environ | {"LD_PRELOAD": NSS_WRAPPER}, capture_output=True).stderr
    if preload_error or not all(shutil.which(program, path=PATH) for program in PROGRAMS):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs slurmctld, slurmd, munge and libnss-wrapper")
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))  # a socket's path must be short
        cluster = Cluster(home)
        for folder in ("state", "spool"):
            (home / folder).mkdir()
        (home / "munge.key").touch(0o600)
        (home / "munge.key").write_bytes(os.urandom(128))
        text = CONFIGURATION.format(home=home, host=HOST, user=getpass.getuser(), ports=_free_ports())
        (home / "slurm.conf").write_text(text)
        log = stack.enter_context((home / "daemons.log").open("w"))
        stack.callback(_kill_remaining_processes, cluster)

        def start(*command):
            daemon = subprocess.Popen(command, env=os.environ | cluster.env, stdout=log, stderr=log, cwd=home)
            stack.callback(_stop, daemon)

        files = dict(socket="socket", key_file="key", pid_file="pid", seed_file="seed", log_file="log")
        path_options = [f"--{option.replace('_', '-')}={home}/munge.{suffix}" for option, suffix in files.items()]
        try:
            start("munged", "--foreground", "--force", *path_options)
            wait_for((home / "munge.socket").exists, 30)
            start("slurmctld", "-D")
            start("slurmd", "-D", "-N", "node")
            wait_for(lambda: "idle" in cluster.run("sinfo", "-h", "-o", "%T", check=False).split(), 30)
        except AssertionError:
            pytest.fail(f"Slurm did not start:\n{(home / 'daemons.log').read_text()[-2000:]}")
        stack.callback(cluster.clear)
        yield cluster
