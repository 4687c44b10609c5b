"""Write the tables of a step's profile: its phases, modules, operators, kernels and shapes."""

from collections.abc import Iterable
from functools import lru_cache

from mltrace.comparison.view import Table
from mltrace.features.traces import modules
from mltrace.features.traces.classes import short_name
from mltrace.features.traces.profile import NO_OPERATOR, Profile, Row, Shape, by_class, by_operator
from mltrace.report.layout import cell

_SHOWN = 8
_MAX_NAME_LENGTH = 70
# A module or a shape is shown from this share of the busy time.
_SHOWN_SHARE = 0.01


def row_records(profile: Profile, title: str, rows: Iterable[Row]) -> list[dict[str, object]]:
    unit = "_per_step" if profile.steps else ""
    return [
        {title: row.kernel or row.operator or NO_OPERATOR, "class": row.work_class}
        | {f"calls{unit}": round(row.calls, 3), f"seconds{unit}": round(row.seconds, 9)}
        for row in rows
    ]


def module_records(profile: Profile) -> list[dict[str, object]]:
    return [
        {"module": time.name, "class": time.module_class}
        | {"forward_s": round(time.forward_s, 9), "backward_s": round(time.backward_s, 9)}
        for time in modules.own_times(profile, are_summed=False)
    ]


def _rates(profile: Profile, shape: Shape) -> dict[str, float | None]:
    """Return a shape's rate, and its shares of the card's two limits if those are known."""
    cost, card = shape.cost, profile.card
    calls_per_s = shape.calls / shape.seconds
    # The kernels skip the masked half, so with that half they could exceed the peak.
    flops_per_s = calls_per_s * cost.flops / (2 if cost.is_causal else 1)
    peak = card.flops_per_s(cost.dtype) if card else 0
    gb_per_s = calls_per_s * cost.moved_bytes / 1e9
    return {
        "tflops_per_s": flops_per_s / 1e12,
        "compute_pct": 100 * flops_per_s / peak if peak else None,
        "memory_pct": 100 * gb_per_s / card.memory_gb_per_s if card else None,
    }


def shape_records(profile: Profile) -> list[dict[str, object]]:
    names = modules.names(profile, are_summed=True)
    return [
        {"shape": shape.cost.label, "type": shape.cost.dtype, "calls": round(shape.calls, 3)}
        | {"seconds": round(shape.seconds, 9), "flops_per_call": shape.cost.flops}
        | {key: rate and round(rate, 4) for key, rate in _rates(profile, shape).items()}
        | {"unaligned": shape.cost.unaligned or None}
        | {"module": modules.listed(shape.modules, names)}
        for shape in profile.flops.shapes
        if shape.seconds
    ]


@lru_cache(maxsize=1 << 12)
def kernel_label(name: str) -> str:
    """Return the name of a kernel in a trace, short enough for a table."""
    return short_name(name.replace("(anonymous namespace)::", ""))[:_MAX_NAME_LENGTH]


def _ms(seconds: float) -> str:
    return cell(1000 * seconds)


def _count(calls: float) -> str:
    return f"{calls:,.0f}" if calls >= 1 else f"{calls:.1g}"


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}%"


def _phases(profile: Profile) -> Table:
    rows = [
        [name, _ms(seconds), _percent(100 * seconds / profile.step_s)]
        for name, seconds in (profile.parts() if profile.step_s else {}).items()
        if seconds
    ]
    return Table("Phases", ["phase", "ms", "share"], rows, text_columns=1)


def _modules(profile: Profile) -> Table:
    rows = [
        [t.label, t.module_class, str(t.layers), _ms(t.forward_s), _ms(t.backward_s)]
        for t in modules.own_times(profile, are_summed=True)[:_SHOWN]
        if t.seconds > _SHOWN_SHARE * profile.busy_s
    ]
    heading = f"Modules of {modules.main_model(profile)}, each without those within it"
    return Table(heading, ["module", "class", "layers", "forward ms", "backward ms"], rows)


def _shapes(profile: Profile) -> Table:
    names, rows = modules.names(profile, are_summed=True), []
    for shape in profile.flops.shapes[:_SHOWN]:
        if shape.seconds > _SHOWN_SHARE * profile.busy_s:
            cost, (rate, *shares) = shape.cost, _rates(profile, shape).values()
            remark = f" ({cost.unaligned:,} is unaligned)" if cost.unaligned else ""
            texts = [
                f"{cost.dtype} {cost.label}{remark}",
                modules.listed(shape.modules, names) or "-",
            ]
            figures = [_count(shape.calls), _ms(shape.seconds), cell(rate)]
            rows.append([*texts, *figures, *map(_percent, shares if profile.card else ())])
    titles = ["shape", "module", "calls", "ms", "TFLOP/s"]
    if not profile.card:
        return Table("Shapes", titles, rows)
    heading = "Shapes, against the card's limits. One that is far from both has room"
    return Table(heading, [*titles, "of compute", "of memory"], rows)


def of_profile(profile: Profile) -> list[Table]:
    """Return the tables that have rows. Their figures are of one step."""
    classes = [[r.work_class, _count(r.calls), _ms(r.seconds)] for r in by_class(profile.rows)]
    operators = [
        [name[:_MAX_NAME_LENGTH] or NO_OPERATOR, work_class, _count(calls), _ms(seconds)]
        for work_class, name, _, calls, seconds in by_operator(profile.rows)[:_SHOWN]
    ]
    tables = [
        _phases(profile),
        _modules(profile),
        Table("Classes of work", ["class", "calls", "ms"], classes, text_columns=1),
        Table("Operators", ["operator", "class", "calls", "ms"], operators),
        _shapes(profile),
    ]
    return [table for table in tables if table.rows]
