"""Small tokenizers and chat templates, most of which mark the start of a word as Llama 2's does."""

import json
import shutil

import sentencepiece
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from cplcore.prompts.tokens import Turn
from tests.support.commands import read_jsonl
from tests.support.tiny_models import DEMO

WORDS = ["▁Das", "as", "▁Tor", "▁ist", "▁offen", "▁assistant", "▁user", "▁$", "▁▁", "INST"]
TURNS = "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}ANSWER{% else %}ASK{% endif %}{% endfor %}"
MISTRAL = TURNS.replace("ASK", "[INST] {{ m.content }} [/INST]").replace("ANSWER", " {{ m.content + eos_token }}")
LLAMA_2 = MISTRAL.replace("m.content + eos", "m.content.strip() + ' ' + eos")
DEMO_TEXTS = [row[side] for path in DEMO.values() for row in read_jsonl(path) for side in ("src", "ref")]
# In the manner of Mistral: the system's text joins the last user turn, and the roles must alternate.
INSTRUCT = (
    "{% set system = messages[0].content if messages[0].role == 'system' else none %}{{ bos_token }}"
    "{% for m in messages[(1 if system else 0):] %}"
    "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('roles must alternate') }}{% endif %}"
    "{% if m.role == 'user' %}[INST] {{ system + '\n\n' if system and loop.last else '' }}{{ m.content }} [/INST]"
    "{% else %} {{ m.content | trim + eos_token }}{% endif %}{% endfor %}"
)
CONVERSATION = (Turn("system", " Be brief. "), Turn("user", "One\n"), Turn("assistant", " Un "), Turn("user", " Two"))
LLAMA_STYLE = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}


def write_word_marking(folder, template, style="legacy", controls=(), **flags):
    """Write a tokenizer that is not trained, so that its ids never change.

    The style `legacy` marks a word after every control token, and `first` only at the start of the text.
    """
    from transformers import PreTrainedTokenizerFast

    merges = list(dict.fromkeys((word[:cut], word[cut]) for word in WORDS for cut in range(1, len(word))))
    pieces = [
        "<unk>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        "▁",
        *map(chr, range(33, 127)),
        *map("".join, merges),
    ]
    core = Tokenizer(models.BPE({p: n for n, p in enumerate(pieces)}, merges, unk_token="<unk>", byte_fallback=True))
    if style == "legacy":
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace("▁", style, split=False)
    decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    core.decoder = decoders.Sequence(decoding)
    names = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", *controls]
    core.add_special_tokens([AddedToken(name, **{"normalized": False} | flags) for name in names])
    named = {"bos_token": "<s>", "eos_token": "</s>", "model_input_names": ["input_ids", "attention_mask"]}
    PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **named).save_pretrained(folder)
    return folder


def transformers_tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def transformers_prompt(tokenizer, turns):
    messages = [turn._asdict() for turn in turns]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False)


def copy_with_template(source, tmp_path, template):
    folder = shutil.copytree(source, tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder


def write_sentencepiece(folder, legacy=True, **training):
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(DEMO_TEXTS),
            model_writer=file,
            vocab_size=500,
            hard_vocab_limit=False,
            byte_fallback=True,
            num_threads=1,
            minloglevel=2,
            **training,
        )
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "tokenizer_class": "LlamaTokenizer"}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | {"legacy": legacy, "chat_template": INSTRUCT}))
    return folder
