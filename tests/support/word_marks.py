"""Tokenizers that mark the start of a word as Llama 2's does. Nothing is trained, so their ids never change."""

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

WORDS = ["▁Das", "as", "▁Tor", "▁ist", "▁offen", "▁assistant", "▁user", "▁$", "▁▁", "INST"]
TURNS = "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}ANSWER{% else %}ASK{% endif %}{% endfor %}"
MISTRAL = TURNS.replace("ASK", "[INST] {{ m.content }} [/INST]").replace("ANSWER", " {{ m.content + eos_token }}")
LLAMA_2 = MISTRAL.replace("m.content + eos", "m.content.strip() + ' ' + eos")


def write_word_marking(folder, template, style="legacy", controls=(), **flags):
    """`legacy` marks a word after every control token, and `first` only at the start of the text."""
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
    back = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    core.decoder = decoders.Sequence(back)
    names = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", *controls]
    core.add_special_tokens([AddedToken(name, **{"normalized": False} | flags) for name in names])
    named = {"bos_token": "<s>", "eos_token": "</s>", "model_input_names": ["input_ids", "attention_mask"]}
    PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **named).save_pretrained(folder)
    return folder
