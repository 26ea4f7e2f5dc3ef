"""Every limit on size, in one table, and the functions that keep memory within them.

A number counts tensor elements, unless its name or its comment says otherwise.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from .._errors import TooLargeError
from .torch_private import is_symbolic

T = TypeVar("T")


class CpuChunk(int):
    """A budget that suits a CPU's cache. On an accelerator `chunks` uses `ACCELERATOR_CHUNK` instead."""


# Pieces of work: the values that one step holds. These change only speed and memory.
ACCELERATOR_CHUNK = 2**25
SMALL_CHUNK = CpuChunk(2**18)  # stays in a CPU's L2 cache
CHUNK = CpuChunk(2**20)
LARGE_CHUNK = CpuChunk(2**22)
HUGE_CHUNK = 2**24
KERNEL_CHUNK = CpuChunk(5 * 2**17)  # smaller ones cost more calls, and larger ones leave a CPU's cache
VOCABULARY_CHUNK = 2**21  # logits of the tokens that are scored together
ROW_GROUP = 2**24  # outputs of one group of rows
HELD_DRAWS = 2**25  # draws that are held together
TRACE = 2**26  # one trace with its gradients
CPU_TRACE = 2**23  # the same on a CPU, unless the model has many weights
CACHED_JACOBIANS = 2**26  # Jacobians that are cached between the trials of a prior
DROPOUT_PASS = 2**23  # the largest tensor of one pass
CPU_DROPOUT_ROWS = 2**21  # the same for a group of rows on a CPU, whose allocator holds on to several
HEAD_SEARCH = 2**20  # one operation's result, while the last layer is looked for
REPEATED_INPUTS = 2**19  # inputs that are run twice to see if the model is random
HEAD_SOLVER = 2**26  # the heads that are refitted together, with their history
ATTRIBUTION = 2**26  # the vectors that share a pass over the data
ATTRIBUTION_VECTORS = 2**14  # the number of those vectors
TRAINING_TABLE = 2**27  # a data set that is held on the model's device
GATHERED_STEPS = 2**19  # the batches of several training steps
COPIED_BUFFER = 2**16  # counters and observers, which change even in eval mode, are smaller than this
MIN_CHECKED_BYTES = 2**28  # `require_free` lets a smaller allocation pass
GATHERED_BYTES = 2**14  # a rank's message that is larger is broadcast on its own
CACHE_ENTRIES = 256  # input signatures whose plans are cached

# Members that run together under `vmap`.
SMALL_MEMBER = 2**18  # values in one member's pass, above which a CPU is as fast in a loop
STACK = 2**21  # values in the pass of a whole stack
STACKED_MEMBERS = 256
STACKED_WEIGHTS = 2**26  # weights of a whole stack, since stacking copies them
STACK_BEHIND_TRUNK = 2**25  # activations of a stack whose purpose is to share a trunk

# Random numbers that are drawn at a time. Changing one changes the draws of a seed.
MASK_BLOCK = 2**16  # dropout masks
HEAD_DRAWS = 2**24  # draws of a last layer's weights
NETWORK_DRAWS = 2**23  # draws of any weights

# Samples of the data that a `fit` keeps. Changing one changes what it learns from large data.
RESERVOIR = 2**23  # a last layer's features
WIDE_RESERVOIR = 2**24  # the same, where that would leave few positions
SAMPLED_INPUTS = 2**25  # the inputs on which priors are tried
SAMPLED_OUTPUTS = 4096  # their outputs
PRIOR_TRIAL = 2**22  # logits drawn for one trial, unless that leaves fewer than two groups of rows
WIDE_PRIOR_TRIAL = 2**25  # the same with very many outputs
GUARDED_POSITIONS = 4096  # positions on which sampled heads are compared with the model
GUARDED_NETWORK_POSITIONS = 1024  # the same for sampled networks
CHECKED_OUTPUTS = 2**21  # outputs that are checked against their targets
LOSS_SAMPLE = 2**22  # outputs from which a loss's scale is found
NOISE_ROWS = 1024  # rows that are checked for memorisation
NOISE_INPUTS = 2**24  # their inputs
TANGENT_KERNEL = 2**33  # rows × parameters of their gradients
MEMBER_ERRORS = 2**22  # errors by which members are compared with the model
EARLY_CHANNELS = 256  # channels that are read from an early layer
TABLE_COLUMNS = 4096  # a wider input is not read column by column
EARLY_POSITIONS = 1024  # positions from which a channel's deviations are taken, up to twice this many
NOVELTY_ROWS = 2**25  # features and summaries of the rows that novelty compares with
EVIDENCE_ROWS = 2**26  # features of the rows that calibration compares with
SAMPLED_ROWS = 2**15  # the most rows in either
MAX_FEATURES = 2048  # wider features are reduced to this many
MAX_CENTRES = 4096  # centres of groups of nearby rows, besides one for each class
CALIBRATION_DRAWS = 2**22  # logits on which a calibration is fitted
NOISE_RESIDUALS = 2**17  # residuals on which uneven noise is fitted
SKETCHED_ROWS = 2048  # the most rows whose results are sketched, so that a rule can recognise the data
SKETCHED_WORK = 2**28  # rows × weights that the sketch may cost, beyond its minimum of rows
BATCHBALD_DRAWS = 2**27  # draws of BatchBALD's candidates
BATCHBALD_OUTCOMES = 1000  # outcomes of the labels chosen so far. More are sampled

# Sizes past which a cheaper form is taken, or the work is refused.
DENSE_PARAMETERS = 1024  # parameters up to which the curvature is dense by default
DENSE_PARAMETERS_ON_TOKENS = 128  # the same on tokens or pixels, where a call pays at each position
SKETCH = 2**27  # the directions of "lowrank" × its weights, unless that leaves a rank outside the next line's
MIN_SKETCH_RANK, MAX_SKETCH_RANK = 64, 512
EKFAC_PARAMETERS = 2**20  # parameters past which the default is KFAC
DENSE_HEAD_FACTOR = 2048  # outputs of a last layer, past which its factor G is diagonal
DENSE_FACTOR = 5000  # the width past which any other Kronecker factor is diagonal
EXACT_GGN = 2**25  # outputs × positions × parameters, past which an example's outputs are sampled
EXACT_EXAMPLES = 128  # past this, a sampled Fisher takes one probe, and some positions, of each example
DENSE_LOSS_CLASSES = 32  # classes past which a user's loss has the softmax's Hessian, scaled
BACKWARD_CLASSES = 128  # classes past which "mc" draws weights, and takes no backward passes
BACKWARD_OUTPUTS = 256  # the same for a row's real-valued outputs
POST_HEAD_JACOBIAN = 2**28  # values in a dense Jacobian of what follows the last layer
DENSE_PRECONDITIONER = 2048  # weights of a head whose whole Hessian guides its refit
PRECISE_HEAD = 4096  # weights of a head that converges to the last digits
INTEGRATED_CLASSES = 2048  # classes past which a CPU integrates, or draws, only the common ones
DRAWN_CLASSES = 32  # the number of common classes that it draws


def chunks(count: int, *, cost: int, budget: int = CHUNK, device: torch.device | None = None) -> list[slice]:
    """Cut `count` items of `cost` values each into slices of about `budget` values. No items give one empty slice.

    Small chunks keep a CPU's work in its cache. On an accelerator they would only add launches, so pass the `device`
    with any budget that is a `CpuChunk`.
    """
    if is_symbolic(count) or is_symbolic(cost) or count * cost <= budget:  # an exported program takes its rows at once
        return [slice(0, count)]
    if isinstance(budget, CpuChunk) and _is_accelerator(device):
        budget = ACCELERATOR_CHUNK
    step = max(1, budget // max(1, cost))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def map_chunks(function: Callable[..., Tensor], *tensors: Tensor, cost: int, budget: int = CHUNK) -> Tensor:
    """Apply `function` to the same `chunks` of each tensor's rows, and join the results. One chunk takes no views."""
    parts = chunks(tensors[0].shape[0], cost=cost, budget=budget, device=tensors[0].device)
    if len(parts) == 1:
        return function(*tensors)
    return torch.cat([function(*(tensor[part] for tensor in tensors)) for part in parts])


class Joiner(Generic[T]):
    """Joins the parts of a stream as they arrive. Many small tensors that stayed alive would fragment the heap."""

    def __init__(self, join: Callable[[list[T]], T]):
        self._join = join
        self._blocks: list[T] = []  # of 2ᵏ parts each, which merge as the digits of a binary counter carry
        self.n_parts = 0

    def append(self, part: T) -> None:
        self.n_parts += 1
        carries = (self.n_parts & -self.n_parts).bit_length() - 1
        start = len(self._blocks) - carries
        self._blocks[start:] = [self._join([*self._blocks[start:], part])]

    def finish(self) -> T:
        """Return all the parts as one, and let go of them."""
        blocks, self._blocks = self._blocks, []
        return self._join(blocks)


def _is_accelerator(device: torch.device | None) -> bool:
    return device is not None and device.type != "cpu"


def selects_all(index: object, count: int) -> bool:
    """Whether `index` is a slice of all `count` items, so that a small call can skip making views."""
    if not isinstance(index, slice) or index.start or index.step is not None:
        return False
    return index.stop is None or is_symbolic(count) or index.stop == count


def require_free(n_bytes: float, device: torch.device, what: str, advice: str) -> None:
    """Raise `TooLargeError` unless `n_bytes` can be allocated for the work that `what` describes.

    It asks the allocator and writes nothing, so it takes no time. It sees `ulimit -v`, but not a container's limit.
    """
    if n_bytes < MIN_CHECKED_BYTES:
        return
    try:
        torch.empty(min(int(n_bytes), 2**62), dtype=torch.uint8, device=device)
    except RuntimeError:
        raise TooLargeError(
            f"{what} needs {n_bytes / 2**30:,.2f} GiB, and this process cannot allocate that on {device}. {advice}"
        ) from None


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error is a failed allocation, on any device. Only CUDA has a class for that."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and ("out of memory" in str(error) or "can't allocate" in str(error))


def require_draws(count: int, one: Tensor) -> None:
    """Require memory for `count` draws like `one`, twice over, since `sample` copies them to join them."""
    what = f"A sample of {count:,} draws of {one.numel():,} outputs"
    require_free(2 * count * one.numel() * one.element_size(), one.device, what, "Pass fewer rows, or draw fewer.")


def with_cache_entry(cache: dict[Any, T], key: Any, value: T) -> dict[Any, T]:
    """Return a copy of a cache with this entry, less the oldest. Other threads may still be reading the original."""
    return dict([*cache.items(), (key, value)][-CACHE_ENTRIES:])
