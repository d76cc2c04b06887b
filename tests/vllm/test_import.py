"""The command that an imported release runs means what the original did, to vLLM's own parser."""

import json
import os
import subprocess

import pytest

from hack.support.vllm import environment
from tests.cli.importing.sources import (
    GROUPS,
    VLLM,
    deployment,
    group,
    imported,
    rendered,
    rendered_group,
    started,
)

pytestmark = pytest.mark.timeout(1800)

PARSE = """
import json, sys
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser = FlexibleArgumentParser()
serve = ServeSubcommand().subparser_init(parser.add_subparsers())

def meaning(words):
    if words[0] == "-m":
        given = vars(serve.parse_args(words[2:]))
    else:
        given = vars(parser.parse_args(words))
        given["model"] = given["model_tag"]
    # As vLLM fills them in later.
    given["served_model_name"] = given["served_model_name"] or [given["model"]]
    given["tokenizer_revision"] = given["tokenizer_revision"] or given["revision"]
    if transfer := given["kv_transfer_config"]:
        transfer.engine_id = None  # It is drawn at random.
    return {key: it for key, it in given.items() if key not in ("host", "port", "model_tag")}

print(json.dumps([meaning(it) for it in json.load(sys.stdin)], default=repr))
"""


def arguments(container, folder):
    """Those that reach the engine. A real shell runs a script, with a `vllm` that prints them."""
    words, env = started(container)
    if not words[0].endswith("sh"):
        return words[1:]
    (program := folder / "vllm").write_text('#!/bin/sh\nprintf "%s\\0" "$@"\n')
    program.chmod(0o755)
    env |= {"PATH": f"{folder}:{os.defpath}"}
    return subprocess.check_output(words, env=env, text=True).split("\0")[:-1]


def test_each_form_means_the_same_after_the_round_trip(vllm, tmp_path):
    pairs = [(it, rendered(imported(deployment(it)))) for it in VLLM.values()]
    pairs += zip(GROUPS["vllm"], rendered_group(imported(group(*GROUPS["vllm"]))), strict=True)
    forms = [*VLLM, "a leader", "a worker"]
    lines = json.dumps([arguments(it, tmp_path) for pair in pairs for it in pair])
    output = subprocess.check_output(
        [vllm / "python", "-c", PARSE], input=lines, env=environment(), text=True
    )
    parsed = json.loads(output.splitlines()[-1])
    theirs, ours = (dict(zip(forms, parsed[at::2], strict=True)) for at in (0, 1))
    for form, wanted in theirs.items():
        assert ours[form] == wanted, form
    assert len(ours["adapters"]["lora_modules"]) == 101 and ours["a head"]["speculative_config"]
