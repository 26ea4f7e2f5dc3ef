"""Run members that are one model with tensors of their own: together if they are small, and otherwise in turn."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from .._runtime import budgets, registry
from .._runtime.budgets import chunks
from .._runtime.state import stored
from .._runtime.torch_private import is_symbolic
from .functional_copy import functional_copy, with_tensors
from .inputs import Inputs
from .parameters import placement
from .run import Runner, is_autocast_suspended, nearly_equal, rounding_tolerance
from .shared_pass import Trunk, reusable_modules, shared_modules
from .task import FlatOutputs, Task, stack_outputs
from .trials import ActivationCounter, input_size, is_worth_vmap, read_vmapped, vmap_stack_size, works_under_vmap


@registry.stored_as("cost", "mostly_shared", "trunk")
@stored("shortcuts")
@dataclass(frozen=True)
class Shortcuts:
    """What a trial found to give the results of a plain loop."""

    cost: float | None = None
    """One member's own activations per value of the inputs, if `vmap` runs the members."""
    mostly_shared: bool = False
    """Those are fewer than the activations that all members have in common."""
    trunk: list[str] = field(default_factory=list)
    """The modules that need to run for one member only."""


@dataclass(frozen=True)
class MemberRunner:
    model: nn.Module
    runner: Runner
    task: Task
    members: Sequence[dict[str, Tensor]]
    shortcuts: Shortcuts = Shortcuts()

    def find_shortcuts(self, inputs: Inputs) -> Shortcuts:
        pair = replace(self, members=self.members[:2])

        def in_turn(trunk: Trunk) -> Tensor:
            return stack_outputs(list(pair._in_turn(inputs, trunk))).outputs

        names = reusable_modules(
            shared_modules(functional_copy(self.model), {name for own in self.members for name in own}), in_turn
        )
        stacks = all(own.keys() == self.members[0].keys() for own in self.members)
        stacks &= len(self.members) * sum(map(Tensor.numel, self.members[0].values())) <= budgets.STACKED_WEIGHTS
        plain = in_turn(Trunk([]))
        if not (
            stacks
            and works_under_vmap(
                lambda: nearly_equal(plain, pair._together(inputs, slice(0, 2)).outputs, rounding_tolerance(self.model))
            )
        ):
            return Shortcuts(trunk=names)
        with ActivationCounter() as counted:
            pair._together(inputs, slice(0, 2))
        return Shortcuts(counted.own / input_size(inputs), counted.own < counted.shared, names)

    def read(self, inputs: Inputs, *, in_parts: bool = False) -> Iterator[FlatOutputs]:
        """Every member's outputs, (M, P, C). With `in_parts`, a few members at a time if all would be too much."""
        held, done = [], 0
        for reading in self._readings(inputs):
            held.append(reading)
            done += 1 if reading.outputs.ndim == 2 else len(reading.outputs)
            more = done < len(self.members)
            if not more or (
                in_parts and not is_symbolic(inputs.rows) and len(held) * reading.outputs.numel() > budgets.HELD_DRAWS
            ):
                yield replace(stack_outputs(held), partial=more)
                held = []

    def _readings(self, inputs: Inputs) -> Iterator[FlatOutputs]:
        cost, device = self.shortcuts.cost, placement(self.model)[0]
        if is_symbolic(inputs.rows):  # a `Trunk` compares values, which a program cannot
            if self.shortcuts.mostly_shared and self.runner.exports_vmap:
                return iter([self._together(inputs, slice(0, len(self.members)))])
            return self._in_turn(inputs, Trunk([]))
        values = None if cost is None else cost * input_size(inputs)
        if values is not None and (together := self._how_many(values, device)):
            parts = chunks(len(self.members), cost=1, budget=together)
            try:
                return iter([self._together(inputs, part) for part in parts])
            except RuntimeError:  # these rows take a path that vmap cannot; a fault of another kind recurs
                pass
        return self._in_turn(inputs, Trunk(self.shortcuts.trunk))

    def _how_many(self, values: float, device: torch.device) -> int:
        """How many members `vmap` should take at once, or 0. It runs what they share once for each stack."""
        if is_autocast_suspended():  # which `vmap` ignores for some operations
            return 0
        if self.shortcuts.mostly_shared and len(self.members) * values <= budgets.STACK_BEHIND_TRUNK:
            return len(self.members)
        most = vmap_stack_size(values, device) if is_worth_vmap(values, device) else 0
        return most if most >= len(self.members) or not self.shortcuts.trunk else 0

    def _in_turn(self, inputs: Inputs, trunk: Trunk) -> Iterator[FlatOutputs]:
        members = (trunk.member(self.model, own, first=not n) for n, own in enumerate(self.members))
        return map(self.task.read, self.runner.each(members, inputs))

    def _together(self, inputs: Inputs, part: slice) -> FlatOutputs:
        """The inputs and the shared tensors are not batched, so the work that involves only them is done once."""
        return read_vmapped(
            lambda own: self.task.read(self.runner(with_tensors(self.model, own), inputs)),
            {name: tensor[part] for name, tensor in self._stacked.items()},
        )

    @cached_property
    def _stacked(self) -> dict[str, Tensor]:
        with torch.inference_mode(False):
            return {name: torch.stack([own[name] for own in self.members]) for name in self.members[0]}


Committee = MemberRunner  # RENAMED
