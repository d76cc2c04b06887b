"""Runs in a pod, with the standard library alone. It streams for ever, with a line for each."""

import hashlib
import json
import sys
import threading
import time
from urllib.request import Request, urlopen


def stream(url: str, model: str, tokens: int) -> dict[str, object]:
    body = {"model": model, "prompt": "abcd" * 4, "max_tokens": tokens, "temperature": 0}
    body |= {"stream": True, "ignore_eos": True, "stream_options": {"include_usage": True}}
    request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urlopen(request, timeout=900) as reply:
        lines = (line[6:].strip() for line in reply if line.startswith(b"data: "))
        first, opened = next(lines), time.time()
        *events, done = first, *lines
    chunks = [json.loads(it) for it in events]
    text = "".join(choice["text"] for it in chunks for choice in it["choices"])
    is_whole = done == b"[DONE]" and chunks[-1]["usage"]["completion_tokens"] == tokens
    digest = hashlib.sha256(text.encode()).hexdigest()
    return {"opened": opened, "ended": time.time(), "whole": is_whole, "text": digest}


def keep_asking(url: str, model: str, tokens: str) -> None:
    while True:
        try:
            result = stream(url, model, int(tokens))
        except Exception as error:
            result = {"whole": False, "error": repr(error)}
            time.sleep(1)
        sys.stdout.write(json.dumps(result) + "\n")


if __name__ == "__main__":
    for _ in range(2):
        threading.Thread(target=keep_asking, args=sys.argv[1:]).start()
