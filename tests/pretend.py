"""A pretend GPU: tensors are computed on the CPU, but must be placed as CUDA or MPS demands.

It shows that tensors are where they should be, in a type that the device has. It says nothing of real kernels, speed or
memory. A tensor's place is a mark on its storage, so views and gradients follow it.
"""

import contextlib
import threading

import torch
import torch._dynamo  # it inspects functions that `install` replaces
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
MOVES = {Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.type_as}
# These take tensors from different devices.
BRIDGES = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "expand_as", "view_as", "backward", "__format__"}
current = threading.local()  # as in CUDA, each thread has its own current device


def where(tensor):
    """The device that `tensor` pretends to be on."""
    if tensor.layout != torch.strided:
        return CPU
    return getattr(tensor.untyped_storage(), "place", CPU)


def tensors_in(values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def resolved(device):
    """`device` with its index, which by default is this thread's current one."""
    device = torch.device(device)
    if device.type in ("cpu", "meta") or device.index is not None:
        return device
    return torch.device(device.type, getattr(current, "index", 0))


def placed(result, device):
    """Mark the tensors in `result` as being on `device`."""
    if device.type in ("cpu", "meta"):
        return result
    for tensor in tensors_in(result):
        if tensor.is_meta:
            continue
        if device.type == "mps" and tensor.dtype == torch.float64:
            raise TypeError("MPS has no float64.")
        tensor.untyped_storage().place = device
    return result


def moved(func, tensor, arguments, options):
    """Call `func`, which is one of MOVES."""
    if func is not Tensor.to:
        arguments = [{Tensor.cpu: "cpu", Tensor.cuda: "cuda"}.get(func) or arguments[0]]
        options = {}
    parsable = {name: value for name, value in options.items() if name != "copy"}
    _, dtype, *_ = torch._C._nn._parse_to(*arguments[:2], **parsable)
    target = options.get("device", arguments[0] if arguments else None)
    if target is None or isinstance(target, torch.dtype):
        return placed(tensor.to(*arguments, **options), where(tensor))
    device = where(target) if isinstance(target, Tensor) else resolved(target)
    if device.type == "meta":
        return tensor.to("meta", dtype)
    copy = device != where(tensor) or options.get("copy", False)
    return placed(tensor.to(CPU, dtype, copy=copy), device)


def operands(name, arguments, options):
    """The tensors of a call that must share a device. Indices may be on the CPU, and a single one anywhere."""
    tensors = tensors_in((arguments, options))
    if name not in ("__getitem__", "__setitem__"):
        return tensors
    indices = tensors_in(arguments[1])
    if name == "__setitem__" and not indices:  # this copies into a slice, from any device
        return tensors[:1]
    free = {id(index) for index in indices if where(index) == CPU or not index.ndim}
    return [tensor for tensor in tensors if id(tensor) not in free]


class Placement(TorchFunctionMode):
    """Checks where the inputs of each torch function are, runs it on the CPU, and marks its outputs."""

    def __torch_function__(self, func, types, arguments=(), options=None):
        name = getattr(func, "__name__", "")
        options = dict(options or {})
        if func is torch.device or name == "_parse_to" or name in BRIDGES:
            return func(*arguments, **options)
        if func in MOVES:
            return moved(func, arguments[0], arguments[1:], options)

        tensors = operands(name, arguments, options)
        gpus = {where(tensor) for tensor in tensors} - {CPU}
        device = next(iter(gpus), CPU)
        if gpus and name == "__get__":
            attribute = func.__self__.__name__
            if attribute == "device":
                return device
            if attribute in ("is_cuda", "is_cpu", "is_mps"):
                return attribute == f"is_{device.type}"
        if gpus and name in ("numpy", "__array__"):
            raise TypeError(f"Cannot convert a tensor on {device} to numpy.")

        if options.get("device") is None:
            # A scalar on the CPU goes with any device.
            places = gpus | {where(tensor) for tensor in tensors if tensor.ndim and not tensor.is_meta}
            if len(places) > 1:
                raise RuntimeError(f"{name} was given tensors on {sorted(map(str, places))}.")
        else:
            device = resolved(options["device"])
            if device.type != "meta":
                options["device"] = CPU
                if name == "as_tensor" and tensors:
                    return moved(Tensor.to, tensors[0], [device, options.get("dtype")], {})
        if options.pop("pin_memory", False) and not torch.cuda.is_available():
            raise RuntimeError("Pinned memory needs CUDA.")
        return placed(func(*arguments, **options), device)


def install(kind):
    """Give this process, for good, one MPS device or two CUDA devices."""
    fake = {"get_rng_state": lambda device=None: torch.get_rng_state(), "set_rng_state": lambda *_, **__: None}
    fake |= {"is_available": lambda: True, "empty_cache": lambda: None, "synchronize": lambda *_: None}
    if kind == "cuda":
        fake |= {
            "device_count": lambda: 2,
            "current_device": lambda: getattr(current, "index", 0),
            "set_device": lambda device: setattr(current, "index", resolved(device).index),
            "is_bf16_supported": lambda including_emulation=True: True,
            "reset_peak_memory_stats": lambda *_: None,
            "max_memory_reserved": lambda *_: 0,
            "mem_get_info": lambda *_: (2**35, 2**35),
            "device": lambda device: contextlib.nullcontext(),
            "get_device_name": lambda *_: "pretend",
            "get_device_capability": lambda *_: (9, 0),
            "is_current_stream_capturing": lambda: False,
        }
    else:
        torch.backends.mps.is_available = torch.backends.mps.is_built = lambda: True
    for name, function in fake.items():
        setattr(getattr(torch, kind), name, function)
    torch.optim.Optimizer._accelerator_graph_capture_health_check = lambda self: None
    torch.accelerator.current_accelerator = lambda check_available=False: torch.device(kind)
    torch.accelerator.current_device_index = lambda: getattr(current, "index", 0)
    autocast = torch.autocast.__init__
    run = threading.Thread.run
    torch.autocast.__init__ = lambda self, device_type, *rest, **more: autocast(self, "cpu", *rest, **more)

    def run_placed(thread):
        with Placement():
            run(thread)

    threading.Thread.run = run_placed
    Placement().__enter__()
