"""How the time to mask a text grows with its size, on texts made to be slow.

    python benchmarks/masking.py

Each text goes through every masking path at two sizes. Eight times the size should take about
eight times as long; a quadratic path would take 64 times as long.
"""

import io
import time

from mltrace.record.secrets.redact import Redactor, find_secrets

SMALL, LARGE = 40_000, 320_000
REPEATED = [
    *("x:", "key=", "key='", "token=1 ", "token=$", "--key ", "${key-", "key: ", "a.", "-", " "),
    *("://a:", "eyJ-", "eyJaaaaaaaaa.", "sk-", "Bearer ", "PRIVATE KEY-----", "wandb login --a "),
    *("password=abcdef ", "diff --git a\n", "Aa1"),
]
TEXTS = {
    **{repr(unit): lambda size, unit=unit: unit * (size // len(unit)) for unit in REPEATED},
    "a bracket, then spaces": lambda size: "token = (" + " " * size,
    "distinct secrets": lambda size: "".join(f'token="a{n:010}"\n' for n in range(size // 20)),
}


def seconds(text):
    began = time.process_time()
    redactor = Redactor(find_secrets({"value": text, text: "name", "command": [text, text]}))
    redactor.tree({"value": text, text: "name", "command": [text, text]})
    redactor.file("script.sh", text)
    redactor.copy(io.BytesIO(text.encode()), io.BytesIO())
    return time.process_time() - began


if __name__ == "__main__":
    print(f"{'text':26}{SMALL:>9,} B{LARGE:>9,} B  ratio")
    for name, make in TEXTS.items():
        small, large = seconds(make(SMALL)), seconds(make(LARGE))
        print(f"{name:26}{small:9.3f} s{large:9.3f} s{large / small:7.1f}")
