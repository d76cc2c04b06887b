"""The generator against a scripted endpoint, for what a sound server never does."""

import asyncio
import json
import time

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from specrelease_evidence.built_in import BUILT_IN
from specrelease_evidence.evaluation import counters
from specrelease_evidence.evaluation.client import ModelServer, TimedReply
from specrelease_evidence.evaluation.design import Design, EvaluationError
from specrelease_evidence.evaluation.experiment import ReplyOutcome
from specrelease_evidence.evaluation.folder import Folder
from specrelease_evidence.evaluation.replay import Playback, keeps_promise
from specrelease_evidence.evaluation.report import report_of
from specrelease_evidence.evaluation.run import EndpointLost, Run
from specrelease_evidence.evaluation.schedule import Schedule, ScheduledBlock, ScheduledRequest

TEXT = 'data: {"choices": [{"text": "ab"}]}\r\n\r\n'
END = 'data: {"choices": [{"text": "c", "finish_reason": "stop"}]}\n\n'
SMALL = {
    "looks": [10],
    "requests_per_block": 2,
    "warmup_requests": 1,
    "margins": {"tailQuantile": 0.5},
}


class Scripted:
    """Answers with the status and the stream that a request names, and with no usage."""

    def __init__(self):
        self.seen = []
        self.hang_after = None
        self.hanging = asyncio.Event()
        self.deviant = None
        self.lost_after = 1000

    async def answer(self, request):
        body = await request.json()
        self.seen.append(body)
        if body.get("hang") or len(self.seen) == self.hang_after:
            self.hanging.set()
            await asyncio.Event().wait()
        if len(self.seen) > self.lost_after:
            request.transport.close()
        usual = TEXT * (1 + (body["model"] == self.deviant)) + END
        return web.Response(status=body.get("status", 200), text=body.get("reply", usual))

    def endpoint(self, name="base"):
        return ModelServer.parse(f"{name}={self.url}#{name}", "", None, None)

    def run(self, folder, arrivals, prompts=BUILT_IN, **settings):
        design = Design(matrix=[{"role": "gain", "arrivals": [arrivals]}], **SMALL | settings)
        endpoints = [self.endpoint("base"), self.endpoint("k")]
        return Run(Schedule(design, prompts, ()), endpoints, Folder(folder), print).finish()


@pytest.fixture
async def script():
    script, app = Scripted(), web.Application()
    app.router.add_post("/v1/{route:.*}", script.answer)
    async with TestServer(app) as server:
        script.url = server.make_url("")
        yield script


def report_in(path):
    folder = Folder(path)
    return report_of(folder.manifest(), folder.trials(folder.manifest()))


@pytest.mark.parametrize(
    ("body", "outcome"),
    [
        ({"reply": f": ping\n\n{TEXT}{END}data: [DONE]"}, "completed"),
        ({"reply": TEXT}, "failed"),
        ({"reply": TEXT + 'data: {"error": {}, "object": "error"}\n\ndata: [DONE]\n\n'}, "failed"),
        ({"reply": "data: [1]\n\n"}, "failed"),
        ({"reply": "<html>"}, "failed"),
        ({"status": 400}, "refused"),
        ({"status": 429}, "shed"),
        ({"status": 503}, "failed"),
        ({"hang": True}, "timeout"),
    ],
)
async def test_every_request_has_an_outcome(script, body, outcome):
    playback = Playback(ScheduledBlock([ScheduledRequest(BUILT_IN[0], body)], 1))
    await playback.play(script.endpoint(), 0.05 if "hang" in body else 60)
    assert playback.replies[0].outcome == outcome


async def test_an_open_loop_waits_for_no_reply_and_owns_up_to_its_lateness(script):
    playback = Playback(
        ScheduledBlock(
            [ScheduledRequest(BUILT_IN[0], {"hang": True})] * 120, None, [0] + [0.01] * 119
        )
    )
    task = asyncio.create_task(playback.play(script.endpoint(), 60))
    while not playback.replies:  # noqa: ASYNC110
        await asyncio.sleep(0)
    time.sleep(0.2)  # noqa: ASYNC251
    while len(script.seen) < 120:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    task.cancel()
    await asyncio.wait([task])
    assert [it.outcome for it in playback.replies.values()] == ["cancelled"] * 120
    assert playback.replies[119].sent - playback.replies[119].due > 0.1


async def test_a_rate_beyond_the_generator_gives_no_verdict(script, tmp_path):
    await script.run(tmp_path, {"process": "open", "rate": 100_000}, max_lag_seconds=1e-6)
    report = report_in(tmp_path)
    assert report.best_verdict == "Unavailable"
    assert "could not keep up" in report.warnings[-1]


async def test_an_interrupted_run_keeps_its_blocks_and_goes_on_from_them(script, tmp_path):
    one = {"process": "closed", "concurrency": 1}
    script.hang_after = 4 + 3 * 4 + 3
    task = asyncio.create_task(script.run(tmp_path, one))
    await script.hanging.wait()
    task.cancel()
    await asyncio.wait([task])
    first = report_in(tmp_path)
    assert (first.ending, first.cells[0].blocks) == ("interrupted", 3)
    assert sum(it.outcomes["cancelled"] for it in first.cells[0].policies.values()) == 1

    with (tmp_path / "trials.jsonl").open("a") as journal:
        journal.write('{"experiment": "cut sh')
    for other, cause in (({"seed": 1}, "design"), ({"prompts": BUILT_IN[5:]}, "workload")):
        with pytest.raises(EvaluationError, match=f"another {cause}"):
            await script.run(tmp_path, one, **other)
    await script.run(tmp_path, one)
    last = report_in(tmp_path)
    assert (last.ending, last.cells[0].blocks, last.experiment) == (
        "complete",
        10,
        first.experiment,
    )
    assert sum(it.outcomes["cancelled"] for it in last.cells[0].policies.values()) == 1


async def test_each_policy_gets_the_same_requests_and_goes_first_as_often(script, tmp_path):
    await script.run(tmp_path, {"process": "closed", "concurrency": 1})
    names = [body.pop("model") for body in script.seen]
    base, k = (
        [it for it, name in zip(script.seen, names, strict=True) if name == n]
        for n in ("base", "k")
    )
    assert base == k and len({body["seed"] for body in base}) == 22
    assert names[4::4].count("k") == 5
    report = report_in(tmp_path)
    assert (report.manifest.unit, report.cells[0].policies["k"].tokens) == ("character", 60)


async def test_an_endpoint_that_is_lost_ends_the_run_and_its_failures_stay(script, tmp_path):
    script.lost_after = 4 + 2 * 4
    with pytest.raises(EndpointLost):
        await script.run(tmp_path, {"process": "closed", "concurrency": 1})
    (cell,) = report_in(tmp_path).cells
    assert (cell.blocks, cell.policies["k"].outcomes["failed"]) == (3, 2)


async def test_a_broken_promise_ends_the_run_at_once(script, tmp_path):
    script.deviant = "k"
    await script.run(tmp_path, {"process": "closed", "concurrency": 1})
    report = report_in(tmp_path)
    assert (report.best_verdict, report.ending, report.cells[0].blocks) == ("Fail", "stopped", 1)

    document = json.loads((tmp_path / "manifest.json").read_text())
    document["manifest"]["design"]["promise"] = "Distribution"
    (tmp_path / "manifest.json").write_text(json.dumps(document))
    with pytest.raises(EvaluationError, match="was edited"):
        report_in(tmp_path)


@pytest.mark.parametrize(
    ("promise", "temperature", "logprobs", "kept"),
    [
        ("TokenEquality", 1, [], False),
        ("Distribution", 0, [], False),
        ("Distribution", 1, [], None),
        ("BoundedNumerical", 0, [], None),
        ("BoundedNumerical", 0, [("a", -1.1), ("x", -0.8), ("y", -9)], True),
        ("BoundedNumerical", 0, [("a", -1.1), ("x", -0.1)], False),
        ("BoundedNumerical", 1, [("a", -1.1), ("x", -5)], True),
        ("BoundedNumerical", 1, [("a", -2), ("b", -0.7)], False),
    ],
)
def test_replies_that_differ_are_judged_by_the_promise(promise, temperature, logprobs, kept):
    done = {"due": 0, "outcome": ReplyOutcome.COMPLETED}
    expected = TimedReply(**done, pieces=["abc"], logprobs=[("a", -1), ("b", -0.7), ("c", -1)])
    reply = TimedReply(**done, pieces=["axy"], logprobs=logprobs)
    request = ScheduledRequest(BUILT_IN[0], {"temperature": temperature})
    assert keeps_promise(Design(promise=promise), request, reply, expected) is kept


def test_vllms_acceptance_is_made_conditional_and_summed_over_engines():
    text = "\n".join(
        f'vllm:spec_decode_num_drafts_total{{engine="{engine}"}} 50.0\n'
        f'vllm:spec_decode_num_accepted_tokens_per_pos_total{{engine="{engine}",position="0"}} 30\n'
        f'vllm:spec_decode_num_accepted_tokens_per_pos_total{{engine="{engine}",position="1"}} 9'
        for engine in (0, 1)
    )
    assert counters.acceptance(counters.parse(text)) == [(1, 60, 100), (2, 18, 60)]
    assert counters.increase(counters.parse(text), {}) is None


@pytest.mark.parametrize(
    ("text", "name", "url"),
    [
        ("host:8000", "unnamed", "http://host:8000/v1/models"),
        ("k=3=https://host/a/v1/chat/completions", "k=3", "https://host/a/v1/models"),
        ("http://host/v1/?version=2#m", "unnamed", "http://host/v1/models?version=2"),
    ],
)
def test_an_endpoint_is_given_as_people_paste_it(text, name, url):
    endpoint = ModelServer.parse(text, "unnamed", None, None)
    assert (endpoint.name, str(endpoint.url("models"))) == (name, url)
