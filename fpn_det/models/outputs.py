"""How a head declares the layers that give its predictions.

A head lists them by name in its `output_layers`. Muon leaves them to AdamW, and `init=` rebuilds those that have
outputs for each class, keeping the rows of the classes that it knows.
"""

from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(frozen=True)
class Output:
    """A layer whose outputs do not depend on the classes."""


@dataclass(frozen=True)
class ClassOutput(Output):
    """A layer whose outputs go by anchor, then by class, and then by the `per_class` numbers of each."""

    per_class: int = 1
    anchors: int = 1
    background: bool = False  # its last output is the background's
    class_agnostic: bool = False  # it has the outputs of one class, which serve them all

    def by_class(self, weight: Tensor) -> Tensor:
        """A view of the layer's weight or bias as [anchors, classes, per_class, ...]."""
        return weight.unflatten(0, (self.anchors, -1, self.per_class))


def output_weights(model: nn.Module) -> dict[str, Output]:
    """The names of the weights and biases of every declared layer, however many heads the model has."""
    declared = {
        weight: output
        for head in model.modules()
        for layer, output in getattr(head, "output_layers", {}).items()
        for weight in head.get_submodule(layer).parameters()
    }
    return {name: declared[weight] for name, weight in model.named_parameters() if weight in declared}
