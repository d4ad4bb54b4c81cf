"""Several models that change together, as a pipeline's do."""

from collections.abc import Mapping

from torch import nn


class Components(nn.Module):
    """One tree, so that they share a transaction and a budget. It is never called.

    All else is decided for each as if it were alone: what is frozen, kept fine, or captured.
    """

    def __init__(self, models: Mapping[str, nn.Module]) -> None:
        super().__init__()
        for name, model in models.items():
            self.add_module(name, model)


def components_of(model: nn.Module) -> dict[str, nn.Module]:
    """By their names in `named_modules`. Any other model is its own only component."""
    return dict(model.named_children()) if isinstance(model, Components) else {"": model}


def component_name(model: nn.Module, name: str) -> str:
    """That of the component in which a module or a tensor has this name."""
    return name.partition(".")[0] if isinstance(model, Components) else ""
