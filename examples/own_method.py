"""Two methods of your own, on public names: test-time augmentation, and SWAG (Maddox et al., 2019)."""

import torch
from torch import nn

import capsa_like
from capsa_like.extend import SamplingWrapper


class TestTimeAugmentation(SamplingWrapper):
    """The model on noisy copies of its input. For images, flip or shift them instead."""

    source = "augmentation"

    def __init__(self, model, *, std=0.1, n_samples=20, **options):
        super().__init__(model, **options)  # std and n_samples are kept, and saved with the wrapper

    def draws(self, model, generator, x):
        for _ in range(self.n_samples):
            noise = torch.randn(x.shape[1:], generator=generator, device=x.device)  # the same for every row
            yield model(x + self.std * noise.to(x.dtype))


class SWAG(SamplingWrapper):
    """A Gaussian over the weights that SGD visits: half a diagonal covariance, and half a low-rank one."""

    def __init__(self, model, *, epochs=10, lr=0.05, n_samples=20, **options):
        super().__init__(model, **options)

    def learn(self, model, generator, data):
        weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
        optimiser, visited = torch.optim.SGD(weights.values(), self.lr), []
        for _ in range(self.epochs):
            for batch in data:
                optimiser.zero_grad()
                batch.loss(model).backward()
                optimiser.step()
            visited.append({name: p.detach().clone() for name, p in weights.items()})
        return {name: torch.stack([snapshot[name] for snapshot in visited]) for name in weights}

    def draws(self, model, generator, *args, **kwargs):
        def normal(*shape):
            return torch.randn(shape, generator=generator, device=generator.device)

        for _ in range(self.n_samples):
            mixture, weights = normal(self.epochs) / (self.epochs - 1) ** 0.5, {}
            for name, visited in self.state.items():
                mean = visited.mean(0)
                low_rank = torch.tensordot(mixture.to(mean), visited - mean, 1)
                weights[name] = mean + (visited.std(0) * normal(*mean.shape).to(mean) + low_rank) / 2**0.5
            yield torch.func.functional_call(model, weights, args, kwargs)


if __name__ == "__main__":
    torch.manual_seed(0)
    x = torch.randn(1500, 2)
    y = (x.prod(1) + 0.2 * torch.randn(1500) > 0).long()
    model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(200):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x[:1000]), y[:1000]).backward()
        optimiser.step()

    methods = {"augmentation": TestTimeAugmentation, "SWAG": SWAG, "Laplace": capsa_like.LaplaceWrapper}
    for method in (TestTimeAugmentation, SWAG):
        capsa_like.testing.check_wrapper(method)
    wrappers = {name: method(model).fit(x[:1000], y[:1000]) for name, method in methods.items()}
    print(report := capsa_like.compare(wrappers, (x[1000:], y[1000:])))
    print("worth labelling:", capsa_like.acquire(wrappers["SWAG"], x[1000:], 5).tolist())

    wrappers["SWAG"].save("swag.safetensors")
    print(capsa_like.load("swag.safetensors", model)(x[:3]))  # in another process, import SWAG first
