"""Render the profile of one trace for a terminal."""

from mltrace.features.traces import findings, tables
from mltrace.features.traces.profile import Profile


def as_text(profile: Profile) -> str:
    """Return a profile's tables and findings.

    `measure.profile` gives the profile of any trace, and `window.profile_of` that of the
    observer's. Fit it to the job's step time first, if that is known.
    """
    headings = {0: "The whole trace, as it shows no steps:", 1: "Its one step:"}
    parts = [headings.get(profile.steps, f"The mean of {profile.steps} steps:")]
    parts.append(tables.as_text(profile))
    if found := findings.find(profile):
        parts.append("\n- ".join(["Findings", *found.values()]))
    return "\n\n".join(parts)
