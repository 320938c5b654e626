"""The registries of custom fusions and heads, by the names that a config uses for them."""

from collections.abc import Callable

from torch import nn

from .custom_code import record_source

type ModuleFactory = Callable[..., nn.Module]

FUSIONS: dict[str, ModuleFactory] = {}
HEADS: dict[str, ModuleFactory] = {}


def register_fusion[T: ModuleFactory](name: str) -> Callable[[T], T]:
    """Register an `nn.Module` as a fusion.

    It is constructed as `cls(config, **config.fusion_options)`. Its `forward` takes a dict from the name of each
    modality to `(states, mask)`. It returns such a dict, or a tuple of that and an auxiliary loss. If the returned keys
    are not the names of the modalities, its attribute `output_names` lists them.

    Args:
        name: The value of `config.fusion` that selects the module.

    Returns:
        A class decorator.
    """
    return _create_decorator(FUSIONS, name)


def register_head[T: ModuleFactory](name: str) -> Callable[[T], T]:
    """Register an `nn.Module` as a head.

    It is constructed as `cls(config, **config.head_options)`. Its `forward` takes the dict that the fusion returns. It
    returns `[rows, labels]` logits, or a tuple of those and an auxiliary loss. A subclass of
    `mmseq2set.model.head.Head` defines its own likelihood and search instead.

    Args:
        name: The value of `config.decoder` that selects the module.

    Returns:
        A class decorator.
    """
    return _create_decorator(HEADS, name)


def _create_decorator[T: ModuleFactory](registry: dict[str, ModuleFactory], name: str) -> Callable[[T], T]:
    def register_class(cls: T) -> T:
        registry[name] = cls
        record_source(cls)
        return cls

    return register_class
