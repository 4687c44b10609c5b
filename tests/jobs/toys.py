"""A toy job kind and two toy profilers. Importing this adds them to mltrace's tables."""

import sys
from dataclasses import dataclass, replace

from mltrace.analysis.part import Part
from mltrace.feature_table import parts
from mltrace.features.attention.job import KINDS
from mltrace.finalize.collector import Collector
from mltrace.jobs import common, context
from mltrace.jobs.kinds import Kind
from mltrace.jobs.profilers import Profiler
from mltrace.record.model import Hints
from mltrace.record.rundir import OUT
from mltrace.runner.plan import Plan


@dataclass
class SquareConfig(common.JobConfig):
    number: int


def plan_square(config):
    code = f"import sys; open(sys.argv[1], 'w').write(str({config.number} ** 2))"
    gpus = context.choose_gpus(config)
    return Plan(
        default_name="square",
        command=context.command(config, [sys.executable, "-c", code, f"{OUT}/square.txt"], gpus),
        gpus=gpus,
        hints=Hints(),
        python=None,
        script=None,
        code_dir=context.working_dir(config),
    )


def collect_square(evidence):
    return Part(metrics={"toy/square": float((evidence.run.out / "square.txt").read_text())})


@dataclass
class StampConfig(common.ProfilerConfig):
    value: int


@dataclass
class SlowStampConfig(StampConfig):
    pass


def attach_stamp(plan, job, config):
    """Run the job under a shell that first copies a variable to a file."""
    argv = ("sh", "-c", f'echo $STAMP > "{OUT}/stamp.txt"; exec "$@"', "sh", *plan.command.argv)
    env = {**plan.command.env, "STAMP": str(config.value)}
    return replace(plan, command=replace(plan.command, argv=argv, env=env))


def collect_stamp(evidence):
    return Part(metrics={"toy/stamp": float((evidence.run.out / "stamp.txt").read_text())})


KINDS.append(Kind("square", SquareConfig, plan_square, "square a number", "Square a number."))
parts("profilers").append(Profiler("stamp", StampConfig, attach_stamp, distorts_timings=False))
parts("profilers").append(
    Profiler("slow_stamp", SlowStampConfig, attach_stamp, distorts_timings=True)
)
parts("collectors")[:0] = [
    Collector("reading the square", collect_square, kinds=("square",)),
    Collector("reading the stamp", collect_stamp, profiler="stamp"),
    Collector("reading the stamp", collect_stamp, profiler="slow_stamp"),
]
