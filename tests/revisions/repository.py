"""Real git repositories that hold a kernel."""

import subprocess
from pathlib import Path

KERNEL = """
import time
import torch
from {helper} import FACTOR, SLOWDOWN

def attention(q, k, v):
    start = time.perf_counter()
    out = torch.nn.functional.scaled_dot_product_attention(q * FACTOR, k, v, enable_gqa=True)
    end = start + {lasts} * SLOWDOWN
    while time.perf_counter() < end:
        pass
    return out
"""


def kernel(helper="helper", lasts="0.003"):
    """By default a call lasts as long as the clock says, so a busy machine does not change it."""
    return KERNEL.format(helper=helper, lasts=lasts)


def helper(factor=1, slowdown=1):
    return f"FACTOR, SLOWDOWN = {factor}, {slowdown}\n"


class Repository:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.git("init", "-q", "-b", "main")

    def git(self, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        command = ["git", "--no-optional-locks", *identity, *map(str, arguments)]
        return subprocess.check_output(command, cwd=self.folder, text=True).strip()

    def write(self, files):
        """None deletes a file."""
        for name, text in files.items():
            path = self.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink() if text is None else path.write_text(text)

    def commit(self, files, message="change"):
        self.write(files)
        self.git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "-m", message)
        return self.git("rev-parse", "HEAD")

    def state(self):
        """Every file, those of .git among them."""
        files = (path for path in self.folder.rglob("*") if path.is_file())
        return {path: path.read_bytes() for path in files}
