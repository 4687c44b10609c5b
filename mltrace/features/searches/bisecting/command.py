"""`mltrace bisect`: check the command line, run the search, and print its answer."""

import argparse
import hashlib
import json
import signal
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from mltrace.comparison.compare import as_configured
from mltrace.comparison.verdict import AUTO
from mltrace.config import arguments, compose
from mltrace.config.drafts import Draft
from mltrace.console import say, show, stdout_to_stderr
from mltrace.errors import UsageError
from mltrace.features.searches.bisecting.bisection import DEFAULT_ROUNDS
from mltrace.features.searches.bisecting.checkouts import Checkouts
from mltrace.features.searches.bisecting.repository import Repository
from mltrace.features.searches.bisecting.search import CommitSearch
from mltrace.finding.names import local_folders
from mltrace.jobs import context
from mltrace.jobs.common import JobConfig
from mltrace.jobs.kinds import all_kinds
from mltrace.record import tag_names
from mltrace.record.model import Outcome
from mltrace.record.run import Run
from mltrace.record.rundir import OUTPUTS
from mltrace.report import forms
from mltrace.sweep.launch import dry_run_text, exiting_on_signals
from mltrace.sweep.points import Point, own_folders_note, plan_configs
from mltrace.sweep.resume import Resume
from mltrace.sweep.session import SweepSession

# Between the ends, such an outcome only marks a commit as broken. A resumed search keeps it.
_BROKEN = frozenset({Outcome.FAILED, Outcome.TIMEOUT, Outcome.HUNG})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--json] [--link PATH] GOOD BAD JOB [KEY=VALUE...] [-- COMMAND...]"
    parser.epilog = "JOB is followed by its own arguments. See `mltrace JOB --help`."
    add = parser.add_argument
    add("good", metavar="GOOD", help="a commit at which the job is fast, such as a tag")
    add("bad", metavar="BAD", help="a later commit at which it is slow, such as HEAD")
    add("job", metavar="JOB", choices=all_kinds(), help=", ".join(all_kinds()))
    add("--json", action="store_true", help="print the answer as JSON, and all else to stderr")
    link = "link this path into each checkout, e.g. git-ignored data that is too large to copy"
    add("--link", action="append", default=[], metavar="PATH", help=link)


def _one_job(job: str, parsed: arguments.Arguments) -> tuple[Draft, JobConfig]:
    """Compose the job, from today's config files. Refuse settings that make several jobs."""
    with exiting_on_signals(), compose.hydra_session(job, parsed) as composer:
        if composer.plugin("launcher") or composer.plugin("sweeper"):
            raise UsageError("Bisect runs its jobs here, one by one. Leave hydra/... out.")
        if composer.swept:
            raise UsageError("Bisect takes one value for each key. Run it once for each.")
        draft = composer.draft({})
        config, *other_replicas = draft.resolve().values()
    if other_replicas or config.parallel:
        raise UsageError("Bisect runs one job at a time. Leave replicas and parallel out.")
    if config.search.key:
        raise UsageError("Bisect varies only the commit. Leave search.key out.")
    return draft, config


def _point(
    checkouts: Checkouts, draft: Draft, config: JobConfig, ends: tuple[str, str], commit: str
) -> Point:
    """Plan the job for one commit. Its params keep the paths as the user gave them."""
    try:
        point = plan_configs({draft: {None: config}}, partial(checkouts.plan, commit))[0][0]
    except UsageError as error:
        raise UsageError(checkouts.with_own_paths(str(error), commit)) from None
    plan = point.plan
    if plan.place:
        raise UsageError("Bisect runs on one node. Set nodes.count=1.")
    if commit not in ends:
        plan = replace(plan, allow=plan.allow | _BROKEN)
    # Only the same search may resume these runs, as another would pair those of different rounds.
    facts = [point.identity, commit, ends, config.repeats, config.compare]
    tags = {
        tag_names.POINT: hashlib.sha256(repr(facts).encode()).hexdigest()[:16],
        tag_names.BISECTS: "..".join(ends),
    }
    return replace(point, name=commit[:8], plan=plan, tags=point.tags | tags)


def _report(search: CommitSearch, checkouts: Checkouts, runs: list[Run]) -> str:
    """Return the table of all the runs, the explanation of the culprit, and the answer."""
    oldest_first = sorted(runs, key=lambda run: checkouts.repository.depth(run.name))
    comparison = as_configured(oldest_first, search.first.hints)
    confirmed = search.confirmation()
    for entry in comparison.entries:
        entry.explanations = []
        # Only the culprit is explained, and against its parent.
        if confirmed and entry.arm.name == confirmed.arm.name:
            entry.against = entry.reference = confirmed.against
            entry.explanations = confirmed.explanations
    warnings = [*checkouts.warnings, *comparison.warnings]
    return forms.as_text(replace(comparison, warnings=warnings, search_answer=search.sentences()))


def _as_json(search: CommitSearch, checkouts: Checkouts) -> str:
    assert search.finding
    finding, confirmed = search.finding, search.confirmation()
    slowdown = finding.step if finding.culprit else finding.ends
    document = {
        "commit": finding.culprit,
        "ratio": slowdown and slowdown.ratio,
        "interval": slowdown and slowdown.interval,
        "metric": search.metric,
        "candidates": finding.candidates,
        "answer": " ".join(search.sentences()),
        "warnings": checkouts.warnings,
        **(confirmed.explained_as_json() if confirmed else {}),
        **({"check": check._asdict()} if (check := search.check()) else {}),
    }
    return json.dumps(search.first.redactor.tree(document), indent=1)


def run(args: argparse.Namespace) -> int:
    """Run the command, and return its exit status."""
    parsed = arguments.parse(args.job, args.job_words)
    draft, config = _one_job(args.job, parsed)
    repository = Repository.around(context.working_dir(config), Path.cwd())
    ends = repository.ends(args.good, args.bad)
    rounds = DEFAULT_ROUNDS if config.repeats in (1, AUTO) else config.repeats
    # Until the session handles these, they must unwind the stack, which removes the checkouts.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    with ExitStack() as resources:
        resources.enter_context(stdout_to_stderr(args.json))
        scratch = tempfile.TemporaryDirectory(prefix="mltrace-", ignore_cleanup_errors=True)
        checkouts = Checkouts(
            repository, Path(resources.enter_context(scratch)).resolve(), args.link
        )
        point_of = partial(_point, checkouts, draft, config, ends)
        search = CommitSearch(repository, ends, point_of, rounds)
        if repository.git("status", "--porcelain", "--untracked-files=no"):
            say("Your uncommitted changes stay as they are, and are in none of the runs.")
        for line in (*checkouts.notes(ends[1]), *checkouts.warnings):
            say(line)
        if note := own_folders_note(search.groups):
            say(note)
        if parsed.show_config or config.dry_run:
            show(search.first.yaml.rstrip() if parsed.show_config else dry_run_text(search.groups))
            return 0
        resume = Resume(search, Path(OUTPUTS), local_folders) if config.resume else None
        status = SweepSession(search, resume=resume).run(partial(_report, search, checkouts))
        if search.finding and search.finding.failed:
            for line in checkouts.notes(search.finding.failed):
                say(line)
    if args.json and search.finding:
        show(_as_json(search, checkouts))
    return status
