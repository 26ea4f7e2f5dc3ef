"""The adapters that peft adds to a model."""

from torch import nn

from .functional_copy import tree_of


def dormant_adapters(model: nn.Module) -> set[str]:
    """The parameters of active adapters that were trained, and are frozen only because they were loaded to predict."""
    tree = tree_of(model)
    configs = [item for part in tree.modules() for item in vars(part).get("peft_config", {}).items()]
    states = [vars(part)["_active_adapter"] for part in tree.modules() if "_active_adapter" in vars(part)]
    active = {name for state in states for name in ([state] if isinstance(state, str) else state)}
    loaded = {name for name, config in configs if config.inference_mode and name in active}
    return {name for name, p in tree.named_parameters() if not p.requires_grad and loaded.intersection(name.split("."))}
