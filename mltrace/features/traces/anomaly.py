"""Report that the job trains with autograd's anomaly detection on."""

from mltrace.analysis.part import Part
from mltrace.finalize.evidence import Evidence
from mltrace.formats.observer import Process
from mltrace.record import tag_names

FINDING = f"{tag_names.FINDING_PREFIX}anomaly_mode"


def _line_that_turned_it_on(process: Process) -> str | None:
    """Return the line, if the mode was on in the later half of the steps, which are timed."""
    middle = next((span.time for span in process.spans if 2 * span.step > process.steps), None)
    if middle is None:
        return None
    before = [switch for switch in process.anomaly_switches if switch.time <= middle]
    during = [s for s in process.anomaly_switches if middle < s.time <= process.spans[-1].time]
    return next((switch.line for switch in before[-1:] + during if switch.is_on), None)


def collect(evidence: Evidence) -> Part:
    lines = map(_line_that_turned_it_on, evidence.processes)
    line = next((line for line in lines if line is not None), None)
    if line is None:
        return Part()
    text = (
        f"Anomaly mode is on{f', from {line}' if line else ''}. Autograd then saves a traceback "
        "for every operator and checks every gradient for NaN, which can make a step several times "
        "as slow. Remove set_detect_anomaly(True), or detect_anomaly=True in Lightning."
    )
    return Part(tags={FINDING: evidence.redactor.text(text)})
