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
BRIDGES = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "expand_as", "view_as", "backward", "__format__"}
current = threading.local()  # as in CUDA, each thread has its own current device


def where(tensor):
    return CPU if tensor.layout != torch.strided else getattr(tensor.untyped_storage(), "place", CPU)


def resolved(device):
    device = torch.device(device)
    if device.type in ("cpu", "meta") or device.index is not None:
        return device
    return torch.device(device.type, getattr(current, "index", 0))


def placed(result, device):
    for tensor in tree_leaves(result):
        if isinstance(tensor, Tensor) and device.type not in ("cpu", "meta") and not tensor.is_meta:
            if device.type == "mps" and tensor.dtype == torch.float64:
                raise TypeError("MPS has no float64.")
            tensor.untyped_storage().place = device
    return result


def moved(func, tensor, arguments, options):
    if func is not Tensor.to:
        target = {Tensor.cpu: "cpu", Tensor.cuda: "cuda"}.get(func) or arguments[0]
        arguments, options = [target], {}
    dtype = torch._C._nn._parse_to(*arguments[:2], **{k: v for k, v in options.items() if k != "copy"})[1]
    target = options.get("device", arguments[0] if arguments else None)
    if target is None or isinstance(target, torch.dtype):
        return placed(tensor.to(*arguments, **options), where(tensor))
    device = where(target) if isinstance(target, Tensor) else resolved(target)
    if device.type == "meta":
        return tensor.to("meta", dtype)
    return placed(tensor.to(CPU, dtype, copy=device != where(tensor) or options.get("copy", False)), device)


class Placement(TorchFunctionMode):
    def __torch_function__(self, func, types, arguments=(), options=None):
        name, options = getattr(func, "__name__", ""), dict(options or {})
        if func is torch.device or name == "_parse_to":
            return func(*arguments, **options)
        if func in MOVES:
            return moved(func, arguments[0], arguments[1:], options)
        tensors = [one for one in tree_leaves((arguments, options)) if isinstance(one, Tensor)]
        far = {where(one) for one in tensors} - {CPU}
        if far and name == "__get__" and func.__self__.__name__ in ("device", "is_cuda", "is_cpu", "is_mps"):
            (device,), asked = far, func.__self__.__name__
            return device if asked == "device" else asked == f"is_{device.type}"
        if far and name in ("numpy", "__array__"):
            raise TypeError(f"Cannot convert a tensor on {far.pop()} to numpy.")
        if name in ("__getitem__", "__setitem__"):  # indices may be on the CPU, and a single one anywhere
            indices = [one for one in tree_leaves(arguments[1]) if isinstance(one, Tensor)]
            tensors = [one for one in tensors if not any(one is i and (where(i) == CPU or not i.ndim) for i in indices)]
            tensors = tensors[:1] if name == "__setitem__" and not indices else tensors
            far = {where(one) for one in tensors} - {CPU}
        places = far | {CPU for one in tensors if where(one) == CPU and one.ndim and not one.is_meta}
        if name in BRIDGES:
            return func(*arguments, **options)
        asked = options.get("device")
        if len(places) > 1 and asked is None:
            raise RuntimeError(f"{name} was given tensors on {sorted(map(str, places))}.")
        device = next(iter(far), CPU) if asked is None else resolved(asked)
        if asked is not None and device.type != "meta":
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
    autocast, run = torch.autocast.__init__, threading.Thread.run
    torch.autocast.__init__ = lambda self, device_type, *rest, **more: autocast(self, "cpu", *rest, **more)

    def run_placed(thread):
        with Placement():
            run(thread)

    threading.Thread.run = run_placed
    Placement().__enter__()
