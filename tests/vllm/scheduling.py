"""Run by vLLM's own Python: the shim over vLLM's real AsyncScheduler, which a GPU uses.

The processor's platform never picks that class, so a loop here keeps two steps under way as vLLM's
engine does, and stands in for a worker that accepts every draft.
"""

import copy
import json
import socket
import time
import traceback
from collections import deque
from types import SimpleNamespace
from unittest import mock

import torch
from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from specrelease_pod.permit import Permit, PermitMode
from specrelease_pod.records import Departure
from specrelease_pod.shim import messages, weights
from specrelease_pod.shim import vllm_scheduler as shim
from specrelease_pod.shim.messages import Hello, Settled, Step, Terms
from specrelease_pod.shim.overhead import Overhead
from specrelease_pod.shim.vllm_worker import ORDER, Order, Proposer

CONFIG = EngineArgs(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    dtype="float32",
    enforce_eager=True,
    max_num_seqs=4,
    max_model_len=4096,
    enable_prefix_caching=False,
    speculative_config={"method": "ngram", "num_speculative_tokens": 3},
).create_engine_config()
CONFIG.scheduler_config.async_scheduling = True
CONFIG.cache_config.num_gpu_blocks = 2000
ON = PermitMode.ON


class Engine:
    def __init__(self, config=CONFIG):
        # A folder of its own, since earlier shims go on dialling theirs.
        folder = messages.shared_folder() / str(time.monotonic_ns())
        folder.mkdir()
        shim.shared_folder = lambda: folder
        spec = FullAttentionSpec(block_size=16, num_kv_heads=1, head_size=1, dtype=torch.float32)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(folder / messages.SOCKET))
            listener.listen()
            self.scheduler = shim.scheduler(
                vllm_config=config,
                kv_cache_config=KVCacheConfig(2000, [], [KVCacheGroupSpec(["layer"], spec)]),
                structured_output_manager=StructuredOutputManager(config),
                block_size=16,
            )
            self.agent = listener.accept()[0]
        self.agent.settimeout(60)
        self._lines = self.agent.makefile("rb")
        self.heard, self.flying, self.number = [], deque(), 0
        self.hello = self.hear(Hello)

    def hear(self, kind):
        while not isinstance(message := messages.decode(self._lines.readline()), kind):
            self.heard.append(message)
        self.heard.append(message)
        return message

    def allow(self, mode, budget=None, seconds=600, for_own=False, unload=False):
        self.number += 1
        permit = Permit(self.number, mode, (3,), budget, 0, time.monotonic() + seconds)
        terms = Terms(self.number, permit, "ours", for_own, False, unload)
        self.agent.sendall(messages.encode(terms))
        switch = self.scheduler.schedule.func.__self__._switch
        while switch._terms.number != self.number:
            time.sleep(0.001)

    def add(self, *names, tokens=40):
        options = SamplingParams(max_tokens=tokens, ignore_eos=True)
        requests = [Request(name, [5] * 10, options, None) for name in names]
        for request in requests:
            self.scheduler.add_request(request)
        return requests

    def step(self):
        """The drafts that it has scheduled, by request."""
        plan = self.scheduler.schedule()
        self.flying.append(plan)
        if len(self.flying) == 2:
            self.land()
        return {name: len(it) for name, it in plan.scheduled_spec_decode_tokens.items()}

    def land(self):
        plan = self.flying.popleft()
        names, drafts = list(plan.num_scheduled_tokens), plan.scheduled_spec_decode_tokens
        output = ModelRunnerOutput(
            req_ids=names,
            req_id_to_index={name: index for index, name in enumerate(names)},
            sampled_token_ids=[[7] * (1 + len(drafts.get(name, ()))) for name in names],
        )
        self.scheduler.update_from_output(plan, output)

    def finish(self):
        drafts = []
        while self.scheduler.requests:
            drafts.append(self.step())
        return drafts

    def records(self, requests):
        while sum(isinstance(it, Departure) for it in self.heard) < requests:
            self.hear(Departure)
        return [it.record for it in self.heard if isinstance(it, Step)]


def it_is_the_class_that_vllm_would_have_made_and_with_no_permit_drafts_nothing():
    engine = Engine()
    assert type(engine.scheduler) is AsyncScheduler and engine.hello == Hello()
    engine.add("a", "b")
    assert not any(engine.finish())


def drafts_stop_in_the_next_step_and_it_is_settled_only_once_those_under_way_have_ended():
    engine = Engine()
    engine.allow(ON)
    requests = engine.add("a", "b")
    assert [engine.step() for _ in range(3)][-1] == {"a": 3, "b": 3}
    engine.allow(PermitMode.OFF)
    assert [engine.step() for _ in range(3)] == [{}, {}, {}]
    engine.allow(ON)
    assert [engine.step() for _ in range(2)] == [{}, {"a": 3, "b": 3}]
    engine.finish()
    records = engine.records(2)
    assert [it.num_output_tokens for it in requests] == [40, 40]
    assert sum(it.committed for record in records for it in record.requests) == 80
    before = engine.heard[: engine.heard.index(Settled(2))]
    assert [it.record.permit_id for it in before if isinstance(it, Step)] == [1, 1, 1]


def steps_that_overlap_never_pass_the_budget():
    for budget in (7, 8, 20, 33):
        engine = Engine()
        engine.allow(ON, budget)
        engine.add("a", "b")
        engine.finish()
        speculative = [it for it in engine.records(2) if it.mode is ON]
        spent = sum(it.committed for record in speculative for it in record.requests)
        assert budget - 8 < spent <= budget, (budget, spent)


def a_permit_for_the_agents_own_requests_leaves_the_list_that_they_share_with_clients():
    engine = Engine()
    engine.allow(ON, for_own=True)
    engine.add("client-1", "cmpl-ours-0", "client-2")
    assert {name for drafts in engine.finish() for name in drafts} == {"cmpl-ours-0"}
    ids = {it.request_id for record in engine.records(3) for it in record.requests}
    assert ids == {1, -2, 3}


def an_expired_permit_drafts_nothing():
    engine = Engine()
    engine.allow(ON, seconds=0)
    engine.add("a")
    assert not any(engine.finish())


def an_agent_that_reads_nothing_never_holds_up_a_step():
    engine = Engine()
    engine.allow(PermitMode.OFF)
    (request,) = engine.add("a", tokens=4000)  # Its records are more than the socket holds.
    engine.finish()
    assert request.num_output_tokens == 4000


def a_request_that_is_aborted_in_mid_step_departs_once():
    engine = Engine()
    engine.allow(ON)
    first, _ = engine.add("a", "b")
    engine.step(), engine.step()
    engine.scheduler.finish_requests("a", type(first.status).FINISHED_ABORTED)
    engine.finish()
    engine.records(2)
    assert {type(it).__name__ for it in engine.heard} <= {
        *("Hello", "Settled", "Arrival", "Step", "Departure")
    }


def under_data_parallelism_it_leaves_the_scheduler_as_it_was():
    config = copy.deepcopy(CONFIG)
    config.parallel_config.data_parallel_size = 2
    engine = Engine(config)
    assert "deadlock" in engine.hello.refusal and "schedule" not in vars(engine.scheduler)


def once_the_proposer_is_to_be_freed_no_permit_brings_drafts_back():
    engine = Engine()
    engine.allow(ON)
    engine.add("a")
    assert [engine.step() for _ in range(3)][-1]
    engine.allow(PermitMode.OFF, unload=True)
    assert not engine.step()
    engine.allow(ON)
    assert not engine.step() and getattr(engine.flying[-1], ORDER) is Order.FREE
    assert not any(engine.finish())


def a_device_s_time_goes_to_the_step_that_it_delayed_and_nothing_waits_for_it():
    """As in the second runner, whose output leaves before the proposer has run."""

    class Output:
        def get_output(self):
            return ModelRunnerOutput([], {})

    def step(order):
        runner.execute_model(SimpleNamespace(**{ORDER: order}))
        runner.speculator.propose()
        return runner.sample_tokens(None)

    runner, ended = SimpleNamespace(vllm_config=CONFIG, device=torch.device("meta")), []
    runner.speculator = SimpleNamespace(propose=lambda: None)
    runner.execute_model, runner.sample_tokens = lambda _: None, lambda _: Output()
    Proposer(runner, 0)
    overhead = Overhead(messages.shared_folder())
    event = SimpleNamespace(record=lambda: None, query=lambda: ended, elapsed_time=lambda _: 30)
    with mock.patch("torch.Event", return_value=event):
        first, second = step(Order.TIME), step(Order.RUN)
    assert first.get_output() and overhead.take() == 0
    ended.append(True)
    assert second.get_output() and overhead.take() == 0.03
    assert step(Order.RUN).get_output() and overhead.take() == 0


def weights_that_the_target_shares_stay_and_those_held_elsewhere_are_not_promised():
    target, proposer = (
        torch.nn.Sequential(*(torch.nn.Linear(8, 8, False) for _ in "ab")) for _ in "ab"
    )
    proposer[0].weight = torch.nn.Parameter(target[0].weight.data)
    before = target(torch.ones(8))
    alias = proposer[1].weight.data.t()
    assert not weights.can_free(proposer, target)
    del alias
    assert weights.can_free(proposer, target) and weights.free(proposer, target) == (256, 0)
    assert torch.equal(target(torch.ones(8)), before)
    assert not weights.can_free(proposer, target)  # As when a kernel has packed them.


def outcome(case):
    try:
        globals()[case]()
    except Exception:
        return traceback.format_exc()
    return None


if __name__ == "__main__":
    cases = json.loads(input())
    print(json.dumps({case: outcome(case) for case in cases}))
