"""Has inductor write the flex adapter's kernels for a GPU that is not here, and Triton size them.

As a program, it takes a JSON list of [architecture, a case's fields], and prints their outcomes.
"""

import json
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.codecache import PyCodeCache
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.kernel.flex import flex_attention, flex_decoding
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.attention import flex_attention as library
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend

from tests.operators.backends.matrix import case
from tritonbench_attn.backends.backend import BACKENDS
from tritonbench_attn.backends.plugins import load_installed_plugins
from tritonbench_attn.errors import summarize
from tritonbench_attn.families.softmax.binding import Binding
from tritonbench_attn.families.softmax.inputs import make_inputs
from tritonbench_attn_operators.backends import flex, flex_options

GPU = torch.device("cuda:0")
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # the most for one block


class Chosen(BaseException):
    """Stops a compiler as soon as it has what we came for."""


def traced(fields, arch):
    """The forward's and the backward's graph, traced on the CPU."""
    graphs = []

    def keep(graph, _):
        graphs.append(graph)
        results = [node and node.meta["val"] for node in graph.graph.output_node().args[0]]
        return make_boxed_func(lambda *_: tree_map_only(torch.Tensor, unwritten, results))

    def unwritten(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype)

    inputs = make_inputs(case(**fields), "cpu")
    backend = aot_autograd(fw_compiler=keep, bw_compiler=keep, decompositions=select_decomp_table())
    compile_ = torch.compile
    torch._dynamo.reset()
    flex._compiled.cache_clear()
    with (
        mock.patch.object(torch, "compile", lambda f, mode, **o: compile_(f, backend=backend, **o)),
        mock.patch.object(library, "_validate_device", lambda q, k, v: None),
        mock.patch.object(flex_options, "architecture", lambda device: arch),
    ):
        Binding(BACKENDS["flex_attention"], inputs, inputs.learnable).run(backward=True)
    return graphs


def lowered(graph, arch):
    """Inductor's kernel for that graph, were its tensors on the GPU."""
    mode = FakeTensorMode(shape_env=ShapeEnv())

    def moved(x):
        if isinstance(x, torch.Tensor):
            with mode:
                return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=GPU)
        return GPU if isinstance(x, torch.device) else x

    for module in graph.modules():
        for node in module.graph.nodes:
            node.kwargs = torch.fx.node.map_aggregate(node.kwargs, moved)
            if node.target is torch.ops.higher_order.flex_attention:
                options = node.args[6] | {"OUTPUT_LOGSUMEXP": True}  # off only on a CPU
                node.update_arg(6, options)
            if "val" in node.meta:
                node.meta["val"] = torch.fx.node.map_aggregate(node.meta["val"], moved)
    inputs = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]

    def choose(name, choices, *_, **__):
        raise Chosen(name, *choices)

    properties = SimpleNamespace(
        major=arch // 10,
        minor=arch % 10,
        multi_processor_count=132,
        warp_size=32,
        name="GPU",
        total_memory=80 << 30,
    )
    with (
        mock.patch.object(torch.cuda, "_lazy_init", lambda: None),
        mock.patch.object(torch.cuda, "device_count", lambda: 1),
        mock.patch.object(torch.cuda, "_get_device_properties", lambda _: properties, create=True),
        mock.patch.object(torch.cuda, "current_device", lambda: 0),
        mock.patch.object(torch.cuda, "is_available", lambda: True),
        mock.patch("torch.utils._triton.triton_hash_with_backend", lambda: "none"),
        mock.patch.object(flex_attention, "autotune_select_algorithm", choose),
        mock.patch.object(flex_decoding, "autotune_select_algorithm", choose),
        V.set_fake_mode(mode),
    ):
        lowering = GraphLowering(graph, inputs, shape_env=mode.shape_env)
        try:
            with V.set_graph_handler(lowering), V.set_debug_handler(DebugContext()):
                lowering.run(*inputs)
        except Chosen as chosen:
            name, choice = chosen.args
            request = choice.bmreq
            module = PyCodeCache.load_by_key_path(request.module_cache_key, request.module_path)
            return name, getattr(module, request.kernel_name)


def shared_bytes(kernel, arch):
    meta, (config,) = kernel.triton_meta, kernel.configs
    source = triton.compiler.ASTSource(
        kernel.fn, meta["signature"], meta["constants"], meta["configs"][0]
    )
    options = {"num_warps": config.num_warps, "num_stages": config.num_stages}

    def stop(backend, source, metadata, *_):
        raise Chosen(metadata["shared"])

    try:
        with mock.patch.object(CUDABackend, "make_ptx", stop):
            return triton.compile(source, GPUTarget("cuda", arch, 32), options).metadata.shared
    except Chosen as chosen:
        return chosen.args[0]


def outcome(arch, fields):
    """The kernels' names if they fit."""
    names = []
    for graph in traced(fields, arch):
        try:
            name, kernel = lowered(graph, arch)
        except Exception as error:
            return f"error: {summarize(error)}"
        if (needed := shared_bytes(kernel, arch)) > 1024 * SHARED_KIB[arch]:
            return f"error: {name} needs {needed} bytes of shared memory"
        names.append(name)
    return " ".join(names)


if __name__ == "__main__":
    load_installed_plugins()
    print(json.dumps([outcome(*wanted) for wanted in json.loads(sys.argv[1])]))
