"""A second device, on any machine: its tensors hold CPU tensors, and cannot be mixed with them.

Importing this module makes it the process's accelerator for good, so tests use it in a subprocess.
Its graphs repeat the recorded operators on the recorded tensors, as CUDA's do.
It says nothing about CUDA's kernels, autocast, streams or memory.
"""

import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

aten = torch.ops.aten
COPIES = (aten._to_copy, aten.copy_)
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)  # take CPU indices
SYNCHRONIZING = (aten._local_scalar_dense, aten.nonzero, aten.equal)
counts = Counter()  # of "operations", except views, "copies" to the host, and graphs' "replays"


class Stream:
    def wait_stream(self, other):
        pass


class Graph:
    def __init__(self):
        self.calls = []

    def replay(self):
        counts["replays"] += 1
        with torch.no_grad():
            for operator, args, kwargs, recorded in self.calls:
                result = call_operator(operator, args, kwargs)
                for buffer, value in zip(tree_leaves(recorded), tree_leaves(result), strict=True):
                    if isinstance(buffer, torch.Tensor) and buffer is not value:
                        buffer.copy_(value)


class Backend(_DummyBackendModule):
    """The part of torch.cuda that training uses."""

    CUDAGraph = Graph
    Stream = current_stream = Stream
    stream = nullcontext
    graph_pool_handle = object
    random_state = torch.Generator().manual_seed(0).get_state()
    sync_debug_mode = 0
    capturing_graph = None

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return self.random_state

    def set_rng_state(self, state, device=None):
        self.random_state = state

    def get_sync_debug_mode(self):
        return self.sync_debug_mode

    def set_sync_debug_mode(self, mode):
        self.sync_debug_mode = mode

    @contextmanager
    def graph(self, graph, pool, stream, capture_error_mode):
        """CUDA runs nothing while it captures, so the effects are undone."""
        random_state = self.random_state
        self.capturing_graph = graph
        self.overwritten = []
        try:
            yield
        finally:
            self.capturing_graph = None
            self.random_state = random_state
            for tensor, values in reversed(self.overwritten):
                tensor.data.copy_(values)


BACKEND = Backend()


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        tensor = cls._make_wrapper_subclass(
            cls,
            values.shape,
            values.stride(),
            values.storage_offset(),
            dtype=values.dtype,
            device=DEVICE,
        )
        tensor.cpu_values = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return run_operator(operator, args, kwargs or {})


def call_operator(operator, args, kwargs):
    """Call it on CPU tensors, with the device's own random state."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return operator(*args, **kwargs)
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(BACKEND.random_state)
        result = operator(*args, **kwargs)
        BACKEND.random_state = torch.get_rng_state()
    return result


def count_synchronization():
    counts["copies"] += 1
    if BACKEND.capturing_graph:
        raise RuntimeError("operation not permitted when stream is capturing")
    if BACKEND.sync_debug_mode:
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)


def run_operator(operator, args, kwargs):
    tensors = [item for item in tree_leaves((args, kwargs)) if isinstance(item, torch.Tensor)]
    has_device_input = any(isinstance(tensor, DeviceTensor) for tensor in tensors)
    target = kwargs.get("device")
    is_device_output = target.type == DEVICE.type if target else has_device_input
    if not has_device_input and not is_device_output:
        return operator(*args, **kwargs)

    name = operator.overloadpacket
    has_cpu_input = any(tensor.is_cpu and tensor.dim() for tensor in tensors)
    is_allowed = name in COPIES or (name in INDEXING and not args[0].is_cpu)
    if has_device_input and has_cpu_input and not is_allowed:
        raise RuntimeError(f"{operator} got tensors on both {DEVICE} and cpu")
    is_download = not is_device_output or (name is aten.copy_ and args[0].is_cpu)
    if is_download or name in SYNCHRONIZING:
        count_synchronization()
    counts["operations"] += not operator.is_view

    cpu_args, cpu_kwargs = tree_map_only(DeviceTensor, lambda t: t.cpu_values, (args, kwargs))
    if target:
        cpu_kwargs["device"] = torch.device("cpu")
    graph = None if operator.is_view or name is aten._unsafe_view else BACKEND.capturing_graph
    if graph and operator._schema.is_mutable:
        BACKEND.overwritten.append((cpu_args[0], cpu_args[0].clone()))
    result = call_operator(operator, cpu_args, cpu_kwargs)
    if graph:
        graph.calls.append((operator, cpu_args, cpu_kwargs, result))
    if is_download:
        return result
    mutated = {id(t.cpu_values): t for t in tensors if isinstance(t, DeviceTensor)}
    if operator._schema.is_mutable:
        return tree_map_only(torch.Tensor, lambda t: mutated.get(id(t), DeviceTensor(t)), result)
    return tree_map_only(torch.Tensor, DeviceTensor, result)


class OperatorMode(TorchDispatchMode):
    """Also intercepts the operators that create a tensor on the device."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return run_operator(operator, args, kwargs or {})


class FunctionMode(TorchFunctionMode):
    """These functions bypass the dispatcher, or need a real backend, so they go through the CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_on_device = bool(args) and isinstance(args[0], DeviceTensor)
        if function is torch.tensor and kwargs.get("device"):
            return function(*args, **kwargs | {"device": "cpu"}).to(kwargs["device"])
        if function is torch.Tensor.new_tensor and is_on_device:
            return args[0].cpu_values.new_tensor(*args[1:], **kwargs).to(DEVICE)
        if function is torch.Tensor.tolist and is_on_device:
            return args[0].cpu().tolist()
        if function is torch.lstm and is_on_device:
            previous_counts = counts.copy()
            outputs = function(*tree_map_only(DeviceTensor, lambda t: t.cpu(), args))
            counts["copies"] = previous_counts["copies"]
            counts["operations"] = previous_counts["operations"]
            return tuple(output.to(DEVICE) for output in outputs)
        return function(*args, **kwargs)


_setup_privateuseone_for_python_backend("sim", BACKEND)
DEVICE = torch.device("sim", 0)
torch.__future__.set_overwrite_module_params_on_conversion(True)
torch.autograd.set_multithreading_enabled(False)
OperatorMode().__enter__()
FunctionMode().__enter__()
