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


def encoder_and_given_decoder():
    model, targets = t5(), torch.tensor([[2, 3, 1], [2, 1, 0]])
    ids = torch.tensor([[2, 2, 2, 1], [2, 1, 0, 0]])
    inputs = {"input_ids": ids, "attention_mask": ids != 0, "decoder_input_ids": targets}
    repeat(lambda: model(**inputs).logits.sum().backward())


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(99, 2)

    def forward(self, ids, pad_mask=None, mask=None):
        return self.embedding(ids).sum()


LEFT_PADDED = torch.tensor([[1, 2, 3, 4, 5, 6], [0, 0, 0, 0, 0, 6]])


def train_text(ids, **masks):
    model = Text()
    repeat(lambda: model(ids, **masks).backward())


def hidden_padding():
    train_text(LEFT_PADDED)


def mask_of_the_padding():
    train_text(LEFT_PADDED, pad_mask=LEFT_PADDED == 0)


def mask_of_the_other_sense():
    train_text(LEFT_PADDED, pad_mask=LEFT_PADDED != 0)


def causal_mask():
    train_text(torch.arange(9).view(3, 3), mask=torch.ones(3, 3).tril())


def frozen_teacher():
    student, teacher, ids = Text(), Text().requires_grad_(False), torch.arange(6).view(2, 3)
    repeat(lambda: (student(ids) - teacher(ids)).backward())


@torch.no_grad()
def decoding_with_a_cropped_context():
    """The sequence's axis comes first."""
    model, lengths = Text(), iter(range(1, 99))
    repeat(lambda: model(torch.randint(99, (min(next(lengths), 9), 2))))


def transform_outside_a_loader():
    transform, model = nn.Sequential(nn.Flatten(0)), nn.Linear(4, 64)
    infer = torch.no_grad()(model)
    repeat(lambda: infer(torch.stack([transform(torch.ones(2, 2)) for _ in range(8)])))


def training_outside_torch():
    model = nn.Linear(4, 1)
    for _ in range(5):
        model(torch.ones(99, 4))
    each(loader(), lambda _: time.sleep(0.02))


def repeated_closure():
    model, optimizer = scenarios.model_and_optimizer(torch.optim.LBFGS)

    def closure():
        loss = model(torch.randn(8, 4)).square().sum()
        loss.backward()
        return loss

    repeat(lambda: optimizer.step(closure))


def adversarial_training():
    model, optimizer = scenarios.model_and_optimizer()
    batch = torch.ones(8, 4, requires_grad=True)

    def step():
        (gradient,) = torch.autograd.grad(model(batch).sum(), batch)
        model(batch + gradient).sum().backward()
        optimizer.step()

    repeat(step)


@torch.no_grad()
def forward_called_directly():
    model = nn.Sequential(nn.Flatten(0, 1), nn.Linear(4, 1))
    repeat(lambda: model.forward(torch.ones(2, 5, 4)))


def collecting():
    model = nn.Linear(4, 1)
    gc.freeze()
    repeat(lambda: (model(torch.ones(8, 4)), gc.collect()))


if __name__ == "__main__":
    scenarios.main(globals())
