"""The kinds of job: each one's config, and the function that plans it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from mltrace.jobs import attention, run, serve, train
from mltrace.jobs.common import JobConfig
from mltrace.runner.plan import Plan


class Kind(NamedTuple):
    schema: type[JobConfig]
    plan: Callable[[Any], Plan]


KINDS = {
    "train": Kind(train.TrainConfig, train.plan),
    "serve": Kind(serve.ServeConfig, serve.plan),
    "attention": Kind(attention.AttentionConfig, attention.plan),
    "run": Kind(run.RunConfig, run.plan),
}


def plan_here(job: str, config: JobConfig) -> Plan:
    return KINDS[job].plan(config)


def plan_for_elsewhere(job: str, config: JobConfig) -> Plan:
    """Checks all that does not depend on the GPUs of a machine that is yet to be allotted."""
    config = replace(config, gpus=0)
    if isinstance(config, attention.AttentionConfig):
        config = replace(config, backend=None)
    if isinstance(config, train.TrainConfig):
        config = replace(config, nodes=replace(config.nodes, count=1, rank=None))
    return replace(plan_here(job, config), settled={}, checks=())
