"""Two hosts made of namespaces, with a cable between them and no other network, and their ssh and Slurm.

Each has its own network, name, processes, /run and /dev/shm. They share the other files, as over NFS.
"""

import contextlib
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from helpers import HANG, eventually

ADDRESSES = {"alpha": "10.77.0.1", "beta": "10.77.0.2"}
GPUS = 2
"""That Slurm believes each node has."""
_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"


def require(*programs):
    if missing := [name for name in programs if not shutil.which(name, path=_PATH)]:
        pytest.skip(f"needs {', '.join(missing)}; .ci/run installs them")


class Host:
    def __init__(self, name):
        self.name = name
        spaces = ["--net", "--uts", "--mount", "--ipc", "--pid", "--fork", "--mount-proc", "--kill-child"]
        # Its first process ends when this one does, and takes every other with it.
        self._outer = subprocess.Popen(["unshare", *spaces, "bash", "-c", "read"], stdin=subprocess.PIPE)
        self.pid = eventually(psutil.Process(self._outer.pid).children)[0].pid
        eventually(lambda: psutil.Process(self.pid).name() == "bash")

    def command(self, *words, cwd="/"):
        return ["nsenter", "--target", str(self.pid), "--all", f"--wdns={cwd}", *map(str, words)]

    def run(self, *words, status=0, cwd="/", **options):
        result = subprocess.run(
            self.command(*words, cwd=cwd), capture_output=True, text=True, timeout=HANG, **options
        )
        assert status is None or result.returncode == status, result.stdout + result.stderr
        return result

    def start(self, *words, cwd="/"):
        pipe = subprocess.PIPE
        return subprocess.Popen(self.command(*words, cwd=cwd), stdout=pipe, stderr=pipe, text=True)

    def shell(self, script):
        return self.run("sh", "-ec", script, env=os.environ | {"PATH": _PATH}).stdout

    def processes(self, pattern):
        return self.run("pgrep", "-f", pattern, status=None).stdout.split()

    @contextlib.contextmanager
    def own(self, path, replacement):
        """This host alone sees `replacement` at `path`."""
        self.run("mount", "--bind", replacement, path)
        try:
            yield
        finally:
            self.run("umount", "--lazy", path)

    def close(self):
        self._outer.communicate()


@contextlib.contextmanager
def network(folder):
    require("unshare", "nsenter", "ip", "ss", "pgrep")
    if os.geteuid() or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        pytest.skip("needs root, and the right to make namespaces")
    names = "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
    (folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
    with contextlib.ExitStack() as stack:
        alpha, beta = (stack.enter_context(contextlib.closing(Host(name))) for name in ADDRESSES)
        # The cable's ends have different names, and each host has Docker's bridge at the same address.
        cable = f"link add eth0 netns {alpha.pid} type veth peer name ens5 netns {beta.pid}"
        for host in (alpha, beta):
            host.shell("ip link add docker0 type veth peer name veth0; ip link set veth0 up")
        subprocess.run([shutil.which("ip", path=_PATH), *cable.split()], check=True)
        for host, end in ((alpha, "eth0"), (beta, "ens5")):
            host.shell(
                f"""
                hostname {host.name}
                mount -t tmpfs none /run; mount -t tmpfs none /dev/shm
                mount --bind {shlex.quote(str(folder / "hosts"))} /etc/hosts
                ip address add 172.17.0.1/16 dev docker0; ip link set docker0 up
                ip address add {ADDRESSES[host.name]}/24 dev {end}; ip link set {end} up
                ip link set lo up
                """
            )
        # The kernel marks a link as running a moment after both of its ends are up.
        eventually(lambda: "state UP" in alpha.shell("ip link show eth0"))
        eventually(lambda: "state UP" in beta.shell("ip link show ens5"))
        yield alpha, beta


def start_ssh(hosts, folder):
    require("sshd", "ssh", "ssh-keygen")
    key = folder / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    (folder / "known").write_text(f"* {key.with_suffix('.pub').read_text()}")
    (folder / "ssh_config").write_text(f"IdentityFile {key}\nUserKnownHostsFile {folder}/known\n")
    (folder / "sshd_config").write_text(
        f"HostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\nUsePAM yes\n"
        f"PasswordAuthentication no\nKbdInteractiveAuthentication no\nSetEnv HOME={folder}\n"
    )
    for host in hosts:
        host.shell(
            f"mount --bind {folder}/ssh_config /etc/ssh/ssh_config; mkdir /run/sshd\n"
            f"$(command -v sshd) -f {folder}/sshd_config -o ListenAddress={ADDRESSES[host.name]}"
        )
    for host in hosts:
        eventually(lambda host=host: hosts[0].run("ssh", host.name, "true", status=None).returncode == 0)


def start_slurm(hosts, folder):
    """The controller is on the first host. Returns the file that $SLURM_CONF must name."""
    require("slurmctld", "slurmd", "sbatch", "munged")
    key, conf = folder / "munge.key", folder / "slurm.conf"
    key.write_bytes(os.urandom(128))
    key.chmod(0o600)
    conf.write_text(
        f"""
        ClusterName=test
        SlurmctldHost={hosts[0].name}
        SlurmUser=root
        StateSaveLocation=/run/state
        SlurmdSpoolDir=/run/spool
        SlurmctldLogFile={folder}/controller.log
        SlurmdLogFile={folder}/%n.log
        TmpFS=/run
        ProctrackType=proctrack/linuxproc
        TaskPlugin=task/none
        SelectType=select/cons_tres
        SelectTypeParameters=CR_CPU
        SlurmdParameters=config_overrides
        SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
        KillWait=90
        GresTypes=gpu
        NodeName={",".join(ADDRESSES)} CPUs=8 Gres=gpu:{GPUS}
        PartitionName=main Nodes=ALL Default=YES
        """
    )
    (folder / "gres.conf").write_text(f"Name=gpu File=/run/gpu[0-{GPUS - 1}]\n")
    for host in hosts:
        host.shell(
            f"""
            export SLURM_CONF={conf}; mkdir /run/munge /run/state /run/spool
            for i in $(seq 0 {GPUS - 1}); do mknod /run/gpu$i c 1 3; done
            munged --force --key-file={key} --log-file=/run/munge/log --seed-file=/run/munge/seed
            {"slurmctld" if host is hosts[0] else ""}
            slurmd
            """
        )
    listing = f"SLURM_CONF={conf} sinfo --noheader --states=idle --format=%D"
    eventually(lambda: hosts[0].shell(listing).strip() == str(len(hosts)))
    return Path(conf)
