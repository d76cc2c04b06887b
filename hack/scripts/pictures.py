"""The manual's diagrams, drawn from the ladder, the default stages and the pods' ports."""

from html import escape
from itertools import pairwise

from specrelease_api import pod
from specrelease_api.canary import Canary
from specrelease_api.ladder import LADDER, Rung
from specrelease_evidence.figures import COLOURS, FAINT, GRID, INK

_BLUE, _ORANGE, _GREEN = COLOURS[:3]
_WIDTH, _LINE = 720, 17
_STATES = {
    Rung.ENABLED: "Rounds may speculate, within the stage's exposure",
    Rung.DRAINING: "No new speculative round starts",
    Rung.TARGET_ONLY: "Every open request goes on at K=0",
    Rung.PROPOSER_QUIESCED: "The proposer takes no work, and has none left",
    Rung.UNLOADED: "Its weights are freed",
    Rung.PRIOR_RELEASE: "New requests reach the revision that was promoted before",
}


def ladder() -> str:
    parts, tops = [], range(16, 16 + 52 * len(LADDER), 52)
    for top, state in zip(tops, LADDER, strict=True):
        colour = {Rung.ENABLED: _GREEN, Rung.PRIOR_RELEASE: _ORANGE}.get(state, _BLUE)
        parts += [_box(20, top, 200, 32, colour, state), _text(240, top + 21, _STATES[state])]
    parts += [_arrow(120, above + 32, 120, below) for above, below in pairwise(tops)]
    return _picture(tops[-1] + 48, parts)


def canary() -> str:
    defaults = Canary()
    gate, steps = defaults.gate, [("certify", 0.0, "Same output with", "and without drafts")]
    for stage in defaults.stages:
        if not stage.exposure:
            passes = f"{gate.shadow_proposals} drafts scored", "and none used"
        elif stage is defaults.stages[-1]:
            passes = (
                f"A {gate.min_gain_percent:g}% gain proven",
                f"from {gate.looks[0]} pairs on",
            )
        else:
            passes = f"{stage.least_seconds(last=False) // 60} minutes with", "no sign of harm"
        steps.append((stage.name, stage.exposure, *passes))
    steps.append(("promoted", 100, "The holdback and", "triggers watch"))
    parts = [_text(20, 28, "Share of the service's tokens that may be made speculating")]
    width, floor = (_WIDTH - 20) / len(steps), 160
    for index, (name, percent, *lines) in enumerate(steps):
        left, height = 20 + index * width, max(percent, 1)
        parts += [
            f'<rect x="{left:g}" y="{floor - height:g}" width="{width - 20:g}" height="{height:g}"'
            f' fill="{_BLUE}"/>',
            _text(left + width / 2 - 10, floor - height - 8, f"{percent:g}%", "middle"),
            _box(left, floor + 10, width - 20, 66, FAINT, name, *lines),
        ]
        if index:
            parts.append(_arrow(left - 20, floor + 43, left, floor + 43))
    return _picture(floor + 92, parts)


def architecture() -> str:
    parts = [
        _box(20, 16, 170, 50, FAINT, "SpeculativeRelease", "kubectl apply, annotate"),
        _box(270, 16, 170, 50, _ORANGE, "Operator", "observe, decide, act"),
        _box(520, 16, 180, 50, FAINT, "Kubernetes objects", "Deployments, DisableEvents"),
        _arrow(190, 41, 270, 41),
        _arrow(440, 41, 520, 41),
        f'<rect x="250" y="130" width="450" height="120" rx="6" fill="{GRID}"/>',
        _text(690, 148, "Each pod", "end"),
        _box(270, 165, 170, 66, _BLUE, "Governor", "exposure, pairs,", "triggers, holdback"),
        _box(530, 165, 150, 66, _GREEN, "Engine", "built-in, or vLLM", "with the shim"),
        _arrow(340, 66, 340, 165),
        _arrow(370, 165, 370, 66),
        _text(332, 102, f"directives, port {pod.CONTROL_PORT}", "end"),
        _text(378, 102, "reports"),
        _arrow(440, 188, 530, 188),
        _arrow(530, 208, 440, 208),
        _text(485, 181, "permits", "middle"),
        _text(485, 225, "records", "middle"),
        _box(20, 173, 130, 50, FAINT, "Clients", "OpenAI API"),
        _arrow(150, 198, 250, 198),
        _text(200, 191, f"port {pod.HTTP_PORT}", "middle"),
    ]
    return _picture(266, parts)


def _picture(height: int, parts: list[str]) -> str:
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}"'
        f' font-family="Helvetica, Arial, sans-serif" font-size="12" fill="{INK}">',
        '<marker id="tip" markerWidth="8" markerHeight="8" refX="8" refY="4" orient="auto">'
        f'<path d="M0 0L8 4L0 8z" fill="{FAINT}"/></marker>',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    return "\n".join([*lines, *parts, "</svg>\n"])


def _box(x: float, y: float, width: float, height: float, colour: str, *lines: str) -> str:
    """Its first line is its title."""
    frame = (
        f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" rx="6" fill="white"'
        f' stroke="{colour}" stroke-width="2"/>'
    )
    title, *rest = (
        _text(x + width / 2, y + 21 + _LINE * index, line, "middle")
        for index, line in enumerate(lines)
    )
    return "".join([frame, f'<g font-weight="bold">{title}</g>', *rest])


def _text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{escape(words)}</text>'


def _arrow(x: float, y: float, to_x: float, to_y: float) -> str:
    return f'<path d="M{x:g} {y:g}L{to_x:g} {to_y:g}" stroke="{FAINT}" marker-end="url(#tip)"/>'
