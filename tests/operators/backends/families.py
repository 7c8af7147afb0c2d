"""The built-in backends of one family of attention."""

from tests.operators.backends.matrix import built_in_backends
from tritonbench_attn.backends.backend import BACKENDS


def backends_of(family):
    return [name for name in built_in_backends() if BACKENDS[name].family == family]
