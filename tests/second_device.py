"""Simulates a second device on the CPU, and refuses what CUDA would refuse."""

from weakref import WeakSet

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cpu", 1)
# These copy between devices, or read only the shape or the address of a tensor.
_MAY_MIX = {"copy_", "__set__", "view_as", "expand_as", "_has_compatible_shallow_copy_type"}


class MixedDevicesError(AssertionError):
    pass


def _tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor) and leaf.layout == torch.strided]


class SecondDevice(TorchFunctionMode):
    """Keeps the set of storages that count as being on `DEVICE`."""

    def __init__(self):
        super().__init__()
        self._storages = WeakSet()
        self.operations = 0
        """How many have run on the device."""

    def holds(self, tensor):
        return tensor.layout == torch.strided and tensor.untyped_storage() in self._storages

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__
        if name == "__get__":
            return self._attribute(func, args[0])
        if name == "_parse_to":  # nn.Module.to(tensor)
            device, *others = func(*args, **kwargs)
            return DEVICE if any(map(self.holds, _tensors(args))) else device, *others
        if name in ("to", "cpu"):
            return self._moved(func, args, kwargs)
        if name in _MAY_MIX:
            return func(*args, **kwargs)

        operands = _tensors(args, kwargs)
        is_on_device = any(map(self.holds, operands))
        if name in ("__getitem__", "__setitem__") and self.holds(args[0]):
            operands = _tensors(args[2:]) if _tensors(args[1]) else []  # the indices may be on the host
        if is_on_device and name in ("numpy", "__array__") and not kwargs.get("force"):
            raise MixedDevicesError("NumPy was given a tensor on the device")
        if is_on_device and any(
            tensor.dim() and tensor.numel() and not self.holds(tensor) for tensor in operands
        ):
            raise MixedDevicesError(f"{name} was given tensors on two devices")
        if kwargs.get("device") is not None:
            is_on_device = torch.device(kwargs["device"]) == DEVICE
        return self._placed(func(*args, **kwargs), is_on_device)

    def _placed(self, result, is_on_device):
        if is_on_device:
            self.operations += 1
            self._storages.update(tensor.untyped_storage() for tensor in _tensors(result))
        return result

    def _attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", None)
        if self.holds(tensor) and name in ("device", "is_cpu"):
            return DEVICE if name == "device" else False
        return self._placed(getter(tensor), self.holds(tensor))

    def _moved(self, func, args, kwargs):
        was_on_device = self.holds(args[0])
        is_on_device = was_on_device and func.__name__ == "to"
        for target in (*args[1:], kwargs.get("device")):
            if isinstance(target, Tensor):
                is_on_device = self.holds(target)
            elif isinstance(target, str | torch.device):
                is_on_device = torch.device(target) == DEVICE
        result = func(*args, **kwargs)
        return self._placed(result if is_on_device == was_on_device else result.clone(), is_on_device)
