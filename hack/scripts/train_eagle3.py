"""Trains a small EAGLE-3 head for a Llama target, on that target's own replies, in vLLM's format.

    python -m hack.scripts.train_eagle3 build/eagle3 [--target MODEL] [--workload FILE]

It is for trying the method where no head is published. A few minutes of it make a weak head.
"""

import argparse
import copy
import json
import random
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama import modeling_llama as llama

from hack.support.hub import fetch
from specrelease_evidence.built_in import BUILT_IN
from specrelease_evidence.workloads import read_workload

BATCH, PROMPT_TOKENS, DEPTH = 16, 256, 4


class Head(nn.Module):
    """Three of the target's layers and the next token go in, and the token after comes out."""

    def __init__(self, config, words):
        super().__init__()
        width = config.hidden_size

        def norm():
            return llama.LlamaRMSNorm(width, config.rms_norm_eps)

        self.fc_norm = nn.ModuleList(norm() for _ in range(3))
        self.fc = nn.Linear(3 * width, width, bias=False)
        self.midlayer = layer = llama.LlamaDecoderLayer(config, 0)
        layer.hidden_norm = norm()
        for name in ("q_proj", "k_proj", "v_proj"):
            rows = getattr(layer.self_attn, name).out_features
            setattr(layer.self_attn, name, nn.Linear(2 * width, rows, bias=False))
        self.norm, self.lm_head = norm(), nn.Linear(width, words, bias=False)

    def combine(self, states):
        return self.fc(torch.cat([n(it) for n, it in zip(self.fc_norm, states, strict=True)], -1))

    def forward(self, embedded, hidden, rotation, cache, visible):
        """`cache` gains these rows' keys and values, and `visible` says which of all each sees."""
        layer, attention = self.midlayer, self.midlayer.self_attn
        both = torch.cat([layer.input_layernorm(embedded), layer.hidden_norm(hidden)], -1)
        queries, keys, values = (
            it(both).unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)
            for it in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        queries, keys = llama.apply_rotary_pos_emb(queries, keys, *rotation)
        cache.append((keys, values))
        keys, values = (torch.cat(it, 2) for it in zip(*cache, strict=True))
        attend = nn.functional.scaled_dot_product_attention
        attended = attend(queries, keys, values, visible, enable_gqa=True)
        hidden = hidden + attention.o_proj(attended.transpose(1, 2).flatten(2))
        hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        return self.lm_head(self.norm(hidden)), hidden


@torch.no_grad()
def replies(target, tokenizer, prompts, tokens):
    """Each prompt with its greedy reply, where that begins, and the layers that vLLM taps."""
    count = target.config.num_hidden_layers
    texts = [
        it.content
        if isinstance(it.content, str)
        else tokenizer.apply_chat_template(
            list(it.content), tokenize=False, add_generation_prompt=True
        )
        for it in prompts
    ]
    for first in range(0, len(texts), BATCH):
        cut = {"truncation": True, "max_length": PROMPT_TOKENS, "return_tensors": "pt"}
        given = tokenizer(texts[first : first + BATCH], padding=True, **cut)
        made = target.generate(**given, min_new_tokens=tokens, max_new_tokens=tokens)
        for row, mask in zip(made, given.attention_mask, strict=True):
            ids = row[len(mask) - mask.sum() :]
            states = target.model(ids[None], output_hidden_states=True).hidden_states
            yield ids, int(mask.sum()), [states[at] for at in (2, count // 2, count - 3)]


def guesses(head, target, reply):
    """At each depth, the logits and the tokens that they should give. Deeper ones are made from
    the head's own states, as they will be when it drafts."""
    ids, begins, states = reply
    hidden, cache, rows = head.combine(states), [], torch.arange(len(ids) - 2)
    hidden, read = hidden[:, : len(rows)], []
    for depth in range(1, DEPTH + 1):
        # A draft sees the rows made of the target's states, and then only its own chain.
        read.append(rows)
        visible = torch.cat(
            [rows[:, None] >= read[0], *(rows[:, None] == it for it in read[1:])], 1
        )
        embedded = target.model.embed_tokens(ids[None, rows + depth])
        rotation = target.model.rotary_emb(embedded, rows[None] + depth - 1)
        logits, hidden = head(embedded, hidden, rotation, cache, visible)
        drafting = rows >= begins - 1
        yield logits[0, drafting], ids[rows[drafting] + depth + 1]
        rows, hidden = rows[drafting][:-1], hidden[:, drafting][:, :-1]


def train(target, taught, epochs):
    """Its vocabulary is the tokens of the replies, which is what keeps it cheap."""
    words = torch.cat([ids[begins:] for ids, begins, _ in taught]).unique()
    config = copy.deepcopy(target.config)
    head = Head(config, len(words))
    head.lm_head.weight.data = target.lm_head.weight[words].clone()
    optimiser = torch.optim.AdamW(head.parameters(), 1e-3)
    rate = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-3, epochs * len(taught))
    for _ in range(epochs):
        for reply in random.sample(taught, len(taught)):
            pairs = guesses(head, target, reply)
            losses = (
                nn.functional.cross_entropy(a, torch.searchsorted(words, b)) for a, b in pairs
            )
            sum(losses).backward()
            nn.utils.clip_grad_norm_(head.parameters(), 1)
            optimiser.step(), rate.step(), optimiser.zero_grad()
    return head, words


@torch.no_grad()
def percent_right(head, words, target, some):
    firsts = (next(guesses(head, target, reply)) for reply in some)
    return (
        100 * torch.cat([words[logits.argmax(-1)] == ids for logits, ids in firsts]).float().mean()
    )


def write(folder, head, words, target):
    """With no embedding of its own, it shares the target's."""
    config = target.config.to_diff_dict() | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "num_hidden_layers": 1,
        "draft_vocab_size": len(words),
        "tie_word_embeddings": False,
        "fc_norm": True,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    offsets = words - torch.arange(len(words))
    weights = {name: it.bfloat16() for name, it in head.state_dict().items()}
    save_file(weights | {"d2t": offsets}, folder / "model.safetensors")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workload", type=Path, help="unset, the built-in prompts")
    for name, default in (("--prompts", 48), ("--tokens", 96), ("--epochs", 8)):
        parser.add_argument(name, type=int, default=default)
    options = parser.parse_args()
    if options.tokens <= DEPTH:
        parser.error(f"--tokens must be more than {DEPTH}")
    random.seed(0), torch.manual_seed(0)
    folder = fetch(options.target)
    target = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    target.generation_config.do_sample = False
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left", truncation_side="left")
    prompts = list(read_workload(options.workload) if options.workload else BUILT_IN)
    prompts = random.sample(prompts, min(options.prompts, len(prompts)))
    if len(prompts) < 2:
        parser.error("it takes two prompts or more, since some are held out")
    made, held = list(replies(target, tokenizer, prompts, options.tokens)), len(prompts) // 8 or 1
    head, words = train(target, made[held:], options.epochs)
    write(options.out, head, words, target)
    for name, some in (("it was taught", made[held:]), ("were held out", made[:held])):
        right = percent_right(head, words, target, some)
        print(f"Its first draft is {right:.0f}% right in {len(some)} replies that {name}")


if __name__ == "__main__":
    main()
