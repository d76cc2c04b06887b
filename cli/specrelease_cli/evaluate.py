"""`specrelease evaluate`: a paired experiment against OpenAI-compatible endpoints."""

import asyncio
import json
import resource
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from specrelease_cli import extras
from specrelease_cli.errors import fail
from specrelease_cli.options import Format, OutputOption
from specrelease_cli.text import printable
from specrelease_evidence.times import TimeFormat

if TYPE_CHECKING:
    from specrelease_evidence.evaluation.design import Design
    from specrelease_evidence.evaluation.folder import Folder
    from specrelease_evidence.evaluation.run import Run
    from specrelease_evidence.evaluation.schedule import Schedule

_POLICY = "[NAME=]URL[#MODEL]"
_EXIT_CODES = {"Pass": 0, "Fail": 3, "Insufficient": 4, "Unavailable": 4}
_INTERRUPTED = 130


def evaluate(
    baseline: Annotated[str | None, Option(metavar=_POLICY, help="The endpoint at K=0.")] = None,
    candidate: Annotated[
        list[str] | None, Option(metavar=_POLICY, help="An endpoint that speculates. Repeatable.")
    ] = None,
    workload: Annotated[
        Path | None,
        Option(help="Prompts, OpenAI requests, ShareGPT or Spec-Bench. Unset, the built-in ones."),
    ] = None,
    design: Annotated[
        str | None,
        Option(metavar="FILE", help="The matrix, margins and stopping rule: see docs/commands.md."),
    ] = None,
    trace: Annotated[Path | None, Option(help="Arrival times, as CSV or JSON Lines.")] = None,
    trace_column: Annotated[str | None, Option(help="The trace's column of times.")] = None,
    trace_format: Annotated[
        list[TimeFormat] | None,
        Option(
            metavar="FORMAT", help="How ambiguous times read, as listed under Traces. Repeatable."
        ),
    ] = None,
    out: Annotated[
        Path, Option(help="The experiment's folder. A run that it holds is resumed.")
    ] = Path("evaluation"),
    model: Annotated[
        str | None, Option(help="For URLs with no #MODEL. Unset, the first that each lists.")
    ] = None,
    api_key: Annotated[
        str | None, Option(envvar="SPECRELEASE_API_KEY", help="The endpoints' bearer token.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Read the files and show the cells, but send nothing.")
    ] = False,
    report_only: Annotated[
        bool,
        Option("--report-only", help="Write the report of what --out holds, and send nothing."),
    ] = False,
    output: OutputOption = None,
) -> None:
    """Replay the same traffic under each policy, and report what it proves.

    It sends the same requests, seeds and arrival times to one endpoint at K=0 and to each
    candidate. Any endpoint that streams the OpenAI API will do, but give it no other clients. One
    is under load at a time, so they may share hardware.

    It exits with 0 if a candidate passes, 3 if every one fails, 4 if neither is proven, 130 if it
    was interrupted, and 1 or 2 on an error.
    """
    from specrelease_evidence.evaluation.client import ModelServer
    from specrelease_evidence.evaluation.design import EvaluationError
    from specrelease_evidence.evaluation.folder import MANIFEST, Folder
    from specrelease_evidence.evaluation.run import Run

    if not dry_run:
        extras.require("plots", "the report")
    folder = Folder(out)
    try:
        if report_only:
            if not (out / MANIFEST).exists():
                fail(f"{out} holds no experiment")
            with folder.locked():
                raise typer.Exit(_report(folder, output))
        if not dry_run and not (baseline and candidate):
            raise typer.BadParameter("give a --baseline and at least one --candidate")
        schedule = _schedule(design, workload, trace, trace_column, trace_format or [])
        if dry_run or not baseline or not candidate:
            return
        endpoints = [ModelServer.parse(baseline, "baseline", model, api_key)] + [
            ModelServer.parse(it, f"candidate{f'-{n}' * (len(candidate) > 1)}", model, api_key)
            for n, it in enumerate(candidate, start=1)
        ]
        with folder.locked():
            stopped = asyncio.run(_until_stopped(Run(schedule, endpoints, folder, _say)))
            verdict = _report(folder, output) if (out / MANIFEST).exists() else None
    except EvaluationError as error:
        fail(str(error))
    except OSError as error:
        fail(f"{error.filename or out}: {error.strerror}")
    raise typer.Exit(stopped or verdict or 0)


def _schedule(
    design_file: str | None,
    workload: Path | None,
    trace: Path | None,
    column: str | None,
    formats: list[TimeFormat],
) -> "Schedule":
    from specrelease_evidence.arrivals import mean_rate
    from specrelease_evidence.built_in import BUILT_IN
    from specrelease_evidence.evaluation.schedule import Schedule
    from specrelease_evidence.traces import read_trace
    from specrelease_evidence.workloads import read_workload

    design = _design(design_file)
    with _reading(workload) as note:
        prompts = read_workload(workload, note) if workload else BUILT_IN
    with _reading(trace) as note:
        times = read_trace(trace, column, *formats, note=note) if trace else ()
    schedule = Schedule(design.with_trace() if trace else design, prompts, times)
    _say(
        f"Workload: {len(prompts)} prompts; {len(schedule.calibration)} conversations for "
        f"calibration and {len(schedule.evaluation)} for evaluation"
    )
    if times:
        _say(f"Trace: {len(times)} arrivals in {times[-1]:,.1f} s, {mean_rate(times):.3g} a second")
    for cell in schedule.design.cells():
        size = f"{schedule.design.blocks_of(cell)} blocks of {schedule.design.requests_in(cell)}"
        _say(f"  {cell.role:<12} {cell}: {size} requests")
    return schedule


def _design(name: str | None) -> "Design":
    from pydantic import ValidationError

    from specrelease_api.bundle import digest_of
    from specrelease_api.validation import Problem
    from specrelease_cli.documents import read_documents

    with _reading(name):
        documents = read_documents(name) if name else [{}]
    if len(documents) != 1:
        fail(f"{name}: it holds {len(documents)} documents, and a design is one")
    try:
        design = _as_meant(documents[0])
        digest_of(design.to_json())
    except ValidationError as failure:
        errors = failure.errors()
        # A list whose only item is at fault is also reported as too short.
        errors = [it for it in errors if it["type"] != "too_short"] or errors
        words = {"Value error, ": "", "Extra inputs are not permitted": "unknown field"}
        problems = [str(Problem(it["loc"], it["msg"])).removeprefix(": ") for it in errors]
        for old, new in words.items():
            problems = [problem.replace(old, new) for problem in problems]
        fail(*(f"{name}: {problem}" for problem in problems))
    except (ValueError, TypeError) as error:
        fail(f"{name}: {error}")
    return design


def _as_meant(document: Any) -> "Design":
    """No API server sees a design, so needless quotes and a keyword's case are forgiven."""
    from pydantic import ValidationError

    from specrelease_api.validation import meant, value_at
    from specrelease_evidence.evaluation.design import Design

    text = json.dumps(document, default=str)
    try:
        return Design.model_validate_json(text, strict=True)
    except ValidationError as failure:
        mended = json.loads(text)
        for error in failure.errors():
            path, value = error["loc"], meant(error)
            if path and value is not None and value_at(mended, path) is not None:
                value_at(mended, path[:-1])[path[-1]] = value
    return Design.model_validate_json(json.dumps(mended), strict=True)


@contextmanager
def _reading(name: Path | str | None) -> Iterator[Callable[[str], None]]:
    from specrelease_evidence.records import UnreadableData

    try:
        yield lambda remark: _say(f"warning: {name}: {remark}")
    except UnreadableData as error:
        fail(f"{name}: {error}")


async def _until_stopped(run: "Run") -> int:
    """The exit code of a run that did not end by itself, or 0."""
    from specrelease_evidence.evaluation.run import EndpointLost

    # An open loop holds a socket for every request that is waiting.
    with suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    task = asyncio.create_task(run.finish())
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    try:
        await task
    except asyncio.CancelledError:
        return _INTERRUPTED
    except EndpointLost as error:
        _say(f"error: {error}")
        return 1
    return 0


def _report(folder: "Folder", form: Format | None) -> int:
    from specrelease_cli.ranking import print_ranking
    from specrelease_evidence.evaluation.folder import PAGE, REPORT
    from specrelease_evidence.evaluation.page import page_of
    from specrelease_evidence.evaluation.report import report_of

    manifest = folder.manifest() or fail(f"{folder.path} holds no experiment")
    report = report_of(manifest, folder.trials(manifest))
    folder.write(REPORT, json.dumps(report.to_json(), indent=2) + "\n")
    folder.write(PAGE, page_of(report))
    for warning in report.warnings:
        _say(f"warning: {warning}")
    for decision in report.decisions:
        typer.echo(f"{decision.candidate}: {decision.verdict}", err=form is not None)
        for reason in decision.reasons:
            typer.echo(f"  {printable(reason)}", err=form is not None)
    if report.ending == "interrupted":
        _say("The run was interrupted. The same command goes on from here.")
    where = f"The report is {folder.path / PAGE}, with its figures in {REPORT}"
    typer.echo(where, err=form is not None)
    print_ranking(report, folder.bundle_of(report.ranking[0].candidate), form)
    return _EXIT_CODES[report.best_verdict]


def _say(message: str) -> None:
    typer.echo(printable(message), err=True)
