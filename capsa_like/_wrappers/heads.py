"""A model with several heads: a wrapper for each, and one pass for all."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from .._data.batches import CollateFn, HeadName
from .._errors import DataError, MissingAttributeError, OptionError, WrongTypeError
from .._kernel.output import Measure, UncertaintyOutput, with_index
from .._model.inputs import Inputs, join_ragged
from .._model.run import nearly_equal
from .._model.trials import assigns_attributes, try_or_none
from .._model.trunk import SharedPass, trunk_of
from .._runtime import files, registry
from .._runtime.budgets import with_cache_entry
from .._runtime.torch_private import outside_compile
from . import stored
from .estimator import Estimator, checked_rows

_BY_HEAD = ("output_fn", "loss", "task", "class_dim", "from_logits", "noise_std", "variance", "ignore_index")
Results = dict[str, UncertaintyOutput]


@registry.pickled
class MultiHead(nn.Module):
    """A wrapper for each head of one model. A call returns a dict of results, by head.

    `wrap` and every wrapper return one if their `output_fn` is a dict by head. `loss`, `task`, `class_dim`,
    `from_logits`, `noise_std`, `variance` and `ignore_index` may then be dicts too. `wrapped[name]` is one head's
    wrapper, for `compare`, `acquire`, `export` and all else that takes a single result.

    `wrap`, and Laplace and the bootstrap on the last layer, run the modules before the heads once for all of them.
    Other methods make their passes for each head. Members that `fit` would train are refused, as they would learn
    one head alone: train them yourself, and pass their list to `EnsembleWrapper`.

    Args:
        wrappers: one for each head, by name, all of the same model. Their methods may differ.

    Example:
        ```python
        class TwoHeads(nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.kind, self.size = model[:-1], model[-1], nn.Linear(model[-1].in_features, 1)

            def forward(self, x):
                features = self.body(x)
                return self.kind(features), self.size(features)

        both = TwoHeads()
        sizes = both(x[:100])[1].detach() + 0.1 * torch.randn(100, 1)
        heads = capsa_like.wrap(
            both,
            output_fn={"kind": lambda pair: pair[0], "size": lambda pair: pair[1]},
            loss={"kind": nn.CrossEntropyLoss(), "size": nn.MSELoss()},
        ).fit(x[:100], {"kind": y[:100], "size": sizes})
        print(heads(x_new[:4])["size"].total)
        ```
    """

    def __init__(self, wrappers: Mapping[str, nn.Module]):
        super().__init__()
        if not _has_names(wrappers) or not all(map(_is_wrapper, wrappers.values())):
            raise WrongTypeError("MultiHead takes a dict of one or more wrappers, with strings for its keys.")
        self.wrappers, self._names = nn.ModuleList(wrappers.values()), tuple(wrappers)
        self._trunks: dict[Any, tuple[list[Any], list[str]]] = {}
        for name, estimator in self._estimators.items():
            if list(map(id, estimator.method.models)) != list(map(id, self._first.method.models)):
                raise OptionError(f"The head {name!r} wraps another model than {self._names[0]!r}. Wrap one model.")
            if estimator.nest.trained_levels:
                raise OptionError(
                    f"Members that fit trains would learn the head {name!r} alone. Train them on all heads yourself, "
                    "and pass their list to EnsembleWrapper."
                )
            estimator.head = HeadName(name, self._names)

    @property
    def _estimators(self) -> dict[str, Estimator]:
        return {name: vars(wrapper)["_estimator"] for name, wrapper in zip(self._names, self.wrappers, strict=True)}

    @property
    def _first(self) -> Estimator:
        return self._estimators[self._names[0]]

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise OptionError(f"There is no head {name!r}. The heads are {', '.join(map(repr, self._names))}.")
        return self.wrappers[self._names.index(name)]

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name[0] != "_" and name != "wrappers" and hasattr(self.wrappers[0], name):
                raise MissingAttributeError(f"Each head has its own {name}: wrapped[{self._names[0]!r}].{name}.")
            return super().__getattr__(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def fit(
        self,
        data: Any = None,
        targets: Any = None,
        *,
        validation: Any = None,
        batch_size: int = 128,
        collate_fn: CollateFn | None = None,
        progress: bool | None = None,
        group: "torch.distributed.ProcessGroup | None" = None,
    ) -> Self:
        """Fit each head in turn, as `Wrapper.fit` does. If one fails, all stay as they were.

        Args:
            data: as for one head, but it must be possible to read it again. A batch holds its targets as a dict by
                head, as in `(x, {"kind": y, "size": z})`, or is a dict with a key for each head.
            targets: a dict by head, if `data` is tensors or arrays.
            validation: held-out data in any of those forms.
            batch_size: the rows in a batch, for data that is not in batches yet.
            collate_fn: makes a batch from a list of a dataset's rows.
            progress: whether to show a bar. `None` shows one on a terminal or in a notebook.
            group: a `torch.distributed` group, to fit on several processes.
        """
        if isinstance(data, Iterator) or isinstance(validation, Iterator):
            raise DataError("Each head reads the data, but it can be read only once. Pass a DataLoader or a list.")
        before = [(estimator, estimator.fit) for estimator in self._estimators.values()]
        batching = {"batch_size": batch_size, "collate_fn": collate_fn, "progress": progress}
        for name in self._names:
            try:
                self[name].fit(data, targets, validation=validation, group=group, **batching)
            except BaseException as error:
                for estimator, fit in before:
                    estimator.adopt(fit)
                error.add_note(f"This came from the head {name!r}.")
                raise
        return self

    def forward(self, *args: Any, **kwargs: Any) -> Results:
        """A dict of results by head, for one batch. Call it as `wrapped(...)`.

        Args:
            args: the model's positional arguments.
            kwargs: its keyword arguments.
        """
        return outside_compile(self._results)(Inputs(args, kwargs), "entropy")

    if TYPE_CHECKING:

        def __call__(self, *args: Any, **kwargs: Any) -> Results: ...

    def predict(
        self, data: Any, *, batch_size: int = 128, collate_fn: CollateFn | None = None, measure: Measure = "entropy"
    ) -> Results:
        """A dict of results by head, for a whole data set, as [`Wrapper.predict`][capsa_like.Wrapper.predict] gives.

        Args:
            data: the rows, in any form that `fit` takes. Targets are ignored.
            batch_size: the rows in a batch, for data that is not in batches yet.
            collate_fn: makes a batch from a list of a dataset's rows, such as texts of different lengths.
            measure: "entropy", "variance" or "pairwise_kl", for every head.
        """
        parts: dict[str, list[UncertaintyOutput]] = {name: [] for name in self._names}
        with torch.no_grad():
            batches = self._first.read_unlabelled(data, "data", batch_size, collate_fn)
            for batch in batches:
                for name, out in self._results(batch.inputs, measure).items():
                    parts[name].append(checked_rows(out, batch).cpu())
        for estimator in self._estimators.values():
            estimator.current_fit()  # a call on an accelerator learns of an unrecorded change one call late
        return {name: with_index(join_ragged(outputs), batches.indexes) for name, outputs in parts.items()}

    def save(self, path: files.FilePath) -> None:
        """Write one file for `capsa_like.load(path, model, output_fn={...})`.

        Args:
            path: the file to write. An interrupted save leaves an earlier file as it was.
        """
        contents, tensors = {}, dict[str, Tensor]()
        for number, name in enumerate(self._names):
            contents[name], head_tensors = stored.describe(self[name]._stored_form())
            tensors |= {f"{number}/{key}": tensor for key, tensor in head_tensors.items()}
        files.save(path, {"heads": contents}, tensors)

    def _results(self, inputs: Inputs, measure: Measure) -> Results:
        """Return each head's result. Heads whose methods make one plain pass share the modules before them."""
        estimators = self._estimators
        sharing = {
            name: estimator
            for name, estimator in estimators.items()
            if estimator.fit and estimator.method.exposes_features(estimator.fit)
        }
        inputs.require_no_cache()
        trunk = [] if len(sharing) < 2 or inputs.wants_gradient or not inputs.rows else self._trunk(sharing, inputs)
        shared = _decompose_heads(sharing, inputs, trunk, measure)
        return {
            name: shared[name] if name in shared else estimator.decompose(inputs, measure)
            for name, estimator in estimators.items()
        }

    def _trunk(self, sharing: dict[str, Estimator], inputs: Inputs) -> list[str]:
        """Return the names of the modules to run once. There are none if the model needs a side effect of them."""
        fits, key = [estimator.fit for estimator in sharing.values()], (*inputs.kwargs, len(inputs.args))
        cached = self._trunks.get(key)
        if cached is None or list(map(id, cached[0])) != list(map(id, fits)):
            model = self._first.method.models[0]
            names = trunk_of(model, {name for estimator in sharing.values() for name in _head_parameters(estimator)})
            separate = _decompose_heads(sharing, inputs, [], "entropy")
            shared = try_or_none(
                "do without a side effect", lambda: _decompose_heads(sharing, inputs, names, "entropy")
            )
            agrees = shared and all(nearly_equal(out.logits, shared[name].logits) for name, out in separate.items())
            if not agrees or assigns_attributes(model, self._first.method.runner, inputs):
                names = []
            cached = fits, names
            self._trunks = with_cache_entry(self._trunks, key, cached)
        return cached[1]

    def train(self, mode: bool = True) -> Self:
        """Set the wrapper's own flag, and leave the model's alone.

        Args:
            mode: the new value of `training`.
        """
        self.training = mode
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {"wrappers": {name: self[name] for name in self._names}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        MultiHead.__init__(self, state["wrappers"])


def _decompose_heads(estimators: dict[str, Estimator], inputs: Inputs, trunk: list[str], measure: Measure) -> Results:
    """Call each head, with the modules named in `trunk` run only for the first."""
    with SharedPass(trunk) if trunk else nullcontext():
        return {name: estimator.decompose(inputs, measure) for name, estimator in estimators.items()}


def _head_parameters(estimator: Estimator) -> list[str]:
    """Return the names of the parameters in a fitted head's last layer, if its method or its stages have found one."""
    fit = estimator.required_fit()
    last_layer = estimator.method.last_layer(fit)
    if last_layer is None and fit.feature_source is not None:
        last_layer = fit.feature_source.last_layer
    return [] if last_layer is None else last_layer.parameters


def _is_wrapper(value: Any) -> bool:
    """Whether this is a `Wrapper`. That class imports this file, so it is known here by its estimator."""
    return isinstance(getattr(value, "_estimator", None), Estimator)


def _has_names(given: Any) -> bool:
    """Whether this is a dict with one or more keys, all of them strings."""
    return isinstance(given, Mapping) and bool(given) and all(isinstance(name, str) for name in given)


def by_head(make: Callable[..., nn.Module], model: Any, options: dict[str, Any]) -> MultiHead:
    """Build a `MultiHead` by calling `make(model, **options)` for each head."""
    if isinstance(model, MultiHead):
        inner = {name: model[name] for name in model}
    elif _has_names(options["output_fn"]):
        inner = dict.fromkeys(options["output_fn"], model)
    else:
        raise OptionError("output_fn must be a function, or a dict of one or more functions by the names of the heads.")
    head_options = options_by_head(list(inner), {name: value for name, value in options.items() if name != "model"})
    return MultiHead({name: make(inner[name], **head_options[name]) for name in inner})


def options_by_head(names: Sequence[str], options: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return each head's options. A head that a dict leaves out gets that option's default."""
    per_head = {name: value for name, value in options.items() if name in _BY_HEAD and isinstance(value, Mapping)}
    for name, value in per_head.items():
        if unknown := [head for head in value if head not in names]:
            raise OptionError(f"{name} names the head {unknown[0]!r}, but the heads are {list(names)}.")
    if options.get("output_fn") is not None and "output_fn" not in per_head:
        raise OptionError(f"output_fn must be a dict of functions by head: {list(names)}.")
    common = {name: value for name, value in options.items() if name not in per_head}
    return {
        head: common | {name: by_name[head] for name, by_name in per_head.items() if head in by_name} for head in names
    }
