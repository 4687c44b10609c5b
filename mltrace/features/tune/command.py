"""`mltrace tune`: check the command line, run the search, and print its answer."""

import argparse
import json
from contextlib import ExitStack
from pathlib import Path

from mltrace.config import arguments, compose
from mltrace.console import say, show, stdout_to_stderr
from mltrace.errors import UsageError
from mltrace.features.tune.search import SpeedupSearch
from mltrace.finding.names import local_folders
from mltrace.jobs.common import SteppedConfig
from mltrace.record.rundir import OUTPUTS
from mltrace.sweep.launch import dry_run_text, exiting_on_signals
from mltrace.sweep.points import own_folders_note, plan_drafts
from mltrace.sweep.resume import Resume
from mltrace.sweep.session import SweepSession


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--json] [KEY=VALUE...] -- COMMAND..."
    parser.epilog = (
        "It takes the keys of `mltrace run`. tune.budget_s=300 is the time that it may take, and "
        "speedups=[A,B] has it try only those."
    )
    about = "print the answer as JSON, and all else to stderr"
    parser.add_argument("--json", action="store_true", help=about)


def _one_job(composer: compose.Composer) -> SteppedConfig:
    """Return the job's config. Refuse the settings that a tuning cannot honour."""
    if composer.plugin("launcher") or composer.plugin("sweeper"):
        raise UsageError("Tune runs its trials here, one by one. Leave hydra/... out.")
    if composer.swept:
        raise UsageError("Tune takes one value for each key. Run it once for each.")
    draft = composer.draft({})
    (config,) = draft.resolve().values()
    assert isinstance(config, SteppedConfig)
    if not getattr(config.with_vars_filled(), "command", None):
        raise UsageError("There is no command to tune. Write: mltrace tune -- COMMAND")
    if config.parallel or config.search.key or config.profiler or config.repeats != 1:
        raise UsageError("Tune chooses its runs. Leave parallel, search, profiler and repeats out.")
    if not config.observe:
        raise UsageError("Tune must look inside the job. Remove observe=false.")
    # Planning checks the other keys.
    plan_drafts(composer, [draft])
    return config


def run(args: argparse.Namespace) -> int:
    """Run the command, and return its exit status."""
    parsed = arguments.parse("run", args.job_words)
    with stdout_to_stderr(args.json), ExitStack() as hydra:
        with exiting_on_signals():
            composer = hydra.enter_context(compose.hydra_session("run", parsed))
            config = _one_job(composer)
            search = SpeedupSearch(composer, config)
        if note := own_folders_note(search.groups):
            say(note)
        if parsed.show_config or config.dry_run:
            show(search.first.yaml.rstrip() if parsed.show_config else dry_run_text(search.groups))
            return 0
        findings, redactor = search.findings, search.first.redactor
        resume = Resume(search, Path(OUTPUTS), local_folders) if config.resume else None
        session = SweepSession(search, resume=resume)
        status = session.run(lambda _: redactor.text("\n".join(findings.sentences())))
    if args.json and findings.has_ended and not findings.failure:
        show(json.dumps(redactor.tree(findings.as_json()), indent=1))
    return status
