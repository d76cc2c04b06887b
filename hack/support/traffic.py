"""Streaming clients that ask for a text back, which is where n-grams win."""

import random
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import openai
from openai.types import Completion

NOTES = (
    "The night shift found that the east pump had stopped at a quarter past two. They closed the "
    "inlet valve, drained the filter housing, and replaced a cracked seal before the morning.",
    "Please bring the signed lease, two recent bills and a photograph to the office on Friday. "
    "The keys will be ready at noon, and the meter will be read on the same afternoon.",
    "Warm the milk until it steams, stir in the oats and a pinch of salt, and leave the pan on a "
    "low flame for six minutes. Serve it with sliced pears and a spoonful of honey.",
    "The ferry leaves the north pier at seven, calls at both islands, and returns by dusk. In "
    "rough weather the second stop is dropped, and tickets stay valid for the next day.",
    "To reset the router, hold the small button on the back for ten seconds. Wait until the amber "
    "light turns green, then join the network whose name is printed on the label.",
    "The library will close early on Monday so that the roof can be inspected. Books that fall "
    "due on that day may be returned on Tuesday, and no fine will be charged.",
)
_CLIENT = openai.OpenAI(
    api_key="none",
    timeout=300,
    max_retries=0,  # A retry would hide a dropped request.
    # Each request has a connection of its own, so that the proxy deals it to any pod.
    default_headers={"Connection": "close"},
    http_client=openai.DefaultHttpxClient(trust_env=False),
)
_FLOWING_CHARACTERS = 200


@dataclass(frozen=True)
class Ask:
    """A seeded request: its answer must be the same whoever serves it, at any depth."""

    note: int
    max_tokens: int
    temperature: float = 0.5

    @property
    def body(self) -> dict[str, object]:
        note = NOTES[self.note]
        return {
            "prompt": f"Note: {note}\nCopy 1: {note}\nCopy 2:",
            "max_tokens": self.max_tokens,
            "temperature": self.temperature,
            "seed": self.note,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }

    def send(self, url: str, model: str) -> openai.Stream[Completion]:
        # Its own method for this route is deprecated.
        return _CLIENT.post(
            f"{url}/v1/completions",
            cast_to=Completion,
            body=self.body | {"model": model},
            stream=True,
            stream_cls=openai.Stream[Completion],
        )


@dataclass
class Stream:
    ask: Ask
    text: str = ""
    served_by: str | None = None
    """A release ID."""
    accepted: int = 0
    rejected: int = 0
    error: str | None = None
    ended_at: float | None = None
    flowing: threading.Event = field(default_factory=threading.Event)

    def run(self, url: str, model: str) -> Self:
        try:
            with self.ask.send(url, model) as chunks:
                self._read(chunks)
        except openai.APIStatusError as error:
            self.error = f"HTTP {error.status_code}"
        except Exception as error:  # Within a stream, the client passes on its HTTP library's.
            self.error = repr(error.__cause__ or error)
        finally:
            self.ended_at = time.time()
            self.flowing.set()
        return self

    def _read(self, chunks: Iterable[Completion]) -> None:
        usage = None
        for chunk in chunks:
            self.served_by, usage = chunk.system_fingerprint, chunk.usage
            self.text += "".join(choice.text for choice in chunk.choices)
            if len(self.text) >= _FLOWING_CHARACTERS:
                self.flowing.set()
        if usage is None:  # It comes last, and the client does not say whether [DONE] did.
            self.error = "the stream was cut short"
        elif speculation := usage.model_dump().get("speculation"):  # Only our own runtime's.
            self.accepted, self.rejected = speculation["accepted"], speculation["rejected"]


class Traffic:
    """Closed-loop clients. Every stream is kept, to be compared with a run at K=0."""

    def __init__(self, url: str, model: str, temperature: float = 0.5, tokens: int = 96) -> None:
        self.url = url
        self._temperature, self._tokens = temperature, tokens
        self.model = model
        self.streams: list[Stream] = []
        self._threads: list[threading.Thread] = []
        self._stopping = threading.Event()

    def start_clients(self, count: int) -> None:
        self._stopping.clear()
        for seed in range(count):
            self._spawn(threading.Thread(target=self._keep_asking, args=(seed,), daemon=True))

    def open_streams(self, count: int, max_tokens: int) -> list[Stream]:
        """Returns once each is well under way."""
        streams = [Stream(Ask(note, max_tokens, self._temperature)) for note in range(count)]
        self.streams += streams
        for stream in streams:
            self._spawn(
                threading.Thread(target=stream.run, args=(self.url, self.model), daemon=True)
            )
        for stream in streams:
            stream.flowing.wait()
        return streams

    def ask(self, ask: Ask) -> Stream:
        """One request that is not kept."""
        return Stream(ask).run(self.url, self.model)

    def finish(self) -> None:
        self._stopping.set()
        while self._threads:
            self._threads.pop().join()

    def _spawn(self, thread: threading.Thread) -> None:
        self._threads.append(thread)
        thread.start()

    def _keep_asking(self, seed: int) -> None:
        choose = random.Random(seed)
        while not self._stopping.is_set():
            note = choose.randrange(len(NOTES))
            stream = self.ask(Ask(note, self._tokens, self._temperature))
            self.streams.append(stream)
            if stream.error:
                self._stopping.wait(1)
