from specrelease_pod.agent.replies import with_usage


def test_asking_for_usage_keeps_the_clients_other_stream_options():
    options = {"include_obfuscation": False, "continuous_usage_stats": True}
    changed = with_usage({"stream": True, "stream_options": options})
    assert changed["stream_options"] == {"include_obfuscation": False, "include_usage": True}
