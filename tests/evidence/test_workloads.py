import bz2
import gzip
import json
import subprocess
import sys
import tracemalloc

import pytest

from specrelease_evidence import records
from specrelease_evidence.built_in import BUILT_IN
from specrelease_evidence.evaluation.design import Design
from specrelease_evidence.evaluation.schedule import Schedule
from specrelease_evidence.records import UnreadableData
from specrelease_evidence.workloads import read_workload


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.fixture
def read(tmp_path):
    def read(*rows):
        raw = rows[0] if isinstance(rows[0], bytes) else "\n".join(map(json.dumps, rows)).encode()
        (tmp_path / "workload").write_bytes(raw)
        return read_workload(tmp_path / "workload")

    return read


@pytest.mark.parametrize(
    ("record", "contents"),
    [
        ({"prompt": "Once"}, ["Once"]),
        ({"prompt": ["Once", "Twice"]}, ["Once", "Twice"]),
        ("Why?", [(user("Why?"),)]),
        ({"instruction": "Sum", "input": "1 2"}, [(user("Sum\n\n1 2"),)]),
        ({"turns": ["A", "B"]}, [(user("A"),), (user("A\n\nB"),)]),
        ({"custom_id": "1", "body": {"messages": [user("A")]}}, [(user("A"),)]),
        ({"messages": [user("A"), assistant("B")]}, [(user("A"),)]),
        (
            {"messages": [user("A"), assistant("B"), user("C")]},
            [(user("A"), assistant("B"), user("C"))],
        ),
        (
            {
                "conversations": [
                    {"from": ("gpt", "human")[n % 2], "value": str(n)} for n in range(5)
                ]
            },
            [(user("1"),), (user("1"), assistant("2"), user("3"))],
        ),
    ],
)
def test_each_format_gives_the_requests_that_it_stands_for(read, record, contents):
    assert [prompt.content for prompt in read(record)] == contents


ROWS = [{"prompt": "café\u2028crème", "category": "food"}, {"prompt": "tea", "max_tokens": 8}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.mark.parametrize(
    "raw",
    [
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.replace("\n", "\r\n\r\n").encode(),
        LINES.replace("\n", "\r").encode(),
        LINES.replace("8", '"8"').encode(),
        LINES.replace("8", "8.0").encode(),
        b"# exported\n" + LINES.encode() + b"\x1a",
        gzip.compress(LINES.encode(), mtime=0),
        bz2.compress(LINES.encode(), compresslevel=1),
        bz2.compress(LINES.encode(), compresslevel=9),
        json.dumps(ROWS, indent=2).encode(),
        json.dumps({"data": ROWS}).encode(),
        "\n".join(json.dumps(row, indent="\t") for row in ROWS).encode(),
    ],
    ids=range(13),
)
def test_a_file_reads_the_same_however_it_was_saved(read, raw):
    assert [(it.content, it.segment, it.options) for it in read(raw)] == [
        ("café\u2028crème", "food", {}),
        ("tea", "unlabelled", {"max_tokens": 8}),
    ]


def test_the_requests_of_one_conversation_share_its_name(read):
    def part(name, text):
        return {"id": name, "conversations": [{"from": "human", "value": text}]}

    names = [
        prompt.conversation
        for prompt in read(
            {"messages": [user("A")]},
            {"messages": [user("A"), assistant("B"), user("C")]},
            {"prompt": "D", "metadata": {"session_id": 0}},
            {"prompt": "E", "session_id": "0"},
            part("Xk29bQa_0", "F"),
            part("Xk29bQa_14", "G"),
            part("example_1", "H"),
            part("example_2", "I"),
        )
    ]
    assert [names.index(name) for name in names] == [0, 0, 2, 2, 4, 4, 6, 7]


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b"", "no prompts"),
        (b'{"prompt": "a"}\n\n{"prompt": "secret', "line 3 is not JSON"),
        (b'{"prompt": "a"}\n{"secret": "a"}', "line 2: it has no prompt"),
        (b'[{"prompt": "a"}, {"prompt": [1, 2]}]', "record 2: prompt must be text"),
        (b'{"prompt": "a", "max_tokens": "secret"}', "max_tokens must be a whole number"),
        (b'{"messages": [{"content": "secret"}]}', "needs a role"),
        (b'{"conversations": [{"from": "secret", "value": "a"}]}', "needs a role"),
        (b'{"prompt": "secr\xe9t"}', "line 1 is not UTF-8"),
        (b"[" * 100_000, "nests too deeply"),
        (b"PAR1", "Parquet"),
        (b'{"prompt": "a"}\n{"prompt": "secret", "prompt": "b"}', "line 2, prompt is given twice"),
        (b'{"prompt": "secret", "Prompt": "b"}', "line 1: prompt is given twice"),
        (b'{"url": "/v1/embeddings", "body": {"input": "secret"}}', "line 1: its url"),
        (gzip.compress(LINES.encode())[:-9], "cut short"),
    ],
    ids=range(14),
)
def test_a_fault_is_named_with_its_place_and_without_the_text(read, raw, cause):
    with pytest.raises(UnreadableData, match=cause) as caught:
        read(raw)
    assert "secr" not in str(caught.value)


def test_every_field_is_used_or_named_as_ignored(read, caplog):
    asked = {"question": "Q", "context": "C", "system": "S", "max_new_tokens": "9"}
    first, second, third = read(
        asked | {"id": 1, "ignore_eos": "TRUE", "temperature": ""},
        {"prompt": "P", "system": "S", "max_tokens": 3, "max_new_tokens": 4, "a secret": 1},
        {"body": {"messages": [user("A") | {"audio": "x"}], "extra_body": {"top_k": 5, "n": 2}}},
        {"prompt": ""},
    )
    assert first.content == ({"role": "system", "content": "S"}, user("C\n\nQ"))
    assert first.options == {"max_tokens": 9, "ignore_eos": True}
    assert (second.options, third.options) == ({"max_tokens": 3}, {"top_k": 5})
    assert caplog.messages == [
        *(f"line 2: the field {it} is ignored" for it in ("(another field)", "max_new_tokens")),
        "line 2: the field system is ignored",
        *(f"line 3: the field {it} is ignored" for it in ("messages.audio", "n")),
        "line 4: a record with no prompt is left out",
    ]


@pytest.mark.parametrize("in_batch", [True, False])
def test_requests_that_share_only_a_template_are_separate_conversations(read, in_batch):
    shots = [user("2+2"), assistant("4")]
    chats = [
        [*shots, user("1+1")],
        [*shots, user("3+3")],
        [*shots, user("1+1"), assistant("2"), user("Sure?")],
        [{"role": "system", "content": "In French"}, user("2+2")],
    ]
    rows = [{"messages": it} for it in chats]
    if in_batch:
        rows = [
            {"custom_id": str(at), "body": it} for at, it in enumerate([*rows, {"prompt": "a"}])
        ]
    names = [it.conversation for it in read(*rows)]
    assert [names.index(it) for it in names[:4]] == [0, 1, 0, 3]


def test_a_segment_is_one_however_its_name_was_typed(read):
    labels = ["Café", "café", "café", "cafe\u0301.", "code"]
    prompts = read(*({"prompt": "a", "category": it} for it in labels))
    assert [it.segment for it in prompts] == ["café"] * 4 + ["code"]


@pytest.mark.parametrize("key", ["turns", "conversations"])
def test_long_conversations_take_memory_in_proportion_to_their_length(read, key):
    def peak(length):
        texts = [[f"{talk} {turn} " + "x" * 150 for turn in range(length)] for talk in range(4)]
        turns = texts if key == "turns" else [list(map(user, it)) for it in texts]
        tracemalloc.start()
        try:
            prompts = read(*({key: it} for it in turns))
            Schedule(Design(), prompts, ())
            assert prompts[-1].size == len(prompts[-1].text) > 150 * length
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2000) < 2.5 * peak(1000)


def test_the_size_limit_holds_after_decompression(read, monkeypatch):
    monkeypatch.setattr(records, "SIZE_LIMIT", 1000)
    with pytest.raises(UnreadableData, match="holds more than"):
        read(gzip.compress(b" " * 2000))


def test_the_built_in_workload_is_a_mixture_from_its_start():
    assert {it.segment for it in BUILT_IN[:5]} == {"copy", "code", "chat", "retrieval", "reasoning"}
    assert len({it.text for it in BUILT_IN}) == len(BUILT_IN) == 48


def test_a_pod_can_import_workloads_without_the_numerical_libraries():
    heavy = "{'numpy', 'scipy', 'matplotlib'} & set(sys.modules)"
    code = f"import sys, specrelease_evidence.built_in; sys.exit(bool({heavy}))"
    subprocess.run([sys.executable, "-c", code], check=True)
