"""Writes down the names that vLLM and SGLang define, for the tests of their drivers.

It downloads each one's wheel at its driver's version, and parses the source without running it.
"""

import ast
import hashlib
import json
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

from specrelease_api.engines import DRIVERS

FOLDER = Path(__file__).parents[2] / "tests/api/engines"
PLATFORMS = [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(28, 40)]


class Wheel:
    def __init__(self, path: Path) -> None:
        self.path, self._zip = path, zipfile.ZipFile(path)

    def nodes(self, pattern: str) -> Iterator[ast.AST]:
        names = [name for name in self._zip.namelist() if re.fullmatch(pattern, name)]
        assert names, f"{self.path.name} has no {pattern}"
        for name in names:
            yield from ast.walk(ast.parse(self._zip.read(name)))

    def calls(self, pattern: str, function: str) -> Iterator[ast.Call]:
        calls = (node for node in self.nodes(pattern) if isinstance(node, ast.Call))
        return (call for call in calls if re.search(f"({function})$", ast.unparse(call.func)))

    def fields(self, pattern: str, classes: str) -> dict[str, ast.AnnAssign]:
        return {
            ast.unparse(field.target): field
            for node in self.nodes(pattern)
            if isinstance(node, ast.ClassDef) and re.fullmatch(classes, node.name)
            for field in node.body
            if isinstance(field, ast.AnnAssign)
        }

    def assigned(self, pattern: str) -> dict[str, ast.expr]:
        found = (node for node in self.nodes(pattern) if isinstance(node, ast.Assign))
        return {ast.unparse(node.targets[0]): node.value for node in found}

    def routes(self, pattern: str) -> list[str]:
        calls = self.calls(pattern, r"(app|router)\.(get|post)|Mount")
        return sorted({text for call in calls if call.args for text in strings(call.args[0])})

    def added_flags(self, pattern: str) -> list[list[str]]:
        calls = self.calls(pattern, "add_argument")
        named = ([it.value for it in call.args if isinstance(it, ast.Constant)] for call in calls)
        return [names for names in named if names and names[0].startswith("-")]


def strings(node: ast.AST) -> list[str]:
    constants = (it.value for it in ast.walk(node) if isinstance(it, ast.Constant))
    return [value for value in constants if isinstance(value, str)]


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def vllm(wheel: Wheel) -> dict[str, object]:
    frontend, speculative = "vllm/entrypoints/common/cli_args.py", "vllm/config/speculative.py"
    types = wheel.assigned(speculative)
    methods = [name for name in types if re.fullmatch(r"SpeculativeMethod|\w+Types", name)]
    variables = (it.id for it in wheel.nodes("vllm/envs.py") if isinstance(it, ast.Name))
    # Its counters are made in a loop over (name, help).
    listed = (
        it for it in wheel.nodes("vllm/v1/spec_decode/metrics.py") if isinstance(it, ast.Tuple)
    )
    return {
        "flags": wheel.added_flags(f"vllm/engine/arg_utils.py|{frontend}")
        + [[flag(name)] for name in wheel.fields(frontend, "(Base)?FrontendArgs")],
        "speculativeKeys": sorted(wheel.fields(speculative, "SpeculativeConfig")),
        "methods": sorted(text for name in methods for text in strings(types[name])),
        "acceptanceMethods": strings(types["RejectionSampleMethod"]),
        "counters": sorted({f"{t}_total" for it in listed for t in strings(it) if "vllm:" in t}),
        "routes": wheel.routes(r"vllm/entrypoints/(serve/instrumentator|openai|generate)/.*\.py"),
        "variables": sorted(name for name in variables if "API_KEY" in name),
        "streamOptions": sorted(wheel.fields(r"vllm/entrypoints/generate/.*\.py", "StreamOptions")),
    }


def sglang(wheel: Wheel) -> dict[str, object]:
    fields = wheel.fields(r"sglang/srt/arg_groups/fields/.*\.py", ".*")
    flags = wheel.added_flags("sglang/srt/server_args.py")
    for name, field in fields.items():
        options = {it.arg: it.value for it in ast.walk(field) if isinstance(it, ast.keyword)}
        if "no_cli" not in options:
            own = strings(options["cli_name"]) if "cli_name" in options else [flag(name)]
            flags.append(own + (strings(options["aliases"]) if "aliases" in options else []))
    classes = wheel.nodes("sglang/srt/speculative/spec_info.py")
    enum = next(it for it in classes if getattr(it, "name", None) == "SpeculativeAlgorithm")
    aliases = wheel.assigned("sglang/srt/speculative/spec_registry.py")["_RESERVED_ALIASES"]
    counters = wheel.calls("sglang/srt/observability/metrics_collector.py", "Counter")
    variables = wheel.assigned("sglang/srt/environ.py")
    ours = "SIMULATE_ACC_LEN|HEALTH_ENDPOINT_GENERATION|OVERWRITE_LONGER_CONTEXT"
    return {
        "flags": flags,
        "methods": re.findall(r"(\w+) = auto\(\)", ast.unparse(enum)) + strings(aliases),
        "acceptanceDefaults": {
            flag(name): ast.literal_eval(field.value)
            for name, field in fields.items()
            if "_accept_" in name and field.value
        },
        "counters": sorted({t for it in counters for t in strings(it) if t.startswith("sglang:")}),
        "routes": wheel.routes(r"sglang/srt/entrypoints/(http_server|server_utils)\.py"),
        "variables": {n: ast.unparse(it) for n, it in variables.items() if re.search(ours, n)},
        "streamOptions": sorted(
            wheel.fields("sglang/srt/entrypoints/openai/protocol.py", "StreamOptions")
        ),
    }


def download(package: str, folder: Path) -> Wheel:
    wanted = f"{package}=={DRIVERS[package].version}"
    options = ["--quiet", "--no-deps", "--only-binary=:all:", "--python-version=3.12", *PLATFORMS]
    pip = [sys.executable, "-m", "pip", "download", f"--dest={folder}"]
    subprocess.run([*pip, *options, wanted], check=True)
    return Wheel(next(folder.glob(f"{package}-*.whl")))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for extract in (vllm, sglang):
            wheel = download(extract.__name__, Path(scratch))
            digest = hashlib.sha256(wheel.path.read_bytes()).hexdigest()
            facts = {"wheel": wheel.path.name, "sha256": digest} | extract(wheel)
            facts["flags"] = sorted({" ".join(names) for names in facts["flags"]})
            (FOLDER / f"{extract.__name__}.json").write_text(json.dumps(facts, indent=1) + "\n")
