"""The dense peaks of NVIDIA's GPUs. docs/profile.md cites the data sheets."""

import re
from typing import NamedTuple


class Card(NamedTuple):
    """The TFLOP/s for each type without sparsity, or 0 if it has no unit for that type."""

    fp32: float
    tf32: float
    fp16: float
    bf16: float
    fp8: float
    int8: float
    memory_gb_per_s: float

    def flops_per_s(self, dtype: str) -> float:
        return 1e12 * float(getattr(self, dtype, 0))


# By the end of the name that CUDA gives a card. A MIG slice's name goes on, and so matches none.
_CARDS = {
    "B200": Card(75, 1100, 2250, 2250, 4500, 4500, 7700),
    "H200": Card(66.9, 494.7, 989.4, 989.4, 1978.9, 1978.9, 4800),
    "H200 NVL": Card(60, 417.5, 835.5, 835.5, 1670.5, 1670.5, 4800),
    "H100 80GB HBM3": Card(66.9, 494.7, 989.4, 989.4, 1978.9, 1978.9, 3350),
    "H100 NVL": Card(60, 417.5, 835.5, 835.5, 1670.5, 1670.5, 3900),
    "H100 PCIe": Card(51.2, 378, 756, 756, 1513, 1513, 2000),
    "A100-SXM4-80GB": Card(19.5, 156, 312, 312, 0, 624, 2039),
    "A100 80GB PCIe": Card(19.5, 156, 312, 312, 0, 624, 1935),
    "A100-(SXM4|PCIE)-40GB": Card(19.5, 156, 312, 312, 0, 624, 1555),
    "L40S": Card(91.6, 183, 362, 362, 733, 733, 864),
    "L4": Card(30.3, 60, 121, 121, 242, 242, 300),
    "A40": Card(37.4, 74.8, 149.7, 149.7, 0, 299.3, 696),
    "A10": Card(31.2, 62.5, 125, 125, 0, 250, 600),
    # GeForce cards halve their rate when they accumulate in fp32, which torch does.
    "RTX 4090": Card(82.6, 82.6, 165.2, 165.2, 330.3, 660.6, 1008),
    "RTX 3090": Card(35.6, 35.6, 71, 71, 0, 284, 936),
    r"V100-SXM2-\d+GB": Card(15.7, 0, 125, 0, 0, 0, 900),
    r"V100-PCIE-\d+GB": Card(14, 0, 112, 0, 0, 0, 900),
    "T4": Card(8.1, 0, 65, 0, 0, 130, 300),
}


def card(device: str) -> Card | None:
    return next((each for name, each in _CARDS.items() if re.search(rf"\b{name}$", device)), None)
