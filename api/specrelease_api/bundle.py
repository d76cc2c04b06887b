"""The bundle: everything that decides which tokens a pod produces, and how.

A field added here must default to None, or it would change the ID of bundles that exist.
"""

import hashlib
from enum import StrEnum
from typing import Annotated, Any, Literal, Self

import rfc8785
from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from specrelease_api.adapters import Adapters
from specrelease_api.pins import Evidence, Rollback
from specrelease_api.wire import Digest, Input, Json, Rule, RuledInput
from specrelease_api.words import Arguments, GgufFile, ImageName, ModelName, Variable, Word

MAX_DEPTH = 16
RNG_CONTRACT = "per_request_counter_v1"
SAMPLER_FEATURES = (
    "logit_bias",
    "logprobs",
    "min_p",
    "min_tokens",
    "penalties",
    "stop",
    "temperature",
    "top_k",
    "top_p",
)


class Method(StrEnum):
    """Those that have one name on every engine. Any other goes by the engine's own."""

    NONE = "none"
    NGRAM = "ngram"
    DRAFT = "draft"
    EAGLE = "eagle"
    EAGLE3 = "eagle3"
    MTP = "mtp"


MethodName = Annotated[
    str,
    Field(pattern=r"^[a-z][a-z0-9_-]*$", max_length=64),
    AfterValidator(lambda name: next((it for it in Method if it == name), name)),
]


class Policy(StrEnum):
    TARGET_ONLY = "target_only"
    FIXED_K = "fixed_k"
    BATCH_SCHEDULE = "batch_schedule"
    ADAPTIVE = "adaptive"


class Promise(StrEnum):
    TOKEN_EQUALITY = "TokenEquality"
    DISTRIBUTION = "Distribution"
    BOUNDED_NUMERICAL = "BoundedNumerical"


class Target(Input):
    """The model whose output clients receive."""

    model: ModelName
    """A Hugging Face repository, the absolute path of a folder in the pod, or an `s3://`, `gs://`
    or `az://` address that a stock engine loads. An address needs `revision`, and its objects must
    not change, or so does what a rollback serves."""
    revision: Word | None = None
    """A branch, tag or commit of the repository. Sealing pins it to a commit. For an address,
    your own version or digest of what is there."""
    unchecked: bool | None = None
    """Sealing sets it for an address, whose files it has not read."""
    file: GgufFile | None = None
    """For llama.cpp, the GGUF file within `model`, which may instead be that file's own path. A
    checkpoint is converted as each pod starts, to `dtype` or else float16."""
    checkpoint: Digest | None = None
    """Pins the weights."""
    config: Digest | None = None
    """Pins config.json and generation_config.json."""
    tokenizer: Digest | None = None
    """Pins the tokenizer's files, with the chat template."""
    dtype: Literal["bfloat16", "float16", "float32"] | None = None
    """The precision at which weights are held. Unset, the runtime chooses for the device."""
    quantization: Literal["none", "q8_0"] = "none"
    """`q8_0` rounds a checkpoint that is converted for llama.cpp. A stock engine also reads weights
    that are quantized already, which the built-in engine does not."""


class Coordination(StrEnum):
    AUTO = "auto"
    ORDINARY = "ordinary"
    PARALLEL = "parallel"


class Remote(Input):
    """How targets work with a remote drafter."""

    coordination: Coordination = Coordination.AUTO
    """`ordinary` waits for each round's drafts. `parallel` has them made while the last ones are
    verified, and goes without if those turn out wrong. `auto` takes whichever measures faster."""
    deadline_seconds: float = Field(0.25, ge=0.001, le=10)
    """The longest that a round waits for the drafter before it runs at K=0."""
    kv_cache_tokens: int | None = Field(None, ge=16, le=1 << 30)
    """The size of each drafter's KV cache, which its targets share. Unset, as for one target. When
    it is full, the requests drafted for longest ago run at K=0 until they are read again."""


class Proposer(RuledInput):
    """What guesses the target's next tokens."""

    rules = (
        Rule(
            "method draft needs a model",
            "self.method != 'draft' || has(self.model)",
            lambda it: it.method != "draft" or it.model,
        ),
        Rule(
            "only method draft takes a model, or EAGLE or MTP on a stock engine",
            "!(self.method in ['none', 'ngram']) || !has(self.model)",
            lambda it: it.method not in ("none", "ngram") or not it.model,
        ),
        Rule(
            "only method draft takes a quantization",
            "self.method == 'draft' || !has(self.quantization)",
            lambda it: it.method == "draft" or not it.quantization,
        ),
        Rule(
            "method none has no minConfidence",
            "self.method != 'none' || !has(self.minConfidence)",
            lambda it: it.method != "none" or it.min_confidence is None,
        ),
        Rule(
            "only method draft can be remote",
            "self.method == 'draft' || !has(self.placement) || self.placement != 'remote'",
            lambda it: it.method == "draft" or it.placement != "remote",
        ),
        Rule(
            "only placement remote takes remote",
            "!has(self.remote) || (has(self.placement) && self.placement == 'remote')",
            lambda it: it.remote is None or it.placement == "remote",
        ),
    )

    method: MethodName
    """`ngram` copies from the prompt and output, `draft` runs a smaller model, and `eagle3` a head
    on the target's hidden states. A stock engine also takes `eagle`, `mtp` and any other of its
    methods by name in lower case, such as `suffix`. One that the default image lacks is refused,
    unless you set `runtime.image` or `runtime.command`. `none` never speculates."""
    model: ModelName | None = None
    """The draft model or head, named as `target.model` is."""
    unchecked: bool | None = None
    """Sealing sets it for an address, whose files it has not read."""
    revision: Word | None = None
    """A branch, tag or commit of the draft's repository. Sealing pins it to a commit, which for
    an `mtp` head with no `model` is the target's."""
    file: GgufFile | None = None
    """For llama.cpp, the draft's GGUF file within `model`."""
    args: Arguments | None = None
    """More of a stock engine's arguments, for the pods that speculate. It takes only flags of
    speculation, so that the baseline differs in nothing else."""
    max_depth: int = Field(5, ge=1, le=MAX_DEPTH)
    """The highest K: draft tokens for one request in one round, as vLLM's
    `num_speculative_tokens`."""
    min_confidence: float | None = Field(None, ge=0, le=1)
    """A proposal ends early once the proposer thinks it less likely than this to be right so far.
    Unset, proposals are as long as the controller asks. A draft model goes by its drafts' joint
    probability, and `ngram` takes a match of n tokens to go on with a chance of n / (n + 2). Of the
    stock engines, only llama.cpp takes it."""
    quantization: Literal["int8"] | None = None
    """Rounds the draft model's weights as it loads, which cuts their memory and the time to read
    them. It changes what is proposed, never what is output. Built-in engine only."""
    placement: Literal["colocated", "remote"] = "colocated"
    """`remote` runs the draft model as a Deployment of its own, which the serving pods share. For
    the method `draft` on the built-in engine."""
    remote: Remote | None = None
    prefill: Literal["always", "eligible", "lazy"] | None = None
    """When a draft model reads a prompt: for every request, only for those that arrive while
    speculation is on, or on a request's first speculative round. Unset means `lazy`, but an
    `eagle3` head then also reads prompts while the depth is not 0."""
    artifact: Digest | None = None
    """Pins the draft's weights and configuration."""
    vocabulary: Digest | None = None
    """Pins the mapping from tokens to IDs that proposals are made in."""

    @property
    def is_in_target(self) -> bool:
        """Whether it is a head that comes with the target's own files."""
        return self.model is None and (self.method.endswith("mtp") or self.method == "dspark")


class Verifier(Input):
    """How proposals are accepted, and what that guarantees."""

    algorithm: Literal["coupled", "rejection", "engine"] = "coupled"
    """`coupled` accepts a proposal that equals the target's own sample. `rejection` is
    rejection sampling, which keeps only the distribution. `engine` is a stock engine's own."""
    promise: Promise = Promise.TOKEN_EQUALITY
    """How closely output with speculation matches output without it."""
    sampler_features: tuple[Word, ...] = Field(SAMPLER_FEATURES, max_length=32)
    """A request that uses any other sampler feature runs without speculation."""
    rng_contract: Word = RNG_CONTRACT
    """How a request's seed becomes its noise."""
    audit_percent: float | None = Field(None, ge=0, le=100)
    """The share of finished speculative requests that the target alone scores again.
    Unset means 1."""


class Topology(Input):
    """How one replica is split across devices."""

    tp: int = Field(1, ge=1)
    """Tensor-parallel degree."""
    pp: int = Field(1, ge=1)
    """Pipeline-parallel degree."""
    ep: int = Field(1, ge=1)
    """Expert-parallel degree. On vLLM, `tp` times the data-parallel size in `args`, or 1."""
    nodes: int | None = Field(None, ge=2, le=256)
    """The pods that those devices are spread over, as a group of a LeaderWorkerSet. Unset, one."""


class WantedControl(StrEnum):
    AUTO = "auto"
    LIVE = "live"
    RESTART = "restart"


class Runtime(Input):
    """The server that runs the models."""

    engine: Literal["specrelease", "vllm", "sglang", "llama.cpp", "tensorrt-llm"] = "specrelease"
    """The serving engine; `specrelease` is the built-in one. On a stock one, the verifier is its
    own and promises Distribution, and the policy defaults to `fixed_k`."""
    image: ImageName | None = None
    """The container image. Unset, the chart's default or the stock engine's. Sealing pins it to
    a digest."""
    agent_image: ImageName | None = None
    """The image of the agent beside a stock engine. Unset, the chart's default. Sealing pins it
    to a digest."""
    image_generation: int | None = Field(None, ge=2, le=1000)
    """Which commands and links the specrelease image has. The image itself writes it when it seals,
    and one of the first generation writes nothing. Remove it if you change the image."""
    command: Arguments | None = None
    """What starts a stock engine. Unset, its usual command. Empty, the image's entry point. The
    engine's arguments follow it, so a script must pass them all on and stay in the foreground, as
    in `[sh, -c, '. /opt/env && exec vllm serve "$@"', sh]`. Credentials and flags of speculation
    are refused here, but what a script file adds cannot be seen."""
    worker_command: Arguments | None = None
    """With `topology.nodes`, all that a group's workers run, such as Ray. Unset, they run the
    engine as the leader does, and all join by the engine's own flags."""
    args: Arguments | None = None
    """More of a stock engine's arguments, for all of its pods. Flags of speculation, credentials
    and flags that the bundle decides are refused. The rest pass unread, so a typo shows as a pod
    that fails."""
    expand: tuple[Variable, ...] | None = Field(None, max_length=32)
    """The variables of `template` that `command` and `args` may use, as `$(NAME)`. Their values are
    not sealed. Any other `$(NAME)` is plain text."""
    control: WantedControl | None = None
    """How a stock engine's speculation is switched. `auto` does it in each running pod where
    certification shows that to be safe, and otherwise by replacing pods, as `restart` always does.
    `live` never falls back, and trusts a version that the shim does not know. Sealing writes `auto`
    for an engine that has a shim. A seal without it is `restart`."""
    kernel_build: Digest | None = None
    """Pins the image's kernels."""
    hardware: Word | None = None
    """Pins the hardware class, such as `cuda-nvidia-h100-80gb-hbm3`."""
    topology: Topology = Topology()
    max_batch: int | None = Field(None, ge=1, le=1024)
    """The most requests that decode together."""
    max_context: int | None = Field(None, ge=16, le=1 << 22)
    """The most tokens in one request, prompt and output. Unset, the model's own limit."""
    kv_cache_tokens: int | None = Field(None, ge=16, le=1 << 30)
    """The size of the KV cache. Unset, the runtime sizes it for the device."""
    graph_buckets: tuple[Annotated[int, Field(ge=1, le=1024)], ...] | None = Field(
        None, min_length=1, max_length=32
    )
    """On a GPU, the counts of rows for which a CUDA graph is captured. A round has a row for each
    request and each draft, and takes the smallest graph that holds it. Unset means 1, 8, 16, 32,
    64, 128, 192 and 256. The target and the draft model each capture all as they load, at 4 bytes
    for every row and token of the vocabulary. A larger round runs with no graph."""

    @property
    def is_stock(self) -> bool:
        return self.engine != "specrelease"

    @property
    def is_first_generation(self) -> bool:
        """Of a seal. Its pods keep their old template, and are directed in plain text."""
        return self.image_generation is None


class ScheduleStep(Input):
    """The depth for a range of batch sizes."""

    up_to_batch: int = Field(ge=1, le=1024)
    """The largest batch in the range, which starts above the next smaller step's."""
    depth: int = Field(ge=0, le=MAX_DEPTH)
    """`proposer.maxDepth` caps it."""


class Controller(RuledInput):
    """What chooses the depth of each round."""

    rules = (
        Rule(
            "policy batch_schedule needs a schedule, and no other takes one",
            "(has(self.policy) && self.policy == 'batch_schedule') == has(self.schedule)",
            lambda it: (it.policy == "batch_schedule") == (it.schedule is not None),
        ),
    )

    policy: Policy = Policy.ADAPTIVE
    """`adaptive` takes the depth that measures best, 0 included. `fixed_k` always takes
    `proposer.maxDepth`. `batch_schedule` follows `schedule`. `target_only` never speculates.
    `adaptive` needs the built-in engine. `batch_schedule` also runs on a vLLM that can be switched
    live."""
    schedule: tuple[ScheduleStep, ...] | None = Field(None, min_length=1, max_length=32)
    """For `batch_schedule`. A batch beyond the largest step runs at K=0. The built-in engine lowers
    K at once, and raises it after 32 rounds."""
    profile: Digest | None = None
    """Pins the profile, which must already be among the release's receipts."""

    @model_validator(mode="after")
    def _steps_differ(self) -> Self:
        if len({step.up_to_batch for step in self.schedule or ()}) < len(self.schedule or ()):
            raise ValueError("two steps of the schedule have the same upToBatch")
        return self


STOCK_VERIFIER = Verifier(
    algorithm="engine", promise=Promise.DISTRIBUTION, sampler_features=(), rng_contract="engine"
)
STOCK_CONTROLLER = Controller(policy=Policy.FIXED_K)


class Bundle(Input):
    """What to serve. Any edit here makes a new revision, which starts from the first stage."""

    target: Target
    proposer: Proposer
    adapters: Adapters | None = None
    runtime: Runtime = Runtime()
    verifier: Verifier = Field(Verifier(), validate_default=True)
    controller: Controller = Field(Controller(), validate_default=True)
    evidence: Evidence | None = None
    rollback: Rollback | None = None
    parent_release_id: Digest | None = None
    """The release that this bundle was derived from."""

    @field_validator("verifier", "controller")
    @classmethod
    def _with_the_engines_defaults(cls, part: Input, info: ValidationInfo) -> Input:
        if "runtime" not in info.data or not info.data["runtime"].is_stock:
            return part
        defaults = STOCK_VERIFIER if isinstance(part, Verifier) else STOCK_CONTROLLER
        return defaults.replace(**{name: getattr(part, name) for name in part.model_fields_set})

    @property
    def is_sealed_file(self) -> bool:
        """Whether `specrelease seal` wrote it. Any further pin would part it from its receipt."""
        is_pinned = self.target.checkpoint or self.target.unchecked
        return bool(self.evidence and self.evidence.receipt and is_pinned)

    @property
    def has_shim(self) -> bool:
        """Of a seal: whether its stock engine is to be switched as it runs, if that is proven."""
        return self.speculates and self.runtime.control in (WantedControl.AUTO, WantedControl.LIVE)

    @property
    def drafts_remotely(self) -> bool:
        return self.speculates and self.proposer.placement == "remote"

    @property
    def resumes_at_once(self) -> bool:
        """Under the shim, a model proposer drafts badly for a request that ran on without it."""
        return not self.runtime.is_stock or self.proposer.method is Method.NGRAM

    @property
    def speculates(self) -> bool:
        return (
            self.proposer.method is not Method.NONE
            and self.controller.policy is not Policy.TARGET_ONLY
        )


def digest_of(document: Any) -> str:
    """The SHA-256 of a document's canonical JSON (RFC 8785)."""
    return "sha256:" + hashlib.sha256(rfc8785.dumps(document)).hexdigest()


def abbreviate(digest: str) -> str:
    return digest.removeprefix("sha256:")[:10]


def release_id(sealed: Bundle) -> str:
    return digest_of(sealed.to_json())


def revision_name(bundle_as_written: Json) -> str:
    return abbreviate(digest_of(bundle_as_written))
