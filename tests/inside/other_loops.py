"""Loops whose steps are no optimizer's, and whose work is unusual: `python other_loops.py NAME...`.

They run as those of scenarios.py do.
"""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import scenarios
import torch
from scenarios import STEPS, loader
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel, T5Config, T5ForConditionalGeneration


def repeat(step, count=STEPS):
    for _ in range(count):
        time.sleep(0.003)
        step()


def each(batches, step):
    for batch in batches:
        repeat(lambda: step(batch), 1)  # noqa: B023


def gpt(**settings):
    sizes = {"vocab_size": 9, "n_embd": 4, "n_layer": 1, "n_head": 1}
    return GPT2LMHeadModel(GPT2Config(bos_token_id=1, eos_token_id=1, **sizes | settings)).eval()


def by_hand_after_an_evaluation():
    model = nn.Linear(4, 1)
    with torch.no_grad():
        each(loader(10 * STEPS, size=2), model)
    each(loader(), lambda batch: model(batch).sum().backward())


def attack():
    model = nn.Linear(4, 1)

    def attack_batch(batch):
        batch.requires_grad_()
        repeat(lambda: torch.autograd.grad(model(batch).sum(), batch), 3)

    each(loader(), attack_batch)


@torch.no_grad()
def inference_after_statistics():
    each(loader(3 * STEPS, size=2), torch.mean)
    each(loader(), nn.Linear(4, 1))


def inference_between_one_offs():
    model = nn.Linear(4, 1)
    model(next(iter(loader(size=3)))).sum().backward()
    with torch.no_grad():
        repeat(lambda: model(torch.ones(8, 4)))
    model(torch.ones(2, 4))


@torch.no_grad()
def denoising():
    encoder, denoiser = nn.Linear(4, 6), nn.Sequential(nn.Linear(4, 4))
    for _ in range(3):
        encoder(torch.ones(1, 4)), encoder(torch.ones(1, 4))
        repeat(lambda: denoiser(torch.ones(8, 4)), STEPS // 3)


@torch.no_grad()
def in_another_thread():
    model = nn.Linear(4, 1)
    thread = threading.Thread(target=repeat, args=(lambda: model(torch.ones(8, 4)),))
    thread.start()
    thread.join()


def in_several_threads():
    model, turns = nn.Linear(4, 1), threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        for _ in range(2):
            pool.submit(repeat, lambda: (turns.wait(), model(torch.ones(8, 4))))


def generate():
    """Each call gives two rows, of which the first ends with its second token."""
    model = gpt()

    def force(ids, scores):
        scores = torch.full_like(scores, -9.0)
        scores[0, 1 if ids.shape[1] == 4 else 2] = scores[1, 2] = 0
        return scores

    options = {"max_new_tokens": 5, "pad_token_id": 1, "logits_processor": [force]}
    repeat(lambda: model.generate(torch.full((2, 3), 2), **options))


def t5():
    sizes = {"vocab_size": 9, "d_model": 4, "d_kv": 4, "d_ff": 4, "num_layers": 1, "num_heads": 1}
    return T5ForConditionalGeneration(T5Config(decoder_start_token_id=0, **sizes))


def beams():
    model, options = t5().eval(), {"num_beams": 3, "min_new_tokens": 4, "max_new_tokens": 4}
    repeat(lambda: model.generate(input_ids=torch.full((2, 7), 2), **options))


def encoder_and_decoder():
    model, labels = t5(), torch.tensor([[2, 3, 1], [2, 1, -100]])
    ids = torch.tensor([[2, 2, 2, 1], [2, 1, 0, 0]])
    repeat(lambda: model(input_ids=ids, attention_mask=ids != 0, labels=labels).loss.backward())


@torch.no_grad()
def decoding_without_a_cache():
    model, lengths = gpt(), iter(range(3, 99))
    repeat(lambda: model(torch.full((2, next(lengths)), 2)))


def packed_with_the_end_as_padding():
    model, ids = gpt(pad_token_id=1), torch.tensor([[2, 2, 1, 2, 1, 2, 2, 1, 1, 1]])
    repeat(lambda: model(ids, labels=ids).loss.backward())


def refilled_buffer():
    model, ids = nn.Embedding(9, 2, padding_idx=0), torch.ones(2, 5, dtype=torch.long)

    def step():
        ids[0, 3:] = 0
        model(ids).sum().backward()
        ids.fill_(1)

    repeat(step)


def recurrent_cell():
    cell = nn.GRUCell(4, 4)
    repeat(lambda: sum(cell(row) for row in torch.ones(5, 8, 4)).sum().backward())


def two_views():
    model = nn.Linear(4, 1)
    each(loader(), lambda batch: model(torch.cat([batch, -batch])).sum().backward())


def collecting():
    model = nn.Linear(4, 1)
    gc.freeze()
    repeat(lambda: (model(torch.ones(8, 4)), gc.collect()))


if __name__ == "__main__":
    scenarios.main(globals())
