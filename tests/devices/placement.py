"""CUDA's rules about where tensors are, enforced on ordinary CPU tensors.

A tensor counts as being on the GPU when its storage carries a mark. It then reports `cuda:0` as its
device, passes the mark on to whatever is computed from it, and is refused where CUDA refuses it.
"""

import contextlib

import torch
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

GPU = torch.device("cuda", 0)
aten = torch.ops.aten


def _names(text):
    return frozenset(text.split())


# These may take a zero-dimensional CPU tensor beside GPU tensors.
TAKE_SCALARS = _names(
    "add sub mul div truediv floordiv mod pow and or xor eq ne lt le gt ge maximum minimum where "
    "radd rsub rmul rdiv rtruediv rpow iadd isub imul idiv itruediv iand ior masked_fill fill lerp"
)
# These read nothing but the shape or the type of their other tensors.
IGNORE_PLACES = _names(
    "view_as expand_as reshape_as broadcast_tensors result_type has_compatible_shallow_copy_type "
    "device set backward size dim len numel is_floating_point hash register_hook"
)
FACTORIES = _names(
    "tensor arange linspace logspace full zeros ones empty eye rand randn randint randperm"
)
READS = _names("item tolist bool int float index format repr contains")
NO_INTEGERS = _names("matmul rmatmul mm bmm mv dot addmm baddbmm einsum tensordot linear conv1d")
CPU_ONLY = _names("histogram histogramdd apply map linalg_lstsq")  # lstsq assumes full rank there
RECURRENT = _names("lstm gru rnn_tanh rnn_relu")


def _storage(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def on_gpu(tensor):
    return hasattr(_storage(tensor), "on_gpu")


def tensors_in(*values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(*value)


def marked(value):
    for tensor in tensors_in(value):
        _storage(tensor).on_gpu = True
    return value


def _is_gpu(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _mixed(name):
    return RuntimeError(f"{name} expected all tensors to be on the same device, not cuda:0 and cpu")


class Placement(TorchFunctionMode):
    """While `strict`, anything that makes the host wait for the device is an error too."""

    def __init__(self):
        super().__init__()
        self.strict = False

    def wait(self, why):
        if self.strict:
            raise RuntimeError(f"called a synchronizing CUDA operation: {why}")

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__.strip("_")
        if name == "get":
            return self._attribute(func.__self__.__name__, args[0], func(*args))
        if name in IGNORE_PLACES:
            return func(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, *args, **kwargs)
        if name == "parse_to":  # Module.to asks C++ where a tensor is
            device, *rest = func(*args, **kwargs)
            return GPU if any(map(on_gpu, tensors_in(args))) else device, *rest
        if name == "pin_memory":
            return torch.empty_strided(args[0].shape, args[0].stride(), dtype=args[0].dtype).copy_(
                args[0]
            )
        if name == "grad":
            grads = func(*args, **kwargs)
            marked([grad for grad, x in zip(grads, tensors_in(args[1]), strict=True) if on_gpu(x)])
            return grads
        if name in ("getitem", "setitem"):
            there = self._index(*args)
        elif name == "copy":
            if (there := on_gpu(args[0])) != (isinstance(args[1], Tensor) and on_gpu(args[1])):
                self.wait("a copy between host and device")
        elif kwargs.get("device") is not None or name in FACTORIES:
            there = _is_gpu(kwargs.get("device") or "cpu")
            kwargs = {**kwargs, "device": "cpu"} if there else kwargs
            if name in ("as_tensor", "asarray") and isinstance(args[0], Tensor):
                return self._move("to", args[0], GPU if there else "cpu", kwargs.get("dtype"))
        else:
            in_place = func.__name__ == f"{name}_" or func.__name__.startswith("__i")
            there = self._common(name, list(tensors_in(*args, *kwargs.values())), in_place)
        if (rng := kwargs.get("generator")) is not None and _is_gpu(rng.device) != there:
            raise RuntimeError(f"{name} expected a generator on its tensor's device")
        if not there:
            return func(*args, **kwargs)
        self._require_kernel(func, name, args, kwargs)
        # On the CPU one_hot checks its classes; on CUDA it only reads them to count them.
        counted = name == "one_hot" and len(args) + len(kwargs) > 1
        with _Waits(self) if self.strict and not counted else contextlib.nullcontext():
            result = func(*args, **kwargs)
        if name in ("as_tensor", "asarray") and not isinstance(args[0], Tensor):
            result = result.clone()  # it may share an array's memory
        cudnn_in_eval = name in RECURRENT and torch.backends.cudnn.enabled and not args[-3]
        if cudnn_in_eval and result[0].requires_grad:
            result[0].register_hook(_refuse_cudnn_backward)
        return marked(result)

    def _attribute(self, name, tensor, value):
        if name in ("device", "is_cpu", "is_cuda", "grad") and on_gpu(tensor):
            return {"device": GPU, "is_cpu": False, "is_cuda": True, "grad": marked(value)}[name]
        return value

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        if name == "type_as" or (args and isinstance(args[0], Tensor)):
            there, dtype = on_gpu(args[0]), args[0].dtype
            queued = False
        else:
            args = (name,) if name != "to" else args
            device, dtype, queued, _ = torch._C._nn._parse_to(*args, **kwargs)
            there = on_gpu(tensor) if device is None else _is_gpu(device)
        if (moves := there != on_gpu(tensor)) and not (queued and there):
            self.wait("a copy between host and device")
        result = tensor.to(dtype or tensor.dtype, copy=copy or moves)
        return marked(result) if there else result

    def _common(self, name, tensors, in_place):
        hosted = [tensor for tensor in tensors if not on_gpu(tensor)]
        if len(hosted) == len(tensors):
            return False
        if hosted and (name not in TAKE_SCALARS or any(tensor.ndim for tensor in hosted)):
            raise _mixed(name)
        if hosted and hosted[0] is tensors[0] and in_place:
            raise _mixed(name)
        return True

    def _index(self, tensor, index, *value):
        parts = index if isinstance(index, tuple) else (index,)
        there, arrays = on_gpu(tensor), []
        for part in parts:
            if isinstance(part, Tensor) and part.ndim == 0 and part.dtype != torch.bool:
                if on_gpu(part):
                    self.wait("a tensor as a single index")
            elif hasattr(part, "__len__"):
                arrays.append(part)
        places = [any(map(on_gpu, tensors_in(part))) for part in arrays]
        if not there and any(places):
            raise RuntimeError("indices should be on the CPU or on the indexed tensor's device")
        if there and not all(places):
            self.wait("indices from the host")
        for new in value:
            if (isinstance(new, Tensor) and on_gpu(new)) == there:
                continue
            if arrays and getattr(new, "ndim", 0):
                raise _mixed("index_put")
            if arrays or not there or getattr(new, "ndim", 0) or not tensor[index].ndim:
                self.wait("a copy between host and device")  # only a slice is filled in place
        return there

    def _require_kernel(self, func, name, args, kwargs):
        if name in ("numpy", "array") and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in CPU_ONLY or (
            name in NO_INTEGERS and not next(tensors_in(*args)).is_floating_point()
        ):
            raise NotImplementedError(f"{name} is not implemented on CUDA for these tensors")
        if name == "tensor_split" and isinstance(args[1], Tensor) and args[1].ndim:
            raise RuntimeError("tensor_split expected its indices to be on the CPU")
        if name in ("tensor", "new_tensor") or (
            name in ("as_tensor", "asarray") and not isinstance(args[0], Tensor)
        ):
            self.wait("a copy between host and device")
        if name in READS and func.__name__ not in ("bool", "int", "float"):  # those are casts
            self.wait(func.__name__)


def _refuse_cudnn_backward(grad):
    raise RuntimeError("cudnn RNN backward can only be called in training mode")


class Operations(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # importing it takes a second


class _Waits(Operations):
    """Finds, inside one call, the operations whose shape or success depends on values."""

    def __init__(self, placement):
        super().__init__()
        self.placement = placement

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
            waits = any(index.dtype == torch.bool for index in tensors_in(args[1]))
        else:
            reading = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            waits = reading & {*func.tags} and kwargs.get("output_size") is None
        if waits or func.overloadpacket in (aten._linalg_check_errors, aten._linalg_eigh):
            self.placement.wait(func)
        return func(*args, **kwargs)
