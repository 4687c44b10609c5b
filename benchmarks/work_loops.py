"""Ordinary uses of TRL, transformers and diffusers, with random weights: `work_loops.py NAME`."""

import random
import sys

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH, LAYERS = (768, 6) if DEVICE == "cuda" else (48, 1)
WORDS = 20_000
# work_probe.py reads the counts from here.
COUNTS = getattr(torch, "probe_counts", [])


def tokenizer_and_texts(count):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["<pad>", "<eos>", *(f"w{number}" for number in range(2, WORDS))]
    inner = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<eos>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    lengths = (min(500, 10 + int(random.expovariate(1 / 100))) for _ in range(count))
    texts = [" ".join(random.choices(words[2:], k=length)) + " " for length in lengths]
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>"
    ), texts


def fine_tune(packing):
    from datasets import Dataset
    from transformers import LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    tokenizer, texts = tokenizer_and_texts(20_000 if DEVICE == "cuda" else 500)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_hidden_layers": LAYERS}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, num_attention_heads=12, **sizes))
    settings = SFTConfig(
        "out",
        max_steps=100_000,
        per_device_train_batch_size=16 if DEVICE == "cuda" else 1,
        max_length=512,
        packing=packing,
        use_cpu=DEVICE == "cpu",
        bf16=DEVICE == "cuda",
        save_strategy="no",
        report_to=[],
    )
    data = Dataset.from_dict({"text": texts})
    SFTTrainer(model, args=settings, train_dataset=data, processing_class=tokenizer).train()


def generate():
    from transformers import GPT2Config, GPT2LMHeadModel

    # With so few words, the rows end at different times.
    config = GPT2Config(vocab_size=16, n_embd=WIDTH, n_layer=LAYERS, eos_token_id=1, bos_token_id=1)
    model = GPT2LMHeadModel(config).to(DEVICE).eval()
    while True:
        prompts = torch.randint(2, 16, (16, 32), device=DEVICE)
        rows = model.generate(prompts, max_new_tokens=12, do_sample=True, pad_token_id=1)
        texts = rows[:, 32:].tolist()
        COUNTS.append(sum(text.index(1) + 1 if 1 in text else len(text) for text in texts))


def embed():
    from transformers import BertConfig, BertModel

    tokenizer, texts = tokenizer_and_texts(4096)
    config = BertConfig(vocab_size=WORDS, hidden_size=WIDTH, num_hidden_layers=LAYERS)
    model = BertModel(config).to(DEVICE).eval()
    while True:
        batch = tokenizer(random.sample(texts, 32), padding=True, return_tensors="pt").to(DEVICE)
        with torch.inference_mode():
            model(**batch).last_hidden_state.mean(1).cpu()


def unet():
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    size, channels = (64, (128, 256)) if DEVICE == "cuda" else (8, (32, 32))
    return UNet2DModel(size, block_out_channels=channels, layers_per_block=1, **blocks).to(DEVICE)


def pipeline():
    from diffusers import DDIMPipeline, DDIMScheduler

    pipe = DDIMPipeline(unet(), DDIMScheduler())
    pipe.set_progress_bar_config(disable=True)
    while True:
        COUNTS.append(len(pipe(batch_size=8, num_inference_steps=8).images))


@torch.no_grad()
def denoise():
    from diffusers import DDIMScheduler

    model, scheduler = torch.compile(unet()), DDIMScheduler()
    scheduler.set_timesteps(50)
    while True:
        images = torch.randn(16, 3, *[model.config.sample_size] * 2, device=DEVICE)
        for time in scheduler.timesteps:
            images = scheduler.step(model(images, time.to(DEVICE)).sample, time, images).prev_sample


@torch.no_grad()
def classify():
    from torchvision.models import resnet18

    model = torch.compile(resnet18().to(DEVICE).eval(), mode="reduce-overhead")
    images = torch.randn(128, 3, 224, 224, device=DEVICE)
    while True:
        COUNTS.append(len(model(images).argmax(1)))


if __name__ == "__main__":
    random.seed(0)
    name = sys.argv[1]
    fine_tune(name == "packed") if name in ("padded", "packed") else globals()[name]()
