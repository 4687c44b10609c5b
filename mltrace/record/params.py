"""Which of a run's params say what its job does. Comparisons and the hash of a point use those."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

_PACKAGE = Path(__file__).resolve().parent.parent
# The shipped configs are in the package once it is installed, and beside it in a checkout.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
# Config keys that do not change what a job does.
_INCIDENTAL_KEY = re.compile(
    r"name|repeats|allow|check|verbose|dry_run|resume|overrides|replicas?|first_gpu"
    r"|nodes\.(rank|master|port)|(tracking|tags|compare|ports|secrets|search|tune)\..*"
)
# The hashes in stored sweeps cover these keys even at their defaults, so this never changes. Any
# other key counts as absent while it has its default. A new key therefore changes no hash, and the
# runs from before it keep the same config as later ones.
_ALWAYS_COUNTED = re.compile(
    r"""backend|bs|command|compile|cwd|dtype|engine|gpus|log_steps|lr|model|nproc|page_size|parallel
    |port_stride|profiler|python|samples_per_step|scenario|script|steps|timeout_s|tp|nodes\.count
    |client\.(api|command|timeout_s)|server\.(command|health|host|port_span|start_timeout_s)
    |stop\.(grace_s|signals|target)|telemetry\.hz|torchrun\.standalone
    |grid\.(mixed\.)?((decode|prefill)_(batches|lengths|kv_lengths?)|max_batch|max_seq_len)
    |shape\.(head_dim|hidden_size|kv_heads|max_model_len|q_heads)
    |timing\.(cache|cross_check|repeats)|profiler\.(auto|cache_control|clock_control|grid|kernel
    |launch_count|launch_skip|path|sections|set|survey|steps|start|ranks|shapes)""",
    re.VERBOSE,
)


def _texts(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _texts(value, f"{prefix}{key}.")
        elif key != "defaults":
            yield prefix + key, value if isinstance(value, str) else f"[{','.join(value)}]"


@functools.cache
def _uncounted_defaults() -> dict[str, str]:
    """Return the default of each key that counts only if it is set. It must have just one."""
    # These loaders leave each value as text, as a param is.
    loader = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader
    defaults = defaultdict(set)
    for path in [*CONF.glob("*.yaml"), *CONF.glob("profiler/*.yaml")]:
        group = "" if path.parent == CONF else f"{path.parent.name}."
        for key, text in _texts(yaml.load(path.read_bytes(), loader), group):
            if not _ALWAYS_COUNTED.fullmatch(key):
                defaults[key].add(text)
    return {key: texts.pop() for key, texts in defaults.items() if len(texts) == 1}


def _is_at_default(key: str, value: str) -> bool:
    default = _uncounted_defaults().get(key)
    # The schema turns a whole number into a float where it wants one.
    return default is not None and value in (default, f"{default}.0")


def essential_params(params: Mapping[str, str]) -> dict[str, str]:
    """Return the params that can change what a job does."""
    return {
        key: value
        for key, value in params.items()
        if not (_INCIDENTAL_KEY.fullmatch(key) or _is_at_default(key, value))
    }
