"""How `evaluate` ends: which candidate pays, and what to do next."""

import typer

from specrelease_api.findings import Verdict
from specrelease_api.wire import Json
from specrelease_cli.options import Format
from specrelease_cli.output import print_documents, print_view, table, toned
from specrelease_cli.text import printable
from specrelease_evidence.evaluation.report import EvaluationReport


def print_ranking(report: EvaluationReport, bundle: Json | None, form: Format | None) -> None:
    """`bundle` is the first candidate's, where it is known."""
    spec = {"spec": {"bundle": bundle}} if bundle and report.best_verdict is Verdict.PASS else {}
    advice = _advice(report, has_bundle=bool(spec))
    if form:
        ranking = [it.to_json() for it in report.ranking]
        print_documents(form, {"ranking": ranking, "next": advice} | spec)
        return
    rows: list[tuple[object, ...]] = []
    for place, it in enumerate(report.ranking, 1):
        head = f"{place}. {it.candidate}", toned(it.verdict), it.more_blocks
        gains = [(gain.cell, f"{gain.goodput}{', proven' * gain.proven}") for gain in it.gains]
        for at, gain in enumerate(gains or [("-", "-")]):
            rows.append((*(("", "", "") if at else head), *gain))
    headings = "Ranking", "Verdict", "More blocks", "Cell", "End-to-end speed over K=0"
    print_view(table(headings, rows))
    typer.echo(f"\n{printable(advice)}")
    if spec:
        print_documents(Format.YAML, spec)


def _advice(report: EvaluationReport, *, has_bundle: bool) -> str:
    best, manifest = report.ranking[0], report.manifest
    if best.verdict is Verdict.PASS:
        identity = next(it.fingerprint for it in manifest.policies if it.name == best.candidate)
        known = f", whose fingerprint is {identity}" if identity else ""
        what = "this bundle:" if has_bundle else f"the settings of that endpoint{known}."
        return f"{best.candidate} pays. Apply {what}"
    hopeful = [it for it in report.ranking if it.more_blocks]
    if nearest := min(hopeful, key=lambda it: it.more_blocks or 0, default=None):
        cells = zip(report.cells, manifest.cells, strict=True)
        done = min(it.blocks for it, plan in cells if plan.cell.is_primary)
        total = done + (nearest.more_blocks or 0)
        how = f"Run again with `looks: [{total}]` in the design, and another --out."
        if report.ending == "interrupted" and total <= manifest.design.looks[-1]:
            how = "The same command goes on from here."
        return f"{nearest.candidate} needs about {nearest.more_blocks} more blocks. {how}"
    if best.verdict is Verdict.FAIL:
        return "None pays: stay at K=0."
    if best.verdict is Verdict.UNAVAILABLE:
        return "Nothing can be said until what is named above is mended."
    return "None is proven, and on these figures more blocks would not change that."
