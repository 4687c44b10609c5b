"""A first fine-tuning script: GPT-2 in fp32, AdamW, and no workers. Give it a few MB of text."""

import sys
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel

text = torch.frombuffer(bytearray(Path(sys.argv[1]).read_bytes()), dtype=torch.uint8).long()
rows = text[: len(text) // 512 * 512].view(-1, 512)
loader = torch.utils.data.DataLoader(rows, batch_size=16, shuffle=True)
model = GPT2LMHeadModel(GPT2Config()).cuda().train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
for ids in loader:
    loss = model(ids.cuda(), labels=ids.cuda(), use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
