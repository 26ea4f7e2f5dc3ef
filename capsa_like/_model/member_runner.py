"""Run members that are one model with tensors of their own: under `vmap` if they are small, and otherwise in turn.

The trunk is the modules in which members do not differ. A stack is the members that `vmap` takes at once.
Shapes: M members, P positions (rows, tokens or pixels), and C outputs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from .._runtime import budgets
from .._runtime.budgets import chunks
from .._runtime.state import stored
from .._runtime.torch_private import is_symbolic
from .functional_copy import functional_copy, with_tensors
from .inputs import Inputs
from .parameters import placement
from .run import Runner, is_autocast_suspended, nearly_equal, rounding_tolerance
from .task import FlatOutputs, Task, stack_outputs
from .trials import (
    ActivationCounter,
    input_size,
    is_worth_vmap,
    read_vmapped,
    reusable_modules,
    vmap_stack_size,
    works_under_vmap,
)
from .trunk import Trunk, shared_modules


@stored("shortcuts")
@dataclass(frozen=True)
class Shortcuts:
    """The faster ways to run the members that, in a trial at `fit`, gave the results of a plain loop."""

    vmap_cost: float | None = None
    """The activations that one member adds under `vmap`, per input value. `None` if `vmap` cannot run the members."""
    mostly_shared: bool = False
    """Whether a member adds fewer activations than all members have in common."""
    shared_modules: list[str] = field(default_factory=list)
    """The modules that need to run for one member only."""


@dataclass(frozen=True)
class MemberRunner:
    """Runs `model` with each member's tensors in place of those with the same names."""

    model: nn.Module
    runner: Runner
    task: Task
    members: Sequence[dict[str, Tensor]]
    shortcuts: Shortcuts = Shortcuts()

    def find_shortcuts(self, inputs: Inputs) -> Shortcuts:
        """Try a shared trunk and `vmap` on the first two members."""
        pair = replace(self, members=self.members[:2])

        def in_turn(trunk: Trunk) -> Tensor:
            return stack_outputs(list(pair._read_in_turn(inputs, trunk))).outputs

        def together() -> Tensor:
            return pair._read_together(inputs, slice(0, 2)).outputs

        varying = {name for member in self.members for name in member}
        shared = reusable_modules(shared_modules(functional_copy(self.model), varying), in_turn)
        n_weights = len(self.members) * sum(map(Tensor.numel, self.members[0].values()))
        can_stack = n_weights <= budgets.STACKED_WEIGHTS and all(member.keys() == varying for member in self.members)
        expected, tolerance = in_turn(Trunk([])), rounding_tolerance(self.model)
        if not (can_stack and works_under_vmap(lambda: nearly_equal(expected, together(), tolerance))):
            return Shortcuts(shared_modules=shared)
        with ActivationCounter() as counter:
            together()
        return Shortcuts(counter.per_member / input_size(inputs), counter.per_member < counter.shared, shared)

    def read(self, inputs: Inputs, *, in_chunks: bool = False) -> Iterator[FlatOutputs]:
        """Yield all members' outputs, (M, P, C). With `in_chunks`, yield a few at a time if all would be too large."""
        pending, n_done = [], 0
        may_split = in_chunks and not is_symbolic(inputs.rows)
        for flat in self._read_by_fastest_way(inputs):
            pending.append(flat)
            n_done += 1 if flat.outputs.ndim == 2 else len(flat.outputs)
            has_more = n_done < len(self.members)
            if not has_more or (may_split and len(pending) * flat.outputs.numel() > budgets.HELD_DRAWS):
                yield replace(stack_outputs(pending), partial=has_more)
                pending = []

    def _read_by_fastest_way(self, inputs: Inputs) -> Iterator[FlatOutputs]:
        if is_symbolic(inputs.rows):  # a `Trunk` compares values, which an exported program cannot
            if self.shortcuts.mostly_shared and self.runner.exports_vmap:
                return iter([self._read_together(inputs, slice(0, len(self.members)))])
            return self._read_in_turn(inputs, Trunk([]))
        if stack_size := self._stack_size(inputs):
            stacks = chunks(len(self.members), cost=1, budget=stack_size)
            try:
                return iter([self._read_together(inputs, stack) for stack in stacks])
            except RuntimeError:  # these rows take a path that vmap cannot. A fault of another kind recurs below
                pass
        return self._read_in_turn(inputs, Trunk(self.shortcuts.shared_modules))

    def _stack_size(self, inputs: Inputs) -> int:
        """Return how many members `vmap` should take at once, or 0 for a loop. Each stack runs the trunk again."""
        if self.shortcuts.vmap_cost is None or is_autocast_suspended():  # `vmap` ignores autocast for some operations
            return 0
        activations, device = self.shortcuts.vmap_cost * input_size(inputs), placement(self.model)[0]
        if self.shortcuts.mostly_shared and len(self.members) * activations <= budgets.STACK_BEHIND_TRUNK:
            return len(self.members)
        size = vmap_stack_size(activations, device) if is_worth_vmap(activations, device) else 0
        return size if size >= len(self.members) or not self.shortcuts.shared_modules else 0

    def _read_in_turn(self, inputs: Inputs, trunk: Trunk) -> Iterator[FlatOutputs]:
        copies = (trunk.member(self.model, member, first=index == 0) for index, member in enumerate(self.members))
        return map(self.task.read, self.runner.run_each(copies, inputs))

    def _read_together(self, inputs: Inputs, members: slice) -> FlatOutputs:
        """Use `vmap`. The inputs and the shared tensors are not batched, so work on those alone is done once."""
        return read_vmapped(
            lambda tensors: self.task.read(self.runner(with_tensors(self.model, tensors), inputs)),
            {name: stacked[members] for name, stacked in self._stacked.items()},
        )

    @cached_property
    def _stacked(self) -> dict[str, Tensor]:
        with torch.inference_mode(False):
            return {name: torch.stack([member[name] for member in self.members]) for name in self.members[0]}
