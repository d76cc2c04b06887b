"""Tells the story, in a sandbox of its own that ends with this process."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from hack.demo.story import Story
from hack.demo.vllm_story import VllmStory
from hack.support import ROOT
from hack.support.kubectl import StepFailed
from specrelease_sandbox.cluster import Sandbox
from specrelease_sandbox.errors import SandboxError

STARTED = time.monotonic()


def say(text: str) -> None:
    minutes, seconds = divmod(int(time.monotonic() - STARTED), 60)
    print(f"  {minutes}:{seconds:02}  " + text.replace("\n", "\n" + 8 * " "), flush=True)


def heading(text: str) -> None:
    print(f"\n\033[1m{text}\033[0m" if sys.stdout.isatty() else f"\n{text}", flush=True)


def tell(sandbox: Sandbox, engine: str) -> None:
    story = VllmStory(sandbox, say) if engine == "vllm" else Story(sandbox, say)
    heading("1. Start a cluster and install the chart")
    sandbox.up(ROOT / "charts/specrelease", detach=False, progress=say)
    steps = story.steps()
    for number, (title, step) in enumerate(steps.items(), 2):
        heading(f"{number}. {title}")
        step()
    story.compare_with_no_speculation()
    heading(f"{len(steps) + 2}. What was measured")
    for name, figure in story.figures.items():
        print(f"  {name:<36}{figure}")


def main() -> int:
    parser = argparse.ArgumentParser("make demo ENGINE=")
    parser.add_argument("engine", nargs="?", choices=("specrelease", "vllm"), default="specrelease")
    engine = parser.parse_args().engine
    sandbox = Sandbox(Path(tempfile.mkdtemp(prefix="specrelease-demo-")))
    try:
        tell(sandbox, engine)
    except KeyboardInterrupt:
        return 130
    except (StepFailed, SandboxError) as failure:
        print(f"\nThe demo failed: {failure}", file=sys.stderr)
        return 1
    finally:
        sandbox.down()
        print()
        say(f"Nothing is left running. The logs are in {sandbox.logs}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
