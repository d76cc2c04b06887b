import json

import pytest

from specrelease_api.engines import DRIVERS
from specrelease_pod.agent.replies import Reply, with_usage


def test_asking_for_usage_keeps_the_clients_other_stream_options():
    options = {"include_obfuscation": False, "continuous_usage_stats": True}
    changed = with_usage({"stream": True, "stream_options": options})
    assert changed["stream_options"] == {"include_obfuscation": False, "include_usage": True}


def named(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind} | fields)}\n\n".encode()


def native(reason):
    event = {"meta_info": {"completion_tokens": 5, "finish_reason": reason}}
    return f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n".encode()


USED = {"usage": {"output_tokens": 5}, "error": None}


@pytest.mark.parametrize(
    ("last", "outcome"),
    [
        (named("response.completed", response=USED), "served"),
        (named("response.incomplete", response=USED), "served"),
        (named("response.completed", response=USED | {"status": "cancelled"}), "failed"),
        (named("response.failed", response=USED | {"error": {"code": "server_error"}}), "failed"),
        (named("message_delta", **USED) + named("message_stop"), "served"),
        (named("message_delta", **USED), "failed"),
        (native({"type": "length"}), "served"),
        (native({"type": "abort"}), "failed"),
        (native({"type": "abort", "status_code": 400}), "refused"),
    ],
)
def test_a_stream_of_any_route_begins_at_its_first_output_and_ends_as_it_says(last, outcome):
    reply = Reply(DRIVERS["sglang"], arrived=0)
    reply.pass_on(named("response.created", response={"usage": None, "error": None}), now=1)
    reply.pass_on(named("response.output_text.delta", delta='"error": '), now=2)
    assert reply.pass_on(last, now=3) == last
    reply.end_stream()
    assert (reply.first_token, reply.tokens, reply.ending.outcome) == (2, 5, outcome)


def test_a_list_of_replies_counts_all_their_tokens():
    reply = Reply(DRIVERS["sglang"], arrived=0)
    reply.read(json.dumps([{"meta_info": {"completion_tokens": it}} for it in (2, 3)]).encode())
    assert reply.tokens == 5
