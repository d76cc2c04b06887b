"""What must be known of an engine: its arguments, its methods, its health and its metrics."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

from specrelease_api.bundle import Bundle, Proposer, Target
from specrelease_api.pod import LEADER_VARIABLE, RANK_VARIABLE, SHIM_FAILED
from specrelease_api.wire import Json, within
from specrelease_api.words import is_in_bucket

Findings = Iterator[tuple[str, str]]
"""Each is a field of the bundle, and what is wrong with it."""
SET = "--set"
"""Takes PATH=VALUE, which `settings` reads as the flag --set.PATH."""


class Drafts(NamedTuple):
    proposed: int = 0
    accepted: int = 0


class Driver(ABC):
    version: ClassVar[str]
    """The release whose source all of this was taken from."""
    image: ClassVar[str]
    device_images: ClassVar[Mapping[str, str]] = {}
    """In its place, for a pod that asks for a resource whose name begins so."""
    command: ClassVar[tuple[str, ...]] = ()
    """Empty for the image's own entry point."""
    env: ClassVar[Mapping[str, str]] = {}
    methods: ClassVar[Mapping[str, str]]
    """The engine's own name for each of ours."""
    other_methods: ClassVar[tuple[str, ...]] = ()
    """Patterns for the rest of this version's, in lower case."""
    adapter_flag: ClassVar[str | None] = None
    """Lists the LoRA adapters, if it serves them by name."""
    adapter_routes: ClassVar[tuple[str, ...]] = ()
    """Those that load and unload one."""
    owned: ClassVar[Mapping[str, str]]
    """What decides each group of flags, which `args` may therefore not give."""
    secret: ClassVar[Mapping[str, str]] = {}
    """What takes the place of each group of flags whose value is a credential."""
    shim: ClassVar[tuple[str, ...]] = ()
    """The arguments that load our shim, if there is one for it."""
    shim_complaints: ClassVar[tuple[str, ...]] = ()
    """Patterns for its own words, where it refuses those arguments."""
    not_live: ClassVar[Mapping[str, str]] = {}
    """Why each group of flags rules out switching speculation while the engine runs."""
    group: ClassVar[Mapping[str, str]] = {}
    """The value of each group of flags by which its pods on several nodes join, if they can."""
    worker_flags: ClassVar[tuple[str, ...]] = ()
    """What all but the first of those pods add."""
    speculative: ClassVar[tuple[str, ...]]
    """The beginnings of the flags that concern speculation."""
    abbreviates: ClassVar[bool] = True
    """Whether it takes the beginning of a flag for the flag."""
    health_path: ClassVar[str] = "/health"
    metrics_path: ClassVar[str] = "/metrics"
    key_variable: ClassVar[str | None] = None
    """Holds an API key that the engine itself asks for."""
    streams_need_usage: ClassVar[bool] = True
    """Whether a stream counts its tokens only when `stream_options.include_usage` is set."""
    has_one_name: ClassVar[bool] = False
    """Whether it takes only the first model name, so that the agent answers to the rest."""
    needs_every_device: ClassVar[bool] = True
    """Whether it fails to start with fewer GPUs than its topology has."""
    reads_gguf: ClassVar[bool] = False
    reads_buckets: ClassVar[bool] = True
    pins_drafts: ClassVar[bool] = True
    """Whether it can download a proposer's model at a commit. If not, the pod fetches that."""
    padding_gap: ClassVar[int] = 0
    """How far a draft model's `vocab_size` may be from its target's."""

    @abstractmethod
    def target_arguments(self, bundle: Bundle, names: Sequence[str]) -> list[str]:
        """For serving the target alone, under these model names."""

    @abstractmethod
    def proposer_arguments(self, bundle: Bundle) -> list[str]:
        """What a pod that speculates adds, with `proposer.args`."""

    def shim_arguments(self, bundle: Bundle) -> list[str]:
        """What a pod adds whose K is switched as it runs."""
        return [*self.proposer_arguments(bundle), *self.shim]

    @abstractmethod
    def unsupported(self, bundle: Bundle) -> Findings:
        """Settings that the engine has no flag for."""

    def group_arguments(self, bundle: Bundle) -> list[str]:
        """With references that the kubelet fills in."""
        nodes = bundle.runtime.topology.nodes
        place = {"nodes": nodes, "rank": f"$({RANK_VARIABLE})", "leader": f"$({LEADER_VARIABLE})"}
        return flags({names.split()[0]: it.format(**place) for names, it in self.group.items()})

    def data_parallel(self, bundle: Bundle) -> int:
        """How many copies of the topology `args` ask one replica for."""
        return 1

    def variables(self, bundle: Bundle, *, speculative: bool) -> Mapping[str, str]:
        return self.env

    def cache_fields(self, bundle: Bundle, salt: str) -> Json | None:
        """What keeps a request from the cached prefixes of other salts. None if nothing can."""
        return {"cache_salt": salt} if salt else {}

    def why_not_live(self, bundle: Bundle) -> str | None:
        """What in the bundle rules out switching speculation while the engine runs."""
        if bundle.runtime.topology.nodes:
            return "runtime.topology.nodes puts workers where the shim does not reach"
        if bundle.runtime.topology.pp > 1:
            return "runtime.topology.pp keeps several batches of drafts under way at once"
        if bundle.speculates and bundle.proposer.method not in self.methods:
            return f"the shim is not known to work with the method {bundle.proposer.method}"
        for flag, value in settings(bundle.runtime.args or ()):
            # One rank is no parallelism.
            if flag and value != "1" and (why := self.look_up(self.not_live, flag)):
                return f"{flag} {why}"
        return None

    def blames_shim(self, last_words: str) -> str | None:
        """Why it did not start, if the shim is the cause. Its log also names the shim otherwise."""
        if found := re.search(f"{SHIM_FAILED}.*", last_words):
            return found[0]
        said = (re.search(it, last_words) for it in self.shim_complaints)
        words = next((" ".join(it[0].split()) for it in said if it), None)
        return words and f"it does not start with the shim's arguments: {words}"

    def look_up(self, groups: Mapping[str, str], flag: str) -> str | None:
        """Python's argparse takes a flag's unambiguous beginning, with or without a dotted key."""
        stem = flag if flag.startswith(self.speculative) else flag.partition(".")[0]
        may_be_short = self.abbreviates and "." not in stem
        for group, meaning in groups.items():
            for name in group.split():
                if name in (flag, stem) or (may_be_short and name.startswith(stem)):
                    return meaning
        return None

    def lossy(self, flag: str, value: str) -> bool:
        """Whether this setting accepts tokens that the target would not have made."""
        return False

    def drafts_in_metrics(self, totals: Mapping[str, float], bundle: Bundle) -> Drafts:
        """From each sample's sum over its labels."""
        return Drafts()

    def drafts_in_reply(self, reply: Json) -> Drafts:
        return Drafts()

    def tokens_in_reply(self, reply: Json) -> object:
        usage = within(reply, "usage") or within(reply, "meta_info")
        return usage.get("completion_tokens", usage.get("output_tokens"))


def depths_of(bundle: Bundle) -> tuple[int, ...]:
    """For a batch of 1, 2 and so on. The last holds from there."""
    depths: list[int] = []
    for step in sorted(bundle.controller.schedule or (), key=lambda step: step.up_to_batch):
        depths += [min(step.depth, bundle.proposer.max_depth)] * (step.up_to_batch - len(depths))
    return (*depths, 0) if depths else (bundle.proposer.max_depth,)


def commit_of(part: Target | Proposer) -> str | None:
    """The version of a model in a bucket is the user's own word, and means nothing to an engine."""
    return None if is_in_bucket(part.model) else part.revision


def flags(values: Mapping[str, object]) -> list[str]:
    """Each flag with its value, unless that is None."""
    return [w for flag, value in values.items() if value is not None for w in (flag, str(value))]


def is_flag(word: str) -> bool:
    return word.startswith("-") and word.lstrip("-")[:1].isalpha()


def settings(arguments: Sequence[str]) -> list[tuple[str, str]]:
    """Each flag, spelt with hyphens, and its value. Words before the first have the flag ''."""
    found: list[list[str]] = []
    for word in arguments:
        if is_flag(word):
            flag, *value = word.split("=", 1)
            found.append([flag.replace("_", "-"), *value])
        elif found:
            found[-1].append(word)
        else:
            found.append(["", word])
    return [_setting(flag, " ".join(values)) for flag, *values in found]


def _setting(flag: str, value: str) -> tuple[str, str]:
    path, _, assigned = value.partition("=")
    return (f"{SET}.{path.replace('_', '-')}", assigned) if flag == SET else (flag, value)
