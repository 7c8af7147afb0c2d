"""A kernel file whose faults can be switched on and off, as an engineer's edits would."""

from tests.helpers import ROOT, cli

SOURCE = """
import os, time
import torch

FAULTS = {faults!r}

def attention(q, k, v, *, scale=None):
    dim, keys = q.shape[3], k.shape[2]
    if "crash" in FAULTS and dim in (40, 96):
        os.abort()
    if "hang" in FAULTS and dim == 72:
        time.sleep(1000)
    if "raise" in FAULTS and dim == 128:
        raise ValueError("no room for 128")
    if "breakpoint" in FAULTS:
        breakpoint()
    if "slow" in FAULTS:
        open("started", "a").close()
        time.sleep(0.3)
    if "tail" in FAULTS and keys > 100:
        k, v = k[:, :, :-1], v[:, :, :-1]
    k, v = (x.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scale = dim**-0.5 if scale is None else scale
    out = (q.double() @ k.mT * scale).softmax(-1) @ v
    if "wide" in FAULTS and dim == 256:
        out = out * 2
    if "dq" in FAULTS and dim == 256:
        out = out + (q - q.detach())[..., : v.shape[3]]
    return out.to(q.dtype)
"""


def source(*faults):
    return SOURCE.format(faults=faults)


def write(folder, *faults):
    (folder / "k.py").write_text(source(*faults))


def check(folder, arguments="", **options):
    command = f"check --kernel k.py:attention --device cpu {arguments}"
    return cli(command, folder, save=True, env={"PYTHONPATH": str(ROOT)}, **options)
