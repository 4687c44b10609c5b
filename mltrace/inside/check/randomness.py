"""Give the arms the same random numbers, however they order or split their work."""

from __future__ import annotations

import os
import random
import sys
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from .. import torch_internals
from .output import around, write

# The seed of a job that sets none.
SEED = 20_260_101
_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")

# The rates of the dropouts that the job would have applied.
dropout_rates: set[float] = set()
# For each size of data set: its epoch, and the step and the random number that began that.
_epochs: dict[int, tuple[int, int, int]] = {}
# The recorder counts the steps, and says when the job calls a module without gradients.
state = SimpleNamespace(
    steps=0, has_evaluated=False, evaluated=lambda: None, before_eval={}, knows_worker=False
)


def seed_python(module: Any) -> None:
    module.seed(SEED)


def seed_numpy(module: Any) -> None:
    module.seed(SEED)
    # A generator without a seed, as from default_rng(), gets one from this function.
    module.bit_generator.randbits = random.getrandbits


def use_eager_numbers(inductor_config: Any) -> None:
    inductor_config.fallback_random = True


def _generators() -> dict[str, tuple[Any, Any, Any]]:
    """Return the functions that get, set and seed each of the host's global generators."""
    own, numpy = sys.modules["torch"].default_generator, sys.modules.get("numpy.random")
    return {
        "torch": (own.get_state, own.set_state, own.manual_seed),
        "random": (random.getstate, random.setstate, random.seed),
        **({"numpy": (numpy.get_state, numpy.set_state, numpy.seed)} if numpy else {}),
    }


def _states() -> dict[str, Any]:
    return {name: get() for name, (get, _, _) in _generators().items()}


def _restore(states: dict[str, Any]) -> None:
    for name, saved in states.items():
        _generators()[name][1](saved)


@contextmanager
def _undrawn() -> Iterator[None]:
    states = _states()
    try:
        yield
    finally:
        _restore(states)


def _digest(saved: Any) -> int:
    parts = saved if isinstance(saved, tuple) else [saved]
    return zlib.crc32(repr([p.tolist() if hasattr(p, "tolist") else p for p in parts]).encode())


def torch_state() -> int:
    """Return a hash that changes whenever torch draws a number."""
    torch = sys.modules["torch"]
    on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return _digest((torch.get_rng_state(), *on_gpu))


def _seed_sample(index: object) -> None:
    for _, _, seed in _generators().values():
        seed(zlib.crc32(repr(index).encode()))


class SeedingIndices(list):  # type: ignore[type-arg]
    """A batch's indices. While it is fetched, each seeds the generators as it is handed out."""

    epoch = 0
    is_fetched = False

    def __iter__(self) -> Iterator[Any]:
        for index in super().__iter__():
            if self.is_fetched:
                _seed_sample((self.epoch, index))
            yield index


def _fetch(original: Any, fetcher: Any, indices: Any) -> Any:
    """Draw a sample's augmentation from its index and epoch, whichever worker loads it."""
    worker = sys.modules["torch"].utils.data.get_worker_info()
    own = _states()
    _seed_sample(indices)
    try:
        if worker and not state.knows_worker:
            # Seeding hides that workers start from the same state, so that is recorded instead.
            state.knows_worker, seeded = True, _states()
            with _undrawn():
                original(fetcher, indices)
                used = [n for n, now in _states().items() if _digest(now) != _digest(seeded[n])]
            write("worker", id=worker.id, states=[_digest(own[n]) for n in used])
        if isinstance(indices, SeedingIndices):
            indices.is_fetched = True
        return original(fetcher, indices)
    finally:
        _restore(own)


def _start_loader(original: Any, iterator: Any, loader: Any) -> None:
    """Take back the number that seeds the workers, which persistent workers draw only once."""
    saved = loader.generator and loader.generator.get_state()
    with _undrawn():
        original(iterator, loader)
    if loader.generator:
        loader.generator.set_state(saved)


def _shuffle(original: Any, sampler: Any) -> Iterator[int]:
    """Without a generator of the job's own, shuffle as a DistributedSampler would."""
    torch = sys.modules["torch"]
    if sampler.generator is not None:
        yield from original(sampler)
        return
    size, drawn = len(sampler.data_source), int(torch.randint(1 << 62, (), device="cpu"))
    epoch, *began = _epochs.get(size, (0, state.steps, drawn))
    # A look at the first batch is no epoch. A job that seeds itself again repeats its order.
    if state.steps != began[0] and drawn != began[1]:
        epoch += 1
    _epochs[size] = epoch, state.steps, drawn
    seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) + epoch
    sampler.generator = torch.Generator().manual_seed(seed)
    indices = original(sampler)
    first = [index for _, index in zip(range(1), indices)]
    sampler.generator = None
    yield from first
    yield from indices


def _set_mode(original: Any, module: Any, mode: bool = True) -> Any:
    """Take back the numbers that an evaluation drew, as it may use other batches in each arm."""
    if not sys.modules["torch"].compiler.is_compiling():
        if mode and state.has_evaluated and module is state.evaluated():
            _restore(state.before_eval)
            state.has_evaluated, state.evaluated = False, lambda: None
        elif not mode:
            # A module's children are set within its own call, so it comes last.
            result = original(module, mode)
            state.before_eval, state.evaluated = _states(), weakref.ref(module)
            state.has_evaluated = False
            return result
    return original(module, mode)


def _note_rate(rate: float) -> None:
    dropout_rates.add(round(float(rate), 6))


def _kept_share(rate: float) -> float:
    if rate:
        _note_rate(rate)
    return 1 - rate


def _dropout(input: Any, p: float, train: bool) -> Any:
    return input * _kept_share(p) if train and p else input


def _dropout_in_place(input: Any, p: float, train: bool) -> Any:
    return input.mul_(_kept_share(p)) if train and p else input


def _attention(original: Any) -> Callable[..., Any]:
    def attention(
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        output = original(query, key, value, attn_mask, 0.0, *args, **kwargs)
        return _dropout(output, dropout_p, True)

    return attention


def _recurrent(original: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    original(module, *args, **kwargs)
    if module.dropout and module.num_layers > 1:
        _note_rate(module.dropout)
    module.dropout = 0.0


def _drawn_in_float32(like: Any, draw: Any) -> Callable[..., Any]:
    def drawn(input: Any, **options: Any) -> Any:
        if options or not input.is_floating_point():
            return like(input, **options)
        return draw(input.shape, device=input.device).to(input.dtype)

    return drawn


def _replace(owner: Any, name: str, function: Any) -> None:
    torch_internals.keep_known_to_torchscript(getattr(owner, name), function)
    setattr(owner, name, function)


def patch(torch: Any) -> None:
    torch.manual_seed(SEED)
    data = torch.utils.data
    around(data._utils.fetch._MapDatasetFetcher, "fetch", _fetch)
    around(data.dataloader._BaseDataLoaderIter, "__init__", _start_loader)
    around(data.RandomSampler, "__iter__", _shuffle)
    around(torch.nn.Module, "train", _set_mode)
    _replace(torch, "randn_like", _drawn_in_float32(torch.randn_like, torch.randn))
    _replace(torch, "rand_like", _drawn_in_float32(torch.rand_like, torch.rand))

    # Dropout draws nothing, and scales by the share that it keeps. So one that an arm has lost
    # shows in the gradients, even where others have the same rate.
    torch_internals.run_while_compiling(_note_rate)
    for name in _DROPOUTS:
        _replace(torch._VF, name, _dropout)
        _replace(torch._VF, f"{name}_", _dropout_in_place)
    _replace(torch, "dropout", _dropout)
    attention = _attention(torch.nn.functional.scaled_dot_product_attention)
    _replace(torch.nn.functional, "scaled_dot_product_attention", attention)
    around(torch.nn.RNNBase, "__init__", _recurrent)
