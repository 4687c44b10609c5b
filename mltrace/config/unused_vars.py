"""Find the swept vars that reach nothing, with which every point would run the same job."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

from omegaconf import OmegaConf

from mltrace.config.drafts import Draft
from mltrace.errors import UsageError
from mltrace.jobs.kinds import kind_named

_PROBE = "a value that no var has"


def _effects(draft: Draft) -> list[object]:
    """Return all that follows from a point's vars: its configs, without the vars themselves."""
    configs = draft.resolve(elsewhere=True).values()
    return [asdict(config.with_vars_filled()) | {"vars": None} for config in configs]


def is_used(draft: Draft, key: str) -> bool:
    """Return whether another value of the var changes the point, directly or through other keys."""
    config = copy.deepcopy(draft.config)
    OmegaConf.update(config, key, _PROBE, merge=False, force_add=True)
    try:
        return _effects(replace(draft, config=config)) != _effects(draft)
    except UsageError:
        # A key that refers to the var has refused the value.
        return True


def warnings(drafts: Sequence[Draft]) -> Iterator[str]:
    """Yield a warning for each swept var that no point uses."""
    # Points that differ only in their vars use the same ones, so one of them is enough.
    by_other_keys: dict[object, list[Draft]] = {}
    for draft in drafts:
        others = tuple(pair for pair in draft.swept if not pair[0].startswith("vars."))
        by_other_keys.setdefault(others, []).append(draft)
    alike = list(by_other_keys.values())
    # The launcher's settings are resolved already, so they cannot be probed.
    if any(draft.launcher != group[0].launcher for group in alike for draft in group):
        return
    where = " after `--`, or" if kind_named(drafts[0].job).takes_command else ""
    for key, _ in drafts[0].swept:
        if key.startswith("vars.") and not any(is_used(g[0], key) for g in alike):
            yield (
                f"Warning: {key} is swept, but nothing uses it, so its values all run the same "
                f"job. Write '${{{key}}}'{where} in a value of args.* or env.*."
            )
