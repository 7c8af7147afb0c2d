"""Lets tests share the seconds that a worker spends on importing torch.

A server imports what a worker would, and forks a worker for each request. That worker is a process
of its own, with its own session, so it is killed, paused and blamed like any other. Each
environment has its own server, but for the parts of it that can be set after the fork. The tests of
the tutorial, the Action, installing and interrupting start their workers as users do.

Run as a script, this is the command line with such workers; or with `serve`, a server.
"""

import fcntl
import gc
import hashlib
import importlib
import json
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
_SIMULATION = "TEST_SIMULATED_GPU"  # see clock/simulation.py
# On a test's own path, modules with these names would stand in for those that a server has loaded.
_IMPORTED_AHEAD = ("sitecustomize", "torch", "triton")
_IDLE_SECONDS = 90
_start_anew = supervisor.start_process


def install():
    supervisor.start_process = _start


def _start(config, descriptors, environment):
    lasting = _lasting(environment)
    if FOLDER not in environment or any(map(_is_one_tests_own, lasting.values())):
        return _start_anew(config, descriptors, environment)
    key = repr((sorted(lasting.items()), config.worker_modules, config.arch, config.interpret))
    address = os.path.join(environment[FOLDER], hashlib.sha256(key.encode()).hexdigest()[:16])
    with open(f"{address}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        connection = _connect(address, config, lasting)
    changing = {name: value for name, value in environment.items() if lasting.get(name) != value}
    return _Forked(connection, descriptors, changing)


def _is_one_tests_own(text):
    return "/pytest-" in text


def _lasting(environment):
    """The part of a worker's environment that its server must have."""
    lasting = {name: value for name, value in environment.items() if name not in _CHANGING}
    if "PYTHONPATH" in lasting:
        folders = lasting.pop("PYTHONPATH").split(os.pathsep)
        if needed := [folder for folder in folders if not _can_be_added_later(folder)]:
            lasting["PYTHONPATH"] = os.pathsep.join(needed)
    if _SIMULATION in lasting:
        settings = json.loads(lasting[_SIMULATION]) | {"folder": ""}
        del settings["exclusive"]
        lasting[_SIMULATION] = json.dumps(settings)
    return lasting


def _can_be_added_later(folder):
    if not (_is_one_tests_own(folder) and os.path.isdir(folder)):
        return False
    return not any(name.startswith(_IMPORTED_AHEAD) for name in os.listdir(folder))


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

    def __init__(self, connection, descriptors, changing):
        (their_input, our_input), (our_output, their_output) = os.pipe(), os.pipe()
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


def _import_ahead(config):
    """Returns what a worker must do after its fork."""
    from tritonbench_attn.config import CheckConfig
    from tritonbench_attn.emulator import interpreter, virtual_gpu
    from tritonbench_attn.process.startup import import_modules

    # A process cannot fork once it has used CUDA, so each worker starts the virtual GPU itself.
    start, targets = virtual_gpu._start, []
    virtual_gpu._start = targets.append
    if _SIMULATION in os.environ:
        from tests.clock import simulation

        simulation.load(**json.loads(os.environ[_SIMULATION]))
    import_modules(config)
    virtual_gpu.install = lambda target, interprets: None

    # torch imports these when they are first used: by a backward, and by the probe `device`.
    importlib.import_module("torch.fx.experimental.symbolic_shapes")
    if isinstance(config, CheckConfig) and config.interpret:
        interpreter.enable()
        importlib.import_module("torch._dynamo")
    gc.freeze()

    def start_the_gpu():
        if _SIMULATION in os.environ:
            settings = json.loads(os.environ[_SIMULATION])
            simulation.cuda.folder = Path(settings["folder"])
            start(targets[0])
            simulation.start_the_clock(settings["exclusive"])
        elif targets:
            start(targets[0])

    return start_the_gpu


def _serve(listener):
    start_the_gpu = _import_ahead(pickle.load(sys.stdin.buffer))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    address, idle = listener.getsockname(), 0
    while os.path.exists(address) and idle < _IDLE_SECONDS:
        idle += 1
        if select.select([listener], [], [], 1)[0]:
            connection, idle = listener.accept()[0], 0
            if os.fork() == 0:
                listener.close()
                _fork_a_worker(connection, start_the_gpu)
                return
            connection.close()
    Path(address).unlink(missing_ok=True)


def _fork_a_worker(connection, start_the_gpu):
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
    if "PYTHONPATH" in changing:
        folders = map(os.path.abspath, changing["PYTHONPATH"].split(os.pathsep))
        sys.path[:] = dict.fromkeys([*folders, *sys.path])
    start_the_gpu()
    sys.argv[1:] = map(str, own)
    runpy.run_module("tritonbench_attn.process", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        _serve(socket.socket(fileno=int(sys.argv[2])))
    else:
        from tritonbench_attn.cli.main import main

        install()
        sys.exit(main())
