"""Every cache here is one that the real hub client wrote."""

import json

import huggingface_hub as client
import pytest

from hack.support.tiny import write_checkpoint, write_head
from specrelease_api.bundle import Bundle
from specrelease_api.compatibility import Facts, check
from specrelease_api.engines import driver_of
from specrelease_pod.sealing.convert import write_gguf
from specrelease_pod.sealing.sources import SourceError, fetch_draft, fetch_target
from specrelease_pod.sealing.stock import fetch_verified
from specrelease_sandbox import fetcher
from tests.pod.sealing.kernels import seal
from tests.pod.sealing.loopback_hub import NAME, serving_a_hub, xet_hash


@pytest.fixture
def hub(tmp_path):
    with serving_a_hub(tmp_path / "cache") as hub:
        yield hub


@pytest.fixture
def go_offline(hub):
    return lambda: hub.configure(HF_HUB_OFFLINE=True)


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "model")


def bundle(model=NAME, engine="specrelease", proposer=None, **target):
    return Bundle.model_validate(
        {
            "target": {"model": str(model)} | target,
            "proposer": proposer or {"method": "draft", "model": str(model)} | target,
            "runtime": {"engine": engine},
        }
    )


def digests(sealed):
    target, proposer = sealed.target, sealed.proposer
    return target.checkpoint, target.config, target.tokenizer, proposer.artifact


def as_a_pod(sealed):
    if sealed.runtime.is_stock:
        return fetch_verified(sealed, sealed.target), fetch_verified(sealed, sealed.proposer)
    return fetch_target(sealed), fetch_draft(sealed)


def in_shards(folder):
    (folder / "model.safetensors").unlink()
    write_checkpoint(folder, shards=2)


def as_bin(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


def with_a_second_copy(folder):
    (folder / "consolidated.safetensors").write_bytes(b"the same weights, under other names")


def as_gguf(folder):
    write_gguf(folder, folder / "tiny.gguf", "float32")
    return {"file": "tiny.gguf"}


@pytest.mark.parametrize("xet", [True, False])
@pytest.mark.parametrize(
    ("engine", "shape"),
    [
        ("specrelease", lambda _: None),
        ("specrelease", in_shards),
        ("vllm", as_bin),
        ("sglang", with_a_second_copy),
        ("llama.cpp", as_gguf),
    ],
)
def test_a_cold_cache_a_warm_one_and_a_folder_seal_alike_and_pods_agree(
    hub, folder, go_offline, engine, shape, xet
):
    hub.configure(HF_HUB_DISABLE_XET=not xet)
    named = shape(folder) or {}
    commit, wanted = hub.publish(folder), bundle(NAME, engine, **named)
    cold = seal(wanted).bundle
    assert cold.target.revision == commit
    assert all(name.endswith((".json", ".jinja")) for name in hub.sent)

    client.snapshot_download(NAME)
    assert seal(wanted).bundle == cold
    snapshot, _ = as_a_pod(cold)
    largest = max(snapshot.iterdir(), key=lambda path: path.stat().st_size)
    assert (largest.resolve().name == xet_hash(largest.read_bytes())) == xet
    for local in (folder, snapshot):
        assert digests(seal(bundle(local, engine, **named)).bundle) == digests(cold)

    go_offline()
    assert seal(wanted).bundle == cold
    assert as_a_pod(cold) == (snapshot, snapshot)


@pytest.mark.parametrize("engine", ["specrelease", "llama.cpp"])
def test_a_damaged_cache_is_not_sealed_and_pods_refuse_it(hub, folder, engine):
    hub.publish(folder)
    sealed = seal(bundle(engine=engine)).bundle
    (as_a_pod(sealed)[0] / "model.safetensors").resolve().chmod(0o644)
    (as_a_pod(sealed)[0] / "model.safetensors").write_bytes(b"damaged")
    assert seal(bundle(engine=engine)).bundle == sealed
    with pytest.raises(SourceError, match=r"weights \w{10}, sealed as \w{10}.*specrelease retry"):
        as_a_pod(sealed)


@pytest.mark.parametrize("engine", ["specrelease", "llama.cpp"])
@pytest.mark.parametrize(("status", "words"), [(429, "429"), (503, "503"), (401, "token|401")])
def test_a_hub_that_fails_seals_nothing_stale_and_keeps_no_pod_from_starting(
    hub, folder, go_offline, engine, status, words
):
    hub.publish(folder)
    client.snapshot_download(NAME)
    stale = seal(bundle(engine=engine)).bundle
    hub.publish(write_checkpoint(folder, seed=1))
    hub.failure = status
    with pytest.raises(SourceError, match=words):
        seal(bundle(engine=engine))
    assert as_a_pod(stale)[0].name == stale.target.revision
    go_offline()
    assert seal(bundle(engine=engine)).bundle == stale


def test_a_branch_that_has_moved_is_followed_past_the_cache(hub, folder):
    hub.publish(folder)
    client.snapshot_download(NAME)
    moved = hub.publish(write_checkpoint(folder, seed=1))
    sealed = seal(bundle()).bundle
    assert (sealed.target.revision, digests(sealed)) == (
        moved,
        digests(seal(bundle(folder)).bundle),
    )


def test_the_sandbox_brings_a_stale_cache_up_to_date_for_its_offline_pods(hub, folder, go_offline):
    hub.publish(folder)
    client.snapshot_download(NAME)
    moved = hub.publish(write_checkpoint(folder, seed=1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fetcher, "model_info", client.HfApi().model_info)
        fetcher.fetch(NAME, None)
    go_offline()
    assert seal(bundle()).bundle.target.revision == moved


def test_weights_that_an_offline_cache_lacks_are_named(hub, folder, go_offline):
    hub.publish(folder)
    seal(bundle())
    go_offline()
    with pytest.raises(SourceError, match=r"no model\.safetensors in the cache"):
        seal(bundle())


def test_a_head_in_the_targets_repository_is_fetched_at_the_sealed_commit(hub, folder):
    commit = hub.publish(folder)
    sealed = seal(bundle(engine="vllm", proposer={"method": "mtp"})).bundle
    assert json.loads(driver_of(sealed).proposer_arguments(sealed)[1])["revision"] == commit
    assert seal(sealed).bundle == sealed
    moved = sealed.replace(target=sealed.target.replace(revision="other"))
    assert [fault.field for fault in check(moved, Facts())] == ["proposer.revision"]


def test_a_sealed_file_gains_no_pin_that_would_part_it_from_its_receipt(hub, folder):
    hub.publish(folder)
    document = seal(bundle(engine="vllm", proposer={"method": "mtp"})).bundle.to_json()
    del document["proposer"]["revision"]
    file = Bundle.model_validate(document | {"evidence": {"receipt": "sha256:" + "0" * 64}})
    assert seal(file).bundle == file


@pytest.mark.parametrize("layouts", [["pickled"], ["original"], ["pickled", "original"]])
def test_a_pod_fetches_the_file_of_a_head_that_was_sealed(hub, tmp_path, layouts):
    target = write_checkpoint(tmp_path / "target", num_hidden_layers=8)
    for layout in layouts:
        head = write_head(tmp_path / "head", target, layout)
    hub.publish(head)
    sealed = [
        seal(bundle(target, proposer={"method": "eagle3", "model": str(model)})).bundle
        for model in (NAME, head)
    ]
    assert sealed[0].proposer.artifact == sealed[1].proposer.artifact
    weights = {path.name for path in fetch_draft(sealed[0]).iterdir()} - {"config.json"}
    assert weights == {"pytorch_model.bin" if layouts == ["pickled"] else "model.safetensors"}
