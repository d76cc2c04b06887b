"""`specrelease profile`: what a round costs on this machine, by batch, context and depth."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from specrelease_cli import bundles, extras
from specrelease_cli.bundles import VerifierChoice
from specrelease_cli.errors import fail

if TYPE_CHECKING:
    from specrelease_api.bundle import Bundle
    from specrelease_api.receipts import Profile
    from specrelease_runtime.certify.profiler import Profiler

_LARGEST_FILE = 16 << 20


def profile(
    target: bundles.TargetOption,
    proposer: Annotated[str, Option(help="ngram, or a draft model.")] = "ngram",
    out: Annotated[
        Path, Option(help="Where to write the profile. Its plot goes beside it, as SVG.")
    ] = Path("profile.json"),
    blocks: Annotated[int, Option(min=1, max=1000, help="How often each shape is timed.")] = 20,
    seconds: Annotated[
        float, Option(min=0.1, max=86400, help="Stop after rounds have taken this long.")
    ] = 120,
    max_depth: bundles.MaxDepthOption = None,
    revision: bundles.RevisionOption = None,
    verifier: bundles.VerifierOption = VerifierChoice.COUPLED,
    min_confidence: bundles.MinConfidenceOption = None,
    quantize_draft: bundles.QuantizeDraftOption = False,
    max_batch: bundles.MaxBatchOption = None,
    max_context: bundles.MaxContextOption = None,
    kv_cache_tokens: bundles.KvCacheTokensOption = None,
) -> None:
    """Time rounds by batch, context and depth, for `serve --profile`.

    It times batches of 1, 2, 4, ... up to the cap, contexts of 64, 256, ... up to the longest that
    the KV cache holds for the batch, and every K. Each block visits every shape, and times its
    depths in a new random order after one round to warm it. The first goes from the cheapest shape
    to the dearest, so a spent budget leaves the dearest out, and those run at K=0. The rounds are
    real, but no prompt is read. Ctrl-C keeps what was measured, and exits with 130.

    The short profile that `serve` and a pod measure for themselves has batches of 1, 4, 16, ...,
    contexts of 64, 1,024, ..., K at 0, 1, half and all of `maxDepth`, and 3 blocks. Its budget is
    250 of the fastest rounds, within 1 to 20 seconds.

    The file's `surface` holds:

    - `rounds`: for each batch, context and K, the count; p50, p95 and p99 of the round and of its
      steps (schedule, propose, verify, accept, publish); the residual; and committed KV, branch KV,
      estimated scratch and resident bytes.
    - `plane`: verification as a fixed time plus a time for each row and each token of context, with
      the quantiles of its errors. The choice of K interpolates between `rounds` instead, which
      keeps cliffs.
    - `support`: the longest mean context at each batch, which is what was measured plus an eighth
      and 64 tokens.
    - `identity`: the digests of the target, tokenizer and draft, and the settings that change a
      round's cost. Batch and context limits and the number of threads are not among them.

    `serve` refuses a profile of another hardware class, kernel build or identity.
    """
    extras.require("runtime", "profiling")
    if proposer == "none":
        fail("a profile compares depths, so it needs a --proposer")
    if out.is_dir() or out.suffix == ".svg" or not os.access(out.parent, os.W_OK):
        fail(f"cannot write {out}: give a JSON file in a folder that exists and can be written")
    bundle = bundles.sealed(
        {
            "target": bundles.target_of(target, revision),
            "proposer": bundles.proposer_of(proposer, max_depth, min_confidence, quantize_draft),
            "verifier": bundles.verifier_of(verifier),
            "runtime": bundles.runtime_of(max_batch, max_context, kv_cache_tokens),
        }
    )
    from specrelease_cli.surface import print_surface, surface_svg
    from specrelease_runtime.certify.surface import measurements_of

    profiler = _prepare(bundle, blocks, seconds)
    interrupted = _measure(profiler)
    if profiler.failure or not profiler.samples:
        fail(f"nothing was written: {profiler.failure or 'no round was timed'}")
    measured = profiler.profile()
    measurements, plot = measurements_of(measured), out.with_suffix(".svg")
    print_surface(measurements)
    try:
        out.write_text(json.dumps(measured.to_json()) + "\n")
        plot.write_text(surface_svg(measurements), encoding="utf-8")
    except OSError as error:
        fail(f"cannot write {error.filename}: {error.strerror}")
    timed = {shape[:2] for shape in profiler.samples}
    if missing := len(profiler.grid.shapes) - len(timed):
        typer.echo(f"The {missing} dearest shapes were not timed, and will run at K=0.")
    typer.echo(f"Wrote {out} and {plot}, measured on {measured.hardware}.")
    raise typer.Exit(130 if interrupted else 0)


def read_profile_file(path: Path) -> "Profile":
    from pydantic import ValidationError

    from specrelease_api.receipts import Profile

    try:
        with path.open("rb") as file:
            raw = file.read(_LARGEST_FILE + 1)
        if len(raw) > _LARGEST_FILE:
            fail(f"{path} is larger than 16 MiB, so it is not a profile")
        return Profile.model_validate_json(raw.decode(json.detect_encoding(raw)))
    except OSError as error:
        fail(f"cannot read {path}: {error.strerror}")
    except (ValidationError, UnicodeDecodeError):
        fail(f"{path} is not a profile; `specrelease profile` writes one")


def _prepare(bundle: "Bundle", blocks: int, seconds: float) -> "Profiler":
    from specrelease_pod.sealing.sources import fetch_target
    from specrelease_runtime import assembly
    from specrelease_runtime.certify.profiler import Grid, Profiler
    from specrelease_runtime.engine.target import load_target
    from specrelease_runtime.server.text import Text

    try:
        folder = fetch_target(bundle)
        target = load_target(folder, assembly.settings_of(bundle, Text(folder).vocabulary))
        proposer = assembly.load_proposer(bundle, target)
    except Exception as error:  # As a server would, say why in one line.
        fail(f"the models did not load: {error}")
    profiler = Profiler(target, Grid.full(target, blocks, seconds))
    profiler.engine.use_proposer(proposer)
    return profiler


def _measure(profiler: "Profiler") -> bool:
    """True if Ctrl-C ended it. What had been measured by then is kept."""
    from rich.console import Console
    from rich.progress import Progress

    console, grid, tenths = Console(stderr=True), profiler.grid, 0
    title = f"Timing {len(grid.shapes)} shapes at {len(grid.depths)} depths"
    with Progress(console=console, disable=not console.is_terminal) as progress:
        task = progress.add_task(title, total=1)
        try:
            for _ in profiler.run():
                progress.update(task, completed=profiler.progress)
                if not console.is_terminal and int(10 * profiler.progress) > tenths:
                    tenths = int(10 * profiler.progress)
                    console.print(f"{title}: {tenths}0%")
        except KeyboardInterrupt:
            return True
        progress.update(task, completed=1)
    return False
