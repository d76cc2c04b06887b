from tests.runtime.engines import make_engine


def test_the_default_cache_holds_what_is_needed_and_a_small_model_takes_little(target_model):
    limits = make_engine(target_model, depth=4, kv_tokens=None).target.limits
    assert limits.kv_tokens_needed <= limits.kv_tokens <= 3 * limits.max_batch * limits.max_context
