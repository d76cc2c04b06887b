"""All that the tools under hack/ and the tests share."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
