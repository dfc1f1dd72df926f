"""Small random encoder-decoders with transformers' own tokenizers, and what transformers and peft compute on them."""

import io
import json
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from cplcore import Model, train
from cplcore.cli import main
from cplcore.model.network import PackedPass
from cplcore.model.packing import Completion
from cplcore.seq2seq.prompts import split_prompt
from tests.support.commands import flags, read_jsonl
from tests.support.decoding import CPU
from tests.support.oracle import Oracle, example_pairs, perturb_adapter
from tests.support.tiny_models import DEMO

T5_SMALL, FLAN_T5_SMALL = "google-t5/t5-small", "google/flan-t5-small"
LANGUAGES = {"src_lang": "en", "tgt_lang": "fr"}
REQUEST = "translate English to French: "
_T5 = {"d_model": 32, "d_kv": 12, "d_ff": 48, "num_layers": 3, "num_decoder_layers": 2, "num_heads": 4}
_T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12, "decoder_start_token_id": 0}
_BART = {"d_model": 32, "max_position_embeddings": 400, "scale_embedding": True}
_BART |= {"encoder_layers": 3, "encoder_attention_heads": 2, "encoder_ffn_dim": 40}
_BART |= {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 48}
# The model's type and sizes, the tokenizer's class, and its tags for English and French.
PRETRAINED = {
    "t5": ("t5", _T5, "T5", None),
    "mt5": ("mt5", _T5, "T5", None),
    "mbart": ("mbart", _BART, "MBart", ("en_XX", "fr_XX")),
    "mbart50": ("mbart", _BART | {"decoder_start_token_id": 2}, "MBart50", ("en_XX", "fr_XX")),
    "m2m_100": ("m2m_100", _BART, "M2M100", ("en", "fr")),
    "nllb": ("m2m_100", _BART, "Nllb", ("eng_Latn", "fra_Latn")),
    "opus": ("marian", _BART | {"activation_function": "swish", "eos_token_id": 0}, "Marian", None),
}
IN_TRANSFORMERS = (*PRETRAINED, "transformer-base")
SMALL = {"width": 64, "layers": 2, "vocab_size": 500}
REAL = [pytest.param(name, marks=pytest.mark.slow) for name in (T5_SMALL, FLAN_T5_SMALL)]
PAIRS = [
    {key: " ".join(v.split()) if isinstance(v, str) else v for key, v in pair.items()} for pair in example_pairs(3)
]


def as_prompt(family, source):
    return REQUEST + source if family in ("t5", "mt5", T5_SMALL, FLAN_T5_SMALL) else source


def write_pieces(folder, tokenizer_class):
    """Write a tokenizer's files as the publishers have them, before transformers adds more."""
    texts = [text for row in read_jsonl(DEMO["sft"]) for text in (row["src"], row["ref"])]
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1} if tokenizer_class == "T5" else {}
    SentencePieceTrainer.train(
        sentence_iterator=iter([*texts, *[f"{REQUEST} German Now Translate < / > _ s"] * 9]),
        model_writer=(model := io.BytesIO()),
        model_type="bpe" if tokenizer_class in ("M2M100", "Nllb") else "unigram",
        vocab_size=300,
        hard_vocab_limit=False,
        character_coverage=1.0,
        minloglevel=2,
        **ids,
    )
    (folder / ("spiece.model" if tokenizer_class == "T5" else "sentencepiece.bpe.model")).write_bytes(model.getvalue())
    if tokenizer_class == "M2M100":  # whose ids are in another order than SentencePiece's
        processor = SentencePieceProcessor(model_proto=model.getvalue())
        pieces = ["<s>", "<pad>", "</s>", "<unk>", *sorted(map(processor.id_to_piece, range(3, len(processor))))]
        (folder / "vocab.json").write_text(json.dumps({piece: number for number, piece in enumerate(pieces)}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": f"{tokenizer_class}Tokenizer"}))


def write_opus_pieces(folder, tags=()):
    """Write OPUS-MT's files: a model for each side, and ids for both, with the padding last."""
    pieces = {}
    for name, column in (("source.spm", "src"), ("target.spm", "ref")):
        texts = [
            *(row[column] for row in read_jsonl(DEMO["sft"])),
            *["Now Translate: < / > _ s"] * 9 * (column == "src"),
        ]
        options = {"vocab_size": 200, "hard_vocab_limit": False, "character_coverage": 1.0, "minloglevel": 2}
        SentencePieceTrainer.train(sentence_iterator=iter(texts), model_writer=(model := io.BytesIO()), **options)
        (folder / name).write_bytes(model.getvalue())
        processor = SentencePieceProcessor(model_proto=model.getvalue())
        pieces |= dict.fromkeys(map(processor.id_to_piece, range(3, len(processor))))
    listed = ["</s>", "<unk>", *tags, *sorted(pieces), "<pad>"]
    (folder / "vocab.json").write_text(json.dumps({piece: number for number, piece in enumerate(listed)}))
    config = {"tokenizer_class": "MarianTokenizer", "source_lang": "en", "target_lang": "roa" if tags else "fr"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return dict.fromkeys(("pad_token_id", "decoder_start_token_id"), len(listed) - 1)


def _weight_std(name):
    """Return a scale at which a wrong term shows, and an output depends on its source more than on itself."""
    if name.endswith((".q.weight", ".k.weight")):
        return 0.12  # T5 does not scale its scores
    if "encoder_attn" in name or "EncDec" in name:
        return 0.05 if "bias" in name else 0.35
    return 0.05 if name.endswith(("_bias", ".bias")) else 0.15


def write_translator(folder, family, **changes):
    from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer
    from transformers.utils import sentencepiece_model_pb2_new

    if family not in PRETRAINED:
        options = SMALL | LANGUAGES | {"architecture": family, "data": DEMO["sft"], "out": folder} | changes
        assert main(["init", *flags(options)]) == 0
        if family != "transformer-base":
            return folder
        model = AutoModelForSeq2SeqLM.from_pretrained(folder)
    else:
        model_type, shape, tokenizer_class, _ = PRETRAINED[family]
        folder.mkdir(exist_ok=True)
        if family == "opus":
            changes |= write_opus_pieces(folder, changes.pop("tags", ()))
        else:
            write_pieces(folder, tokenizer_class)
        # SentencePiece's schema needs a newer protobuf than COMET allows.
        with patch("sentencepiece.sentencepiece_model_pb2", sentencepiece_model_pb2_new, create=True):
            tokenizer = AutoTokenizer.from_pretrained(folder)
        tokenizer.save_pretrained(folder)
        rows = max([*tokenizer.get_vocab().values(), *getattr(tokenizer, "id_to_lang_token", ())]) + 1
        model = AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model(model_type, vocab_size=rows, **shape | changes))
    generator = torch.Generator().manual_seed(0)
    for name, weight in (*model.named_parameters(), *model.named_buffers()):
        if weight.requires_grad or name == "final_logits_bias":
            mean, size = (
                (1.0, 0.2) if "norm.weight" in name or "norm_embedding.weight" in name else (0.0, _weight_std(name))
            )
            weight.data.normal_(mean, size, generator=generator)
    model.get_output_embeddings().weight.data[model.config.pad_token_id] = 0  # transformers gives padding no position
    model.save_pretrained(folder)
    return folder


class Seq2SeqOracle(Oracle):
    """transformers' model. A prompt is the source as its users write it, with the separator spelt out."""

    def __init__(self, model, family, adapter=None, dtype=torch.float32):
        from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

        self.family, self.tags = family, PRETRAINED.get(family, [None])[-1]
        languages = dict(zip(LANGUAGES, self.tags, strict=True)) if self.tags else {}
        self.tokenizer = AutoTokenizer.from_pretrained(model, **languages)
        self.model = AutoModelForSeq2SeqLM.from_pretrained(model, dtype=dtype)
        if adapter:
            self.load_adapter(adapter, **languages)

    def logprobs(self, prompt, answer):
        inputs = self.tokenizer(prompt, text_target=answer, return_tensors="pt")
        logprobs = self.model(**inputs).logits[0].double().log_softmax(1).gather(1, inputs["labels"].T)[:, 0]
        return logprobs[:-1] if self.family == "mbart" else logprobs[bool(self.tags) :]  # a tag is given, not predicted

    def generate(self, prompt, limit, stops, **options):
        """Return the tokens before the first of `stops`, and whether there was none."""
        forced = bool(self.tags) and self.family != "mbart"
        if self.tags:
            tag = self.tokenizer.convert_tokens_to_ids("__fr__" if self.family == "m2m_100" else self.tags[1])
            options["forced_bos_token_id" if forced else "decoder_start_token_id"] = tag
        options |= {"max_new_tokens": limit + forced, "eos_token_id": list(stops), "forced_eos_token_id": None}
        inputs = self.tokenizer(prompt, return_tensors="pt")
        *tokens, last = self.model.generate(**inputs, do_sample=False, **options)[0, 1 + forced :].tolist()
        return (tokens, False) if last in stops else ([*tokens, last], True)


def write_adapter(model, family, folder, targets="all-linear", **options):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    config = LoraConfig(r=4, lora_alpha=8, target_modules=targets, task_type="SEQ_2_SEQ_LM", **options)
    perturb_adapter(get_peft_model(Seq2SeqOracle(model, family).model, config)).save_pretrained(folder)
    return folder


def our_logprobs(model, texts):
    """Return the token log-probabilities of each (prompt, answer), all from one pass."""
    prompts, answers = zip(*texts, strict=True)
    tokens = model.tokenizer.encode_prompts(list(map(model.prompter.with_direction, prompts)))
    answers, network = model.tokenizer.encode_answers(answers), model.training_network()
    padded = PackedPass(network)(network.pack(list(map(Completion, tokens, answers)), CPU))
    return [row[: len(answer)] for row, answer in zip(padded, answers, strict=True)]


def assert_logprobs_match(folder, family, adapter=None, oracle=None):
    texts = [(pair[f"{side}_prompt"], pair[side]) for pair in PAIRS for side in ("chosen", "rejected")]
    texts = [*dict.fromkeys(texts), ("a", "")]
    oracle = oracle or Seq2SeqOracle(folder, family, adapter)
    with torch.no_grad():
        ours = our_logprobs(Model(folder, adapter, device="cpu", **LANGUAGES), texts)
        for logprobs, text in zip(ours, texts, strict=True):
            torch.testing.assert_close(logprobs.double(), oracle.logprobs(*text), atol=1e-4, rtol=0)


def assert_adapter_and_export_load(folder, family, cpl, tmp_path):
    from peft import get_peft_model_state_dict

    model, adapter, out = Model(folder, device="cpu", **LANGUAGES), tmp_path / "adapter", tmp_path / "out"
    train(model, PAIRS, objective="cpl", max_steps=2, lr=0.01, warmup=0)
    model.save(adapter)
    adapted, base = Seq2SeqOracle(folder, family, adapter), Seq2SeqOracle(folder, family)
    assert get_peft_model_state_dict(adapted.model).keys() == load_file(adapter / "adapter_model.safetensors").keys()
    assert (adapted.logprobs("a", "le") - base.logprobs("a", "le")).abs().max() > 0.01
    cpl("export", model=folder, adapter=adapter, out=out)
    assert_logprobs_match(folder, family, adapter, adapted)
    assert_logprobs_match(folder, family, adapter, Seq2SeqOracle(out, family, dtype="auto"))
    assert_logprobs_match(out, family, None, adapted)


def assert_exports_an_untied_head(folder, family, cpl, tmp_path):
    adapter = write_adapter(folder, family, tmp_path / "adapter", ["q", "q_proj"], modules_to_save=["lm_head"])
    assert_logprobs_match(folder, family, adapter)
    cpl("export", model=folder, adapter=adapter, out=tmp_path / "out")
    assert_logprobs_match(folder, family, adapter, Seq2SeqOracle(tmp_path / "out", family))
    assert_logprobs_match(tmp_path / "out", family, None, Seq2SeqOracle(folder, family, adapter))


def source_and_prefix(model, sentence, condition="ctx"):
    (tokens,) = model.tokenizer.encode_prompts([model.prompter.prompt(sentence, condition)])
    return [side.tolist() for side in split_prompt(tokens)]
