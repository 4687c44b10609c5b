"""The precisions in which a job can compute."""

# A precision is named by the bits of its significand. TF32 has those of fp16.
FP32, TF32, BF16 = 24, 11, 8
PRECISIONS = {FP32: "fp32", TF32: "TF32 or fp16", BF16: "bf16"}
