"""Call each library under each of its sensible settings. The first setting is the nearest to its default.

A Laplace setting is a function `(row, prior) -> covariance` on the case's new rows, and a dropout setting is
`(case, count) -> draws`. BackPACK and curvlinops give a curvature and stop there, so the reference Jacobian turns it
into a covariance for them.
"""

import contextlib
import functools
import itertools
from collections.abc import Mapping

import torch
from forms import loader
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from zoo_case import NOISE_STD, main_output
from zoo_reference import linearise, positions, tiled, uncertain_names

from capsa_like import DropoutWrapper, LaplaceWrapper


def ours(layers, curvature):
    def covariance(row, prior):
        case, data = row.problem()
        wrapped = LaplaceWrapper(case.model, layers=layers, curvature=curvature, prior_precision=prior, **case.options)
        return case.on_new(wrapped.fit(data or case.batches(row.size), progress=False).covariance)

    return covariance


def our_dropout(case, count):
    return positions(case, case.on_new(DropoutWrapper(case.model, n_samples=count, **case.options).sample), leading=1)


class Adapter(nn.Module):
    """The model as the peers need it, with one tensor or dict in, and one tensor out with classes on `class_dim`.

    With `whiten`, a heteroscedastic model returns mean / std, whose squared error has the right curvature.
    """

    def __init__(self, case, class_dim, whiten=False):
        super().__init__()
        self.model, self.pair, self.whiten = case.model, case.task == "heteroscedastic", whiten
        self.n_args, self.keys = len(case.args), list(case.kwargs)
        with torch.no_grad():
            output = case.on_new(case.model)
        ndim, self.unpacks = main_output(output).ndim, not torch.is_tensor(output)
        order = [axis for axis in range(ndim) if axis != case.class_dim % ndim]
        order.insert(class_dim % ndim, case.class_dim % ndim)
        self.column, self.order = ndim == 1, None if order == sorted(order) else order
        self.eval()

    def forward(self, x):
        if self.keys:
            output = self.model(**{key: x[key] for key in self.keys})
        else:
            output = self.model(x) if self.n_args == 1 else self.model(*(x[str(n)] for n in range(self.n_args)))
        if self.pair:
            return output[0] / output[1].sqrt().detach() if self.whiten else output
        output = output if isinstance(output, torch.fx.Proxy) else main_output(output)
        output = output.unsqueeze(1) if self.column else output
        return output.permute(*self.order) if self.order else output


def _joined(args, kwargs):
    return dict(kwargs) or (args[0] if len(args) == 1 else {str(n): x for n, x in enumerate(args)})


def _pairs(case, rows):
    """Return (input, targets) for the adapter, with labels shifted and a single output as a column."""
    targets = case.targets[rows]
    if case.shifted:
        targets = torch.cat([targets[:, 1:], torch.full_like(targets[:, :1], -100)], 1)
    if case.task != "classification":
        targets = targets.view(len(targets), -1).to(case.dtype)
    return _joined([x[rows] for x in case.args], {key: x[rows] for key, x in case.kwargs.items()}), targets


def _loss(case):
    """Return the summed loss, and the factor that makes it the negative log likelihood."""
    if case.task == "classification":
        return nn.CrossEntropyLoss(reduction="sum"), 1
    if case.task in ("binary", "multilabel"):
        return nn.BCEWithLogitsLoss(reduction="sum"), 1
    return nn.MSELoss(reduction="sum"), 0.5 / (NOISE_STD**2 if case.task == "regression" else 1)


def _covariance(row, curvature, prior, names=None):
    """Return the covariance J (H + δI)⁻¹ Jᵀ over the named parameters."""
    case = row.problem()[0]
    j = linearise(case, names or "all", case.new_args, case.new_kwargs).jacobian
    return (
        j
        @ torch.linalg.solve(curvature.double() + prior * torch.eye(len(curvature)), j.flatten(0, 1).T).T.view_as(j).mT
    )


def laplace_torch(layers, structures):
    def covariance(structure, backend, options, row, prior):
        import laplace
        from laplace import likelihoods

        case, data = row.problem()
        likelihood = {
            "binary": likelihoods.BernoulliLikelihood(),
            "multilabel": likelihoods.BernoulliLikelihood(),
            "heteroscedastic": likelihoods.HeteroscedasticGaussianLikelihood(),
        }.get(case.task, case.task)
        model, new = Adapter(case, -1), _joined(case.new_args, case.new_kwargs)
        options = {**options, "prior_precision": prior, "backend": getattr(laplace.curvature, backend)}
        if backend == "BackPackGGN" and isinstance(case.model, nn.Sequential) and not (model.order or row.form):
            model = case.model  # BackPACK refuses any module that it does not know, the adapter included
        if options.pop("named", False):
            options["last_layer_name"] = _name_in(model, case.inner.get_submodule(case.head))
        if isinstance(new, Mapping):
            options["dict_key_x"] = next(iter(new))
        if case.task == "regression":
            options["sigma_noise"] = NOISE_STD

        def batch(rows):
            x, y = _pairs(case, rows)
            return {**x, "labels": y} if isinstance(x, Mapping) else (x, y)

        fitted = laplace.Laplace(model, likelihood, {"last": "last_layer"}.get(layers, layers), structure, **options)
        fitted.fit(data or loader(batch, len(case.targets), row.size))
        result = fitted(new)  # It holds the covariance only in regression. The method below feeds the other links.
        return (result if isinstance(result, tuple) else fitted._glm_predictive_distribution(new))[-1]

    settings = {}
    for structure in structures:
        backends = ["CurvlinopsGGN", "AsdlGGN", "BackPackGGN", *([] if structure == "kron" else ["GGNInterface"])]
        if layers == "last":
            reductions = [{"named": True, "feature_reduction": how} for how in ("pick_first", "pick_last", "average")]
            trials = [*itertools.product(backends, [{}, {"named": True}]), *itertools.product(backends[:1], reductions)]
        else:
            trials = [*itertools.product(backends, [{}]), ("AsdlGGN", {"enable_backprop": True})]
            trials += [("CurvlinopsGGN", {"asdl_fisher_kwargs": {"kfac_approx": "reduce"}})] * (structure == "kron")
        for backend, options in trials:
            label = f"{structure}, {backend}, {options}".removesuffix(", {}")
            settings[label] = structure, functools.partial(covariance, structure, backend, options)
    return settings


def _name_in(model, module):
    return next(name for name, candidate in model.named_modules() if candidate is module)


def backpack(structure):
    """Return BackPACK's settings. KFLR is its KFAC with the exact loss Hessian, and needs all rows in one batch."""

    def covariance(adapt, convert, row, prior):
        from backpack import backpack, extend, extensions
        from backpack.custom_module.permute import Permute

        case = row.problem()[0]
        parameters = [case.inner.get_parameter(name) for name in uncertain_names(case.inner)]
        (x, y), (loss, factor) = _pairs(case, slice(None)), _loss(case)
        adapter = Adapter(case, 1, whiten=True)
        adapt = adapt or adapter.column or adapter.unpacks
        bare = nn.Sequential(case.model, Permute(*adapter.order)) if adapter.order else case.model
        model = extend(adapter if adapt else bare, use_converter=convert)
        value = extend(loss)(model(x) if adapt else model(*case.args, **case.kwargs), y)
        with backpack(extensions.KFLR() if structure == "kron" else extensions.DiagGGNExact()):
            value.backward()

        def block(parameter):
            if parameter.grad is None:
                return torch.zeros(parameter.numel(), parameter.numel())
            if structure == "diag":
                return parameter.diag_ggn_exact.flatten().diag()
            return functools.reduce(torch.kron, [part.contiguous() for part in parameter.kflr])

        return _covariance(row, factor * torch.block_diag(*map(block, parameters)), prior)

    trials = {"extend": (False, False), "use_converter": (False, True), "use_converter, adapter": (True, True)}
    return {label: (structure, functools.partial(covariance, *trial)) for label, trial in trials.items()}


def curvlinops(structure):
    def covariance(options, used_only, row, prior):
        from curvlinops import GGNLinearOperator, KFACLinearOperator

        case, data = row.problem()
        model = Adapter(case, 1 if case.task == "classification" else -1, whiten=True)
        names, new = uncertain_names(case.inner), _joined(case.new_args, case.new_kwargs)
        if used_only:
            gradients = torch.autograd.grad(
                model(new).sum(), [*map(case.inner.get_parameter, names)], allow_unused=True
            )
            names = [name for name, gradient in zip(names, gradients, strict=True) if gradient is not None]
        if isinstance(new, Mapping):
            options = {**options, "batch_size_fn": lambda x: len(next(iter(x.values())))}
        loss, factor = _loss(case)
        data = data or loader(functools.partial(_pairs, case), len(case.targets), row.size)
        kind = functools.partial(KFACLinearOperator, fisher_type="type-2") if structure == "kron" else GGNLinearOperator
        operator = kind(model, loss, [*map(case.inner.get_parameter, names)], data, **options)
        return _covariance(row, factor * (operator @ torch.eye(operator.shape[1], dtype=case.dtype)), prior, names)

    unchecked = {"check_deterministic": False}
    trials = [({}, False), (unchecked, False), (unchecked, True)]
    if structure == "kron":
        trials += [
            ({**unchecked, "kfac_approx": "reduce"}, False),
            ({**unchecked, "separate_weight_and_bias": False}, False),
        ]
    settings = {
        f"{options}{', used parameters only' * used}": (structure, functools.partial(covariance, options, used))
        for options, used in trials
    }
    return settings | {"unfused kernels": (structure, _unfused()(functools.partial(covariance, unchecked, True)))}


@contextlib.contextmanager
def _unfused():
    """Turn off torch's fused attention and recurrent kernels, which lack forward derivatives or skip dropout."""
    fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(enabled=False):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast)


def baal():
    def patched(case, count):
        from baal.bayesian.dropout import patch_module

        return tiled(case, patch_module(case.model).eval(), count)

    def module(case, count):
        from baal.bayesian.dropout import MCDropoutModule

        return tiled(case, MCDropoutModule(case.model).eval(), count)

    settings = {"patch_module": patched, "MCDropoutModule": module, "unfused kernels": _unfused()(patched)}
    return {label: ("dropout", draw) for label, draw in settings.items()}
