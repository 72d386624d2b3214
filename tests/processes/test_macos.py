"""A node on a Python that lacks what macOS lacks, and has its F_FULLFSYNC."""

from broker.client.blocking import connect
from tests.processes.api import Api

AS_ON_MACOS = """
import errno, fcntl, os, resource, socket, sys
import psutil, tempfile

for name in "fdatasync posix_fadvise posix_fallocate O_TMPFILE eventfd sched_getaffinity".split():
    delattr(os, name)
del socket.TCP_INFO
tempfile._O_TMPFILE_WORKS = False
real_fcntl, real_fsync, real_setrlimit = fcntl.fcntl, os.fsync, resource.setrlimit
fcntl.F_FULLFSYNC = 51
syncs = os.open(os.environ["SYNCS"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def control(file, command, *rest):
    if command != fcntl.F_FULLFSYNC:
        return real_fcntl(file, command, *rest)
    real_fsync(file)
    os.write(syncs, b"full ")


def set_limit(which, limits):
    if limits[0] > 10240:
        raise ValueError("current limit exceeds maximum limit")
    real_setrlimit(which, limits)


def hide_proc(event, arguments):
    # Only from the broker: psutil has a way of its own on each system.
    if event == "open" and str(arguments[0]).startswith(("/proc", "/sys")):
        if "psutil" not in sys._getframe(1).f_code.co_filename:
            raise FileNotFoundError(errno.ENOENT, "no such file", arguments[0])


fcntl.fcntl, resource.setrlimit = control, set_limit
os.fsync = lambda file: os.write(syncs, b"weak ")
real_setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
sys.addaudithook(hide_proc)
"""


def test_a_cluster_serves_and_syncs_fully(start_cluster, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(AS_ON_MACOS)
    syncs = tmp_path / "syncs"
    monkeypatch.setenv("SYNCS", str(syncs))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    cluster = start_cluster(http=True)
    bodies = [b"small", bytes(1 << 20)] * 5
    with connect(cluster.url) as client:
        queue = client.declare_queue("q", type="quorum")
        for body in bodies:
            before = syncs.stat().st_size
            queue.publish(body)
            assert syncs.stat().st_size > before
        for node in cluster.nodes:
            node.kill()
        cluster.restart(*cluster.nodes)
        assert [message.body for message in queue.peek(20)] == bodies
    assert set(syncs.read_text().split()) == {"full"}
    for figures in Api(cluster.nodes[0]).get("nodes"):
        assert 0 < figures["mem_used"] < figures["mem_limit"]
    assert not any("Traceback" in node.log() for node in cluster.nodes)
