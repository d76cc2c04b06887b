"""The shim for vLLM: `--scheduler-cls` names `scheduler`, and `--worker-extension-cls` `Worker`.

Neither seam is public API, so it wraps vLLM's own objects and replaces none of their work.
"""

from specrelease_pod.shim import last_words

with last_words.blaming_the_shim():
    from specrelease_pod.shim.vllm_scheduler import scheduler
    from specrelease_pod.shim.vllm_worker import Worker

last_words.listen("vllm", "failed to start", (scheduler, Worker))
