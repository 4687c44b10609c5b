"""Put what a tuning has found into one screen, and into JSON."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean

from mltrace.comparison.caveats import peaks_are_comparable
from mltrace.comparison.verdict import LOOKS, Difference
from mltrace.features.tune.effects import Effects
from mltrace.features.tune.speedups import SPEEDUPS
from mltrace.features.tune.tuning import NO_TIME, Choice, Names, Tuning, setting, unconfirmed
from mltrace.record.model import Outcome
from mltrace.record.run import Run
from mltrace.wording import one_line

# This counts a shared page once for each process, and these speed-ups add processes.
_HOST_MEMORY, _ADD_PROCESSES = "host/peak_rss_mib", {"workers", "compile"}
# The metric of each figure that is compared, with its words and its factor.
_FIGURES = {
    "step_time_s": ("A step takes {} ms in place of {}.", 1000),
    "torch/peak_allocated_mib": ("The GPU's tensors peak at {} MiB in place of {}.", 1),
    _HOST_MEMORY: ("The host's memory peaks at {} MiB in place of {}.", 1),
    "gpu/joules_per_sample": ("A sample takes {} mJ in place of {}.", 1000),
}
_DISTURBED = ("busy_host", "shared")
# The findings that no speed-up can answer, or only this one.
_FOR_THE_USER = {
    **dict.fromkeys(("host_waits", "anomaly_mode", "padding", "unfused_attention", "many_calls")),
    **dict.fromkeys(("unaligned_shapes", "exposed_communication", "graph_breaks", "recompiles")),
    **dict.fromkeys(("memory", "straggler", *_DISTURBED)),
    **dict.fromkeys(("starved", "data_wait"), "workers"),
}
_MORE_TIME = "To go on, add resume=true, and raise tune.budget_s if you can."


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _times(found: Difference) -> str:
    interval = " (95% interval: {:.2f} to {:.2f})".format(*found.interval) if found.interval else ""
    return f"{found.ratio:.2f} times as fast{interval}"


def _share(choice: Choice, name: str) -> float:
    gains = choice.gains()
    return math.log(gains[name]) / math.log(math.prod(gains.values()))


@dataclass
class Findings:
    tuning: Tuning
    survey: Run | None = None
    # Why the job as it is gave no speed.
    failure: str = ""
    has_ended: bool = False
    effects: dict[Names, Effects] = field(default_factory=dict)
    # The runs that confirm each set.
    repeats: dict[Names, list[Run]] = field(default_factory=dict)

    def _confirmed(self, choice: Choice | None) -> Difference | None:
        found = self.tuning.speedup(choice.names) if choice else None
        return found if found and found.verdict == "better" else None

    def _why_not_confirmed(self, choice: Choice) -> str:
        found = self.tuning.speedup(choice.names)
        if failure := self.tuning.failure(choice.names):
            return f"a repeat of {setting(choice.names)} failed: {failure}"
        if found and found.interval and len(self.tuning.repeats[choice.names]) < LOOKS[0]:
            ratio = f"{found.ratio:.2f} times as fast"
            return f"{setting(choice.names)} was {ratio}, but two repeats could not confirm that"
        if found and found.interval:
            return (
                f"in its repeats, {setting(choice.names)} was not clearly faster: {_times(found)}"
            )
        return unconfirmed(choice.names, math.prod(choice.gains().values()))

    def rejected(self) -> dict[str, str]:
        """Return why each speed-up is not recommended."""
        best, other = self.tuning.verified, self.tuning.unverified
        if self.tuning.failure(()):
            return {}
        reasons = self.tuning.untried | self.tuning.rejected
        if other and not self._confirmed(other):
            reasons |= dict.fromkeys(other.names, self._why_not_confirmed(other))
        elif other:
            reason = f"unverified: {other.check.reason.removesuffix('.')}"
            reasons |= dict.fromkeys(other.names, reason)
        if best and not self._confirmed(best):
            return reasons | dict.fromkeys(best.names, self._why_not_confirmed(best))
        return {name: why for name, why in reasons.items() if not (best and name in best.names)}

    def edits(self, choice: Choice) -> list[tuple[str, str, str]]:
        """Return the speed-up, the line and the text of each edit."""
        found = []
        for name in choice.names:
            speedup = SPEEDUPS[name]
            for effect in self.effects[choice.names].of(name):
                setting = speedup.framework_edits.get(effect.framework)
                line = effect.framework_line if setting else effect.line
                found.append((name, line, (setting or speedup.edit).format(effect.subject)))
        return list(dict.fromkeys(found))

    def _changes(self, choice: Choice) -> Iterator[str]:
        arms = [[r for r in self.repeats[n] if r.outcome == Outcome.OK] for n in (choice.names, ())]
        has_peaks = peaks_are_comparable(every := arms[0] + arms[1])
        for metric, (words, factor) in _FIGURES.items():
            is_inflated = metric == _HOST_MEMORY and _ADD_PROCESSES & set(choice.names)
            is_unfair = is_inflated or ("peak" in metric and not has_peaks)
            if all(run.metrics.get(metric) for run in every) and not is_unfair:
                means = (fmean(run.metrics[metric] for run in runs) for runs in arms)
                yield words.format(*(figure(factor * mean) for mean in means))
        if not has_peaks:
            yield "Only some runs reached an evaluation. To compare their memory, give until=N."

    def _pay_off(self, choice: Choice, found: Difference) -> Iterator[str]:
        """Compiling saves its share of the confirmed gain."""
        compile_s = max(rung.trial.compile_s for rung in choice.ladder)
        if "compile" in choice.names and compile_s:
            step_s = fmean(run.step_s for run in self.tuning.repeats[choice.names] if run.cost)
            step = math.ceil(compile_s / step_s / (found.ratio ** _share(choice, "compile") - 1))
            yield f"Compiling took {compile_s:.0f} s, and has paid off at step {step:,}."

    def _parts(self, choice: Choice, names: list[str]) -> Iterator[str]:
        for name in names:
            share, change = _share(choice, name), SPEEDUPS[name].may_change
            yield f"- {name}: {share:.0%} of the gain in the trials. It may change {change}."
            yield from (f"    {at}: {edit}" for of, at, edit in self.edits(choice) if of == name)

    def _recommended(self, choice: Choice, found: Difference) -> Iterator[str]:
        yield f"With {setting(choice.names)}, the job is {_times(found)}."
        yield f"The check says that it computes the same. {choice.check.reason}"
        yield " ".join([*self._changes(choice), *self._pay_off(choice, found)])
        yield ""
        yield f"To use it now, give `mltrace run` '{setting(choice.names)}'. To make it permanent:"
        yield from self._parts(choice, list(choice.names))

    def _advice(self, names: Names) -> list[str]:
        """Return the survey's findings, and those of the best set's runs, that are still open."""
        assert self.survey
        when = "Without speed-ups: " if names else ""
        found = {name: when + text for name, text in self.survey.findings.items()}
        for run in self.repeats.get(names, [])[-1:]:
            found |= run.findings
        texts = (found[n] for n, cure in _FOR_THE_USER.items() if n in found and cure not in names)
        return list(texts)

    def _lines(self) -> Iterator[str]:
        best, other, rejected = self.tuning.verified, self.tuning.unverified, self.rejected()
        found, of_other = self._confirmed(best), self._confirmed(other)
        names = best.names if best and found else ()
        if best and found:
            yield from self._recommended(best, found)
        elif of_other and best:
            yield f"No verified speed-up was confirmed: {self._why_not_confirmed(best)}."
        elif of_other:
            yield "Nothing helped that could be verified."
        elif best and self.tuning.failure(best.names):
            # A smaller set may only seem sound, as its short runs end before the same fault.
            sets = ",".join(f"[{','.join(rung.names)}]" for rung in best.ladder)
            yield "Nothing is recommended, as the fastest set failed in a repeat."
            yield f"To find the cause, give `mltrace run -m` 'speedups={sets}'."
        elif self.tuning.lacked_time:
            yield "No speed-up was confirmed in time."
        elif self.survey and not self.survey.findings.keys().isdisjoint(_DISTURBED):
            yield "Nothing helped, but other work on this machine may have hidden a gain."
        elif any(check.is_different for check in self.tuning.checks.values()):
            yield "Nothing helped without changing the results."
        else:
            yield "Nothing helped."
        if other and of_other:
            yield from ("", f"Unverified: with {setting(other.names)}, it is {_times(of_other)}.")
            yield other.check.reason
            yield from self._parts(other, [name for name in other.names if name not in names])
        by_reason = defaultdict(list)
        for name, why in rejected.items():
            if not (other and of_other and name in other.names):
                by_reason[why].append(name)
        yield from ("", "Left out:") if by_reason else ()
        yield from (f"- {', '.join(group)}: {why}." for why, group in by_reason.items())
        yield from [_MORE_TIME] * self.tuning.lacked_time
        if advice := self._advice(names):
            yield from ("", "What only you can change:", *(f"- {text}" for text in advice))

    def sentences(self) -> list[str]:
        if self.failure == NO_TIME:
            return ["tune.budget_s ran out before the job had a step time. Raise it."]
        if failure := self.failure or self.tuning.failure(()):
            failed = (run for run in self.repeats.get((), []) if run.outcome != Outcome.OK)
            run = next(failed, self.survey)
            log = f" See `mltrace logs {run.id}`." if run else ""
            return [one_line(f"The job cannot be tuned: as it is, {failure}.{log}")]
        if not self.has_ended:
            return ["The tuning was interrupted.", "Add resume=true to go on."]
        return list(map(one_line, self._lines()))

    def _as_json(self, choice: Choice | None) -> dict[str, object] | None:
        found = self._confirmed(choice)
        if not (choice and found):
            return None
        return {
            "speedups": choice.names,
            "speedup": found.ratio,
            "interval": found.interval,
            "check": choice.check._asdict(),
            "edits": [
                {"speedup": n, "line": at, "edit": text} for n, at, text in self.edits(choice)
            ],
        }

    def as_json(self) -> dict[str, object]:
        nothing = {"speedups": [], "speedup": 1, "interval": None, "check": None, "edits": []}
        return {
            **(self._as_json(self.tuning.verified) or nothing),
            "rejected": self.rejected(),
            "unverified": self._as_json(self.tuning.unverified),
            "answer": "\n".join(self.sentences()),
        }
