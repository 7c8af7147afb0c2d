"""Lets tests share the seconds that a worker spends on importing torch.

A server imports what a worker would, and forks a worker for each request. That worker is a process
of its own, with its own session, so it is killed, paused and blamed like any other. Each
environment has its own server. The tests of the tutorial, the Action, installing and interrupting
start their workers as users do.

Run as a script, this is the command line with such workers; or with `serve`, a server.
"""

import fcntl
import hashlib
import os
import pickle
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

from tritonbench_attn.process import supervisor

FOLDER = "TEST_FORK_FOLDER"  # holds the servers' sockets; they end when it is removed
# These differ among tests, and nothing reads them as it is imported.
_CHANGING = ("PYTEST_CURRENT_TEST", "PYTEST_XDIST_WORKER", "PWD", "TRITONBENCH_ATTN_CACHE_DIR")
_SHARED_ARCHS = (None, "sm_90")  # the others are too rare to be worth a server's memory
_IDLE_SECONDS = 240
_start_anew = supervisor.start_process


def install():
    supervisor.start_process = _start


def _start(config, descriptors, environment):
    lasting = {name: value for name, value in environment.items() if name not in _CHANGING}
    is_one_tests_own = any("/pytest-" in value for value in lasting.values())
    is_rare = is_one_tests_own or config.arch not in _SHARED_ARCHS
    if FOLDER not in environment or is_rare:
        return _start_anew(config, descriptors, environment)
    key = repr((sorted(lasting.items()), config.worker_modules, config.arch, config.interpret))
    address = os.path.join(environment[FOLDER], hashlib.sha256(key.encode()).hexdigest()[:16])
    with open(f"{address}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        connection = _connect(address, config, lasting)
    return _Forked(connection, descriptors, environment)


def _connect(address, config, environment):
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    if connection.connect_ex(address):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(address)
            listener.listen(64)
            server = subprocess.Popen(
                [sys.executable, "-P", "-u", __file__, "serve", str(listener.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                env=environment,
                cwd="/",
                start_new_session=True,
            )
        with server.stdin:
            pickle.dump(config, server.stdin)
        connection.connect(address)
    return connection


class _Forked:
    """The part of `subprocess.Popen` that the supervisor uses."""

    def __init__(self, connection, descriptors, environment):
        (their_input, our_input), (our_output, their_output) = os.pipe(), os.pipe()
        changing = {name: environment[name] for name in _CHANGING if name in environment}
        request = pickle.dumps((os.getcwd(), changing))
        socket.send_fds(connection, [request], [their_input, their_output, *descriptors])
        os.close(their_input)
        os.close(their_output)
        self.stdin, self.stdout = os.fdopen(our_input, "wb"), os.fdopen(our_output, "rb")
        self.pid, self.returncode = int(connection.recv(32)), None
        self._connection, self._reading = connection, threading.Lock()

    def wait(self, timeout):
        with self._reading:
            if self.returncode is None:
                if not select.select([self._connection], [], [], timeout)[0]:
                    raise subprocess.TimeoutExpired("worker", timeout)
                self.returncode = int(self._connection.recv(32))
                self._connection.close()
        return self.returncode

    def poll(self):
        try:
            return self.wait(0)
        except subprocess.TimeoutExpired:
            return None

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


def _serve(listener):
    from tritonbench_attn.emulator import virtual_gpu
    from tritonbench_attn.process.startup import import_modules

    # A process cannot fork once it has used CUDA, so each worker starts the virtual GPU itself.
    config, start = pickle.load(sys.stdin.buffer), virtual_gpu._start
    virtual_gpu._start = lambda target: None
    import_modules(config)
    virtual_gpu.install = lambda target, interprets: start(target)

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    address, idle = listener.getsockname(), 0
    while os.path.exists(address) and idle < _IDLE_SECONDS:
        idle += 1
        if select.select([listener], [], [], 1)[0]:
            connection, idle = listener.accept()[0], 0
            if os.fork() == 0:
                listener.close()
                _fork_a_worker(connection)
                return
            connection.close()
    Path(address).unlink(missing_ok=True)


def _fork_a_worker(connection):
    """This process stays behind as the worker's parent, to pass on how it ended."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    request, descriptors, _, _ = socket.recv_fds(connection, 1 << 16, 4)
    if worker := os.fork():
        connection.send(b"%d" % worker)
        for descriptor in descriptors:
            os.close(descriptor)
        _, status = os.waitpid(worker, 0)
        try:
            connection.send(b"%d" % os.waitstatus_to_exitcode(status))
        finally:
            os._exit(0)
    os.setsid()
    connection.close()
    lifeline, output, *own = descriptors
    for standard, descriptor in enumerate((lifeline, output, output)):
        os.dup2(descriptor, standard)
    os.close(lifeline)
    os.close(output)
    folder, changing = pickle.loads(request)
    os.chdir(folder)
    os.environ.update(changing)
    sys.argv[1:] = map(str, own)
    runpy.run_module("tritonbench_attn.process", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        _serve(socket.socket(fileno=int(sys.argv[2])))
    else:
        from tritonbench_attn.cli.main import main

        install()
        sys.exit(main())
