"""Checks of --add-tokens and --add-language that hold under transformers 4 and 5."""

import torch

from cplcore import Model, train
from cplcore.seq2seq.prompts import split_prompt
from tests.support.oracle import Oracle
from tests.support.translators import LANGUAGES, PRETRAINED, our_logprobs

TOKENS = [*"नमस्तेदुिया", "Zorblax", "über", "▁qui", "e"]
TEXTS = ["नमस्ते दुनिया", "le Zorblax de Zorblaxe, über aüber नमe"]
PAIRS = [
    {
        "doc": text,
        "index": 0,
        "kind": "sent",
        "chosen_prompt": text,
        "rejected_prompt": text,
        "chosen": TEXTS[0],
        "rejected": TEXTS[1],
    }
    for text in TEXTS
]


def write_tokens(folder, tokens=TOKENS):
    (folder / "tokens.txt").write_text("\n".join(tokens))
    return folder / "tokens.txt"


def with_tokens_added(base, folder, **options):
    """Train for two steps, so that the rows have moved. Return the model, and its adapter's folder."""
    model = Model(base, device="cpu", **LANGUAGES | options.pop("languages", {}))
    train(model, PAIRS, objective="cpo", add_tokens=write_tokens(folder), max_steps=2, lr=0.01, warmup=0, **options)
    model.save(folder / "adapter")
    return model, folder / "adapter"


def assert_others_load_a_decoders_tokens(base, cpl, folder):
    model, adapter = with_tokens_added(base, folder)
    cpl("export", model=base, adapter=adapter, out=folder / "out")
    for oracle in (Oracle(base, adapter), Oracle(folder / "out")):
        for text, tokens in zip(TEXTS, model.tokenizer.encode_texts(TEXTS), strict=True):
            assert oracle.tokenizer.encode(text, add_special_tokens=False) == tokens.tolist()
            assert oracle.tokenizer.decode(tokens) == model.tokenizer.decode(tokens.tolist()) == text
        for ours in (model, Model(base, adapter), Model(folder / "out")):
            with torch.no_grad():
                torch.testing.assert_close(
                    our_logprobs(ours, [TEXTS])[0].double(), oracle.logprobs(*TEXTS), atol=1e-4, rtol=0
                )


def assert_others_load_a_translators_tokens(base, family, cpl, folder):
    from peft import PeftModel
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    has_tags = bool(PRETRAINED.get(family, [None])[-1])
    options = {"add_language": "anp", "languages": {"tgt_lang": "anp"}} if has_tags else {}
    model, adapter = with_tokens_added(base, folder, **options)
    cpl("export", model=base, adapter=adapter, out=folder / "out")
    prompt = model.prompter.with_direction(TEXTS[1])
    (tokens,), (answer,) = model.tokenizer.encode_prompts([prompt]), model.tokenizer.encode_answers([TEXTS[0]])
    source, prefix = (side.tolist() for side in split_prompt(tokens))
    assert model.tokenizer.unknown_id not in (*source, *answer)
    assert model.tokenizer.decode(source) == TEXTS[1] and model.tokenizer.decode(answer.tolist()) == TEXTS[0]

    tokenizer = AutoTokenizer.from_pretrained(folder / "out")
    assert tokenizer(model.tokenizer.as_text(prompt))["input_ids"] == source
    assert tokenizer.decode(answer, skip_special_tokens=True) == TEXTS[0]
    if family == "opus":
        assert tokenizer(text_target=TEXTS[0])["input_ids"] == answer.tolist()
    adapted = AutoModelForSeq2SeqLM.from_pretrained(base)
    adapted.config.tie_word_embeddings &= family != "mt5"  # or transformers 5 would tie its head while it resizes
    adapted.resize_token_embeddings(len(AutoTokenizer.from_pretrained(adapter)), mean_resizing=False)
    if family == "transformer-base":  # Marian resizes a separate decoder's tables in a second call
        adapted.resize_decoder_token_embeddings(len(tokenizer))
    exported = AutoModelForSeq2SeqLM.from_pretrained(folder / "out")
    for theirs in (PeftModel.from_pretrained(adapted, adapter).eval(), exported):
        inputs = {"input_ids": torch.tensor([source]), "decoder_input_ids": torch.tensor([[*prefix, *answer[:-1]]])}
        expected = theirs(**inputs).logits[0, len(prefix) - 1 :].log_softmax(1)[range(len(answer)), answer.tolist()]
        for ours in (model, Model(base, adapter, **model.settings.languages), Model(folder / "out")):
            torch.testing.assert_close(our_logprobs(ours, [TEXTS[::-1]])[0], expected, atol=2e-4, rtol=0)
    if has_tags:
        written = exported.generate(torch.tensor([source]), max_new_tokens=3)[0, : len(prefix)].tolist()
        assert written == prefix and "anp" in tokenizer.convert_ids_to_tokens(prefix[-1])
