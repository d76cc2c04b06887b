"""Files that the released version wrote open in this one."""

import asyncio
import json
from contextlib import contextmanager

from tests.runtime.pods import LETTERS, Server, free_ports
from tests.upgrade.released import CLI

DESIGN = {
    "looks": [10],
    "requestsPerBlock": 2,
    "warmupRequests": 1,
    "saturationConcurrency": 2,
    "maxTokens": 12,
    "maxLagSeconds": 60,
    "margins": {"tailQuantile": 0.5},
    "extraBody": {"logit_bias": LETTERS},
    "matrix": [{"role": "gain", "arrivals": [{"process": "closed", "concurrency": 1}]}],
}
VERDICTS = (0, 3, 4)


@contextmanager
def serving(version, folder, *flags):
    (port,) = free_ports(1)
    command = [*CLI, "serve", "--port", str(port), *map(str, flags)]
    with Server(command, port, folder / f"{port}.log", version.env) as server:
        asyncio.run(server.ready())
        yield server


def test_an_old_profile_lets_a_new_server_speculate(old, new, model, tmp_path):
    profile = tmp_path / "profile.json"
    flags = ("--target", model, "--proposer", "ngram", "--max-batch", 2, "--max-depth", 3)
    old.run("profile", *flags, "--blocks", 3, "--out", profile)
    with serving(new, tmp_path, *flags, "--profile", profile) as server:
        asyncio.run(server.complete(prompt="aaaa", max_tokens=200, logit_bias={"67": 100}))
        plain = asyncio.run(server.metric("rounds_total", depth="0"))
        assert asyncio.run(server.metric("rounds_total")) > plain


def test_an_old_evaluation_is_reported_and_resumed_with_the_same_measurements(
    old, new, model, tmp_path
):
    design, out = tmp_path / "design.json", tmp_path / "evaluation"
    design.write_text(json.dumps(DESIGN))

    def measured():
        report = json.loads((out / "report.json").read_text())
        (out / "report.json").unlink()
        (decision,), (cell,) = report["decisions"], report["cells"]
        counts = [cell["policies"]["k3"][key] for key in ("tokens", "accepted")]
        return report["ending"], decision["compared"], decision["look"], *counts

    with (
        serving(old, tmp_path, "--target", model) as plain,
        serving(old, tmp_path, "--target", model, "--proposer", "ngram", "--depth", 3) as fast,
    ):
        run = ("evaluate", "--design", design, "--out", out)
        run += ("--baseline", plain.url, "--candidate", f"k3={fast.url}")
        code = old.run(*run, codes=VERDICTS).returncode
        before = measured()
        assert before[0] == "complete" and all(before)

        new.run("evaluate", "--report-only", "--out", out, codes=(code,))
        assert measured() == before
        new.run(*run, codes=(code,))
        assert measured() == before
