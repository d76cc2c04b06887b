from specrelease_sandbox.node.probes import verdicts


async def test_a_verdict_needs_its_threshold_of_results_in_a_row():
    results = ["a", "b", None, "c", "d", "e", "f", None, None]
    script = iter(results)

    async def attempt(_):
        return next(script)

    probe = {"periodSeconds": 0, "successThreshold": 2, "failureThreshold": 3}
    stream = verdicts(probe, attempt, started=0)
    assert [await anext(stream), await anext(stream)] == ["e", None]
    assert list(script) == []
