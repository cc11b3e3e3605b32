"""A stand-in for CUDA graphs: it notes each call with its very tensors, and makes the same calls again."""

from contextlib import nullcontext
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map

from fpn_det.fast.gpu.launch import Kernel
from fpn_det.structures import tensors_of

# Each makes the host wait for the device, or brings it a value of the host's.
HOST_CALLS = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "unique_dim", "lift_fresh", "is_nonzero"}


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        # Aliases: autograd may take a gradient over as it is, but only if nothing else holds that tensor.
        self.calls.append((func, *tree_map(_alias, (args, kwargs or {}, result))))
        return result

    def record(self, work):
        launch = Kernel.__call__

        def noted(kernel, *arguments, **options):
            with _disable_current_modes():  # the interpreter's own copies are no part of the step
                launch(kernel, *arguments, **options)
                self.calls.append((kernel, tree_map(_alias, arguments), options, None))

        with self, mock.patch.object(Kernel, "__call__", noted):
            return work()

    @torch.no_grad()
    def replay(self):
        for call, arguments, options, result in self.calls:
            if not getattr(call, "is_view", False):
                for old, new in zip(tensors_of(result), tensors_of(call(*arguments, **options)), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)

    def outline(self):
        """The calls with their constants, and with shapes in place of the tensors."""
        describe = lambda x: (x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else x  # noqa: E731
        return [(call, repr(tree_map(describe, (arguments, options)))) for call, arguments, options, _ in self.calls]

    def host_calls(self):
        calls = [
            (call.overloadpacket.__name__, given) for call, given, *_ in self.calls if not isinstance(call, Kernel)
        ]
        masked = [name for name, given in calls if name.startswith("index") and _has_mask(given[1])]
        return [name for name, _ in calls if name in HOST_CALLS] + masked


def _alias(value):
    return value.detach() if torch.is_tensor(value) else value


def _has_mask(indices):
    return any(index.dtype == torch.bool for index in tensors_of(indices))


class TapeRecorder:
    def __init__(self, device):
        self.stream = nullcontext

    def record(self, work, last):
        """A real capture runs nothing. This one has done the work of the first replay."""
        tape, replays = Tape(), iter([False])
        result = tape.record(work)
        return lambda: next(replays, True) and tape.replay(), result


def taping(monkeypatch, *users):
    """Have these modules capture whatever a GPU would. The first replay's inputs must be there at the capture."""
    from fpn_det.fast.gpu import capture, graphs

    def filled(self, place, like):
        return buffer(self, place, like).copy_(like)

    buffer = graphs.Graphs._buffer
    monkeypatch.setattr(graphs.Graphs, "_buffer", filled)
    monkeypatch.setattr(graphs, "Recorder", TapeRecorder)
    for module in users:
        monkeypatch.setattr(module, "can_capture", lambda model, *_: not capture.obstacle(model))
