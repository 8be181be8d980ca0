"""Where an operator runs. Each takes the Device of its first argument."""

from typing import Any

from tilefold._host import HOST, Device
from tilefold._native import Error


def named(device: object) -> Device:
    """The Device of `"cpu"`, `"cuda"`, `"cuda:1"`, a GPU's number or a `torch.device`."""
    if str(device) == "cpu":
        return HOST
    try:
        from tilefold.cuda import _gpu  # which needs PyTorch and a CUDA build
    except ImportError as error:
        raise Error(f"cannot use the device {device}: {error}") from error
    return _gpu(device)


def device_of(value: Any) -> Device:
    """Where an array, a Quantized or packed weights are."""
    return named(value.device) if getattr(value, "is_cuda", False) is True else HOST


def source_of(value: Any, target: Device) -> Device:
    """Where `target` copies `value` from: the CPU or itself, as it cannot wait for another GPU."""
    return HOST if device_of(value) is HOST else target
