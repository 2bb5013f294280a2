"""Redis or Valkey servers of a test's own, on free loopback ports."""

import contextlib
import shutil
import signal
import socket
import subprocess

import valkey

from waiting import wait_until


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


class Redis:
    """Keeps its data across `stop` and `start`."""

    def __init__(self, folder, *flags, password=None):
        folder.mkdir(exist_ok=True)
        program = shutil.which("valkey-server") or shutil.which("redis-server")
        assert program, "these tests need valkey-server or redis-server"
        self.port, self.bus_port = _free_ports(2)
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}"
        self.client = valkey.Valkey.from_url(self.url)
        settings = {"bind": "127.0.0.1", "port": self.port, "cluster-port": self.bus_port, "dir": folder, "save": ""}
        settings |= {"requirepass": password or "", "logfile": "log"}
        self._command = [program, *(part for name, value in settings.items() for part in (f"--{name}", str(value)))]
        self._command += flags
        self.start()

    def start(self):
        self._process = subprocess.Popen(self._command)
        wait_until(self._answers)

    def stop(self):
        self.client.save()
        self.kill()

    def kill(self):
        self.client.close()
        self._process.kill()
        self._process.wait()

    @contextlib.contextmanager
    def frozen(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def _answers(self):
        assert self._process.poll() is None, "the server did not start"
        with contextlib.suppress(valkey.ConnectionError):
            return self.client.ping()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()


@contextlib.contextmanager
def cluster(folder):
    """Three nodes that share the hash slots."""
    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(Redis(folder / f"node{index}", "--cluster-enabled", "yes")) for index in range(3)]
        for node, slots in zip(nodes, [(0, 5460), (5461, 10922), (10923, 16383)], strict=True):
            node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            for other in nodes:
                node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", other.port, other.bus_port)
        wait_until(lambda: all(b"cluster_state:ok" in node.client.execute_command("CLUSTER", "INFO") for node in nodes))
        yield nodes
