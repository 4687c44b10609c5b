"""Sort kernels and operators into classes of work, such as matmul or attention."""

import re
from collections.abc import Sequence
from functools import lru_cache

COMMUNICATION = "communication"
COPY = "copy"
OPTIMIZER = "optimizer"
MATMUL = "matmul"
# These two classes are what a finding can name. Other matmuls and fused attention are not in them.
FP32_MATMUL = "fp32 matmul"
UNFUSED_ATTENTION = "unfused attention"
OTHER = "other"

_COMMUNICATES = re.compile(
    r"nccl(Dev|Symk?Dev)?Kernel|cross_device_reduce|multimem_all_reduce|(one|two)_shot_all_reduce"
    r"|rccl\w*Kernel|mscclKernel|oneccl"
)
# The name of a kernel or of an operator has the first class whose pattern it matches.
_PATTERNS = {
    "attention": r"attention|attn|flash(?!infer)|fmha|sdpa|kvcachekernel|dot_do_o|convert_dq"
    r"|^bwd_kernel_d[kq]",
    "convolution": r"conv(?!ert)|fprop|dgrad|wgrad|winograd|scudnn|igemm_(fwd|bwd|wrw)",
    MATMUL: r"gemm|gemv|nvjet|matmul|splitkreduce|triton_tem|cijk_|wvsplitk|mkldnn_rnn"
    r"|::(linear|(_\w+_|b|add|baddb)?mm|_addmm_activation)$",
    OPTIMIZER: r"adam|fusedsgd|fused_sgd|fusedoptimizer|lamb(?!da)",
    "normalization": r"(layer|batch|group|rms|instance)_?norm|gammabeta|bn_[fb]w|softmax",
    "reduction": r"reduce|pool|nll_loss|scan|sort|topk|::(sum|mean|norm|\w*_norm|a?max|a?min)$",
    "indexing": r"index|gather|scatter|embedding|catarray|::cat$",
    "elementwise": r"elementwise|multi_tensor_apply|^aten::",
}
# torch.compile names a kernel after all the operators in it, so only its prefix tells its class.
_COMPILED = {"triton_poi": "elementwise", "triton_for": "elementwise"}
_COMPILED |= {"triton_red": "reduction", "triton_per": "reduction"}
# Those of cuBLAS's kernels that multiply fp32 on the CUDA cores. TF32 kernels have other names.
_FP32 = re.compile(r"(?<![a-z0-9])sgemm|gemm_f32f32_f32f32_f32")
_BATCHED_MATMULS = ("aten::bmm", "aten::baddbmm")
# The number of batched matmuls on each side of attention's softmax, forward and backward.
_MATMULS_BESIDE = {"aten::_softmax": 1, "aten::_softmax_backward_data": 2}
# They are at most this many calls away. On a CPU, views count as calls too.
_MAX_DISTANCE = 150


@lru_cache(maxsize=1 << 14)
def _by_name(name: str) -> str:
    if name[:10] in _COMPILED:
        return _COMPILED[name[:10]]
    lower = name.lower()
    return next((key for key, pattern in _PATTERNS.items() if re.search(pattern, lower)), OTHER)


@lru_cache(maxsize=1 << 14)
def classify(kernel: str, operator: str) -> str:
    """Return the class of a kernel that an operator launched. One of the two names may be empty."""
    # Without a GPU, a collective is an operator such as c10d::allreduce_, and has no kernel.
    if _COMMUNICATES.search(kernel) or (operator.startswith("c10d::") and not kernel):
        return COMMUNICATION
    of_kernel, of_operator = _by_name(kernel), _by_name(operator)
    # An operator's class also holds for its helpers, such as the FFTs of a convolution. But only
    # ATen's operators do one thing: a custom one may be a whole layer.
    says_more = operator.startswith("aten::") and of_operator != "elementwise"
    found = of_operator if says_more or of_kernel == OTHER else of_kernel
    return FP32_MATMUL if found == MATMUL and _FP32.search(kernel) else found


# CUTLASS launches every kernel through one of a few functions, whose template argument names it.
# FlashAttention 3 wraps that argument again, to compile it for some GPUs only.
_CUTLASS_KERNEL = re.compile(
    r"(?:void )?((?:cutlass::)?(?:device_kernel|Kernel2?))<(?:[\w:]*enable_sm\w*<)*([\w:]+)"
)


def _farthest_batched_matmul(operators: Sequence[str], softmax: int, direction: int) -> int | None:
    """Return the index of attention's outermost matmul on one side of a softmax, if it has any."""
    found: list[int] = []
    for index in range(softmax, softmax + direction * _MAX_DISTANCE, direction):
        if not 0 <= index < len(operators) or len(found) == _MATMULS_BESIDE[operators[softmax]]:
            break
        if operators[index] in _BATCHED_MATMULS:
            found.append(index)
        elif _by_name(operators[index]) == MATMUL and operators[index] != "aten::matmul":
            break
    return found[-1] if found else None


def unfused_attention(operators: Sequence[str]) -> set[int]:
    """Return the indexes of the calls that compute attention piece by piece.

    That is a softmax between two batched matmuls, with all the masks and casts between them.
    """
    indexes: set[int] = set()
    for index, operator in enumerate(operators):
        if operator in _MATMULS_BESIDE:
            first, last = (_farthest_batched_matmul(operators, index, way) for way in (-1, 1))
            if first is not None and last is not None:
                indexes.update(range(first, last + 1))
    return indexes


def short_name(name: str) -> str:
    """Return a kernel's name without its return type, template arguments and parameters."""
    if cutlass := _CUTLASS_KERNEL.match(name):
        return f"{cutlass[1]}<{cutlass[2]}>"
    name = name.replace("<unnamed>::", "")
    # Template arguments are nested, so each pass removes the innermost ones.
    while re.search(r"<[^<>]*>", name):
        name = re.sub(r"<[^<>]*>", "", name)
    return name.partition("(")[0].removeprefix("void ").strip() or name
