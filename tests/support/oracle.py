"""The method as transformers and peft compute it, one sequence at a time. It shares no code with the product."""

import json
import random
from collections import defaultdict
from pathlib import Path

import torch
import torch.nn.functional as F

from tests.support.commands import read_jsonl
from tests.support.tiny_models import DEMO

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


class Oracle:
    def __init__(self, model, adapter=None, dtype=torch.float32):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        if self.model.config.model_type == "gemma2":
            self.model.set_attn_implementation("eager")  # the default leaves the soft cap out
        if adapter:
            self.load_adapter(adapter)
        vocabulary = self.tokenizer.get_vocab()
        endings = (vocabulary[name] for name in ("<|eot_id|>", "<|im_end|>", "<end_of_turn>") if name in vocabulary)
        self.end_of_turn = next(endings, self.tokenizer.eos_token_id)

    def load_adapter(self, adapter, **languages):
        """Load it as the manual says: one with new tokens brings its tokenizer, to which the model is resized."""
        from peft import PeftModel
        from transformers import AutoTokenizer

        has_new_tokens = json.loads(Path(adapter, "adapter_config.json").read_text()).get("trainable_token_indices")
        if has_new_tokens and Path(adapter, "tokenizer_config.json").is_file():
            self.tokenizer = AutoTokenizer.from_pretrained(adapter, **languages)
            rows = max(len(self.tokenizer), len(self.model.get_input_embeddings().weight))
            self.model.resize_token_embeddings(rows, mean_resizing=False)
        self.model = PeftModel.from_pretrained(self.model, adapter, is_trainable=True).eval()

    def prompt_ids(self, prompt):
        turn = [{"role": "user", "content": prompt}]
        text = self.tokenizer.apply_chat_template(
            turn, add_generation_prompt=True, enable_thinking=False, tokenize=False
        )
        return self.tokenizer.encode(text, add_special_tokens=False)

    def answer_ids(self, answer):
        """Tokenize the answer as the template writes it. This needs a byte-level tokenizer, with no word marks."""
        marked, whole = (
            self.tokenizer.apply_chat_template(
                [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}], tokenize=False
            )
            for text in ("\0", answer)
        )
        before, after = marked.split("\0")
        written = whole.removeprefix(before).removesuffix(after)
        return [*self.tokenizer.encode(written, add_special_tokens=False), self.end_of_turn]

    def logprobs_of_ids(self, prompt, answer):
        logits = self.model(torch.tensor([[*prompt, *answer]])).logits[0, len(prompt) - 1 : -1]
        return logits.double().log_softmax(-1)[range(len(answer)), list(answer)]

    def logprobs(self, prompt, answer):
        return self.logprobs_of_ids(self.prompt_ids(prompt), self.answer_ids(answer))

    def pair_terms(self, pairs, beta=0.1, nll="mean"):
        """Return each kind's (loss, NLL, margin) as a [pairs, 3] tensor."""
        terms = defaultdict(list)
        for pair in pairs:
            chosen = self.logprobs(pair["chosen_prompt"], pair["chosen"])
            rejected = self.logprobs(pair["rejected_prompt"], pair["rejected"])
            margin = beta * (chosen.sum() - rejected[: -1 if pair.get("rejected_cut_off") else None].sum())
            likelihood = -chosen.sum() if nll == "sum" else -chosen.mean()
            loss = -F.logsigmoid(margin) + (nll != "none") * likelihood
            terms[pair["kind"]].append(torch.stack([loss, likelihood, margin]))
        return {kind: torch.stack(rows) for kind, rows in terms.items()}

    def step_loss(self, pairs, preset="paper", weights=None, **settings):
        losses = [(weights or {}).get(k, 1) * rows[:, 0] for k, rows in self.pair_terms(pairs, **settings).items()]
        return sum(kind.mean() for kind in losses) if preset == "paper" else torch.cat(losses).mean()

    def greedy(self, prompt, limit):
        ids, stops = self.prompt_ids(prompt), [self.end_of_turn, self.tokenizer.eos_token_id]
        output = self.model.generate(
            input_ids=torch.tensor([ids]),
            attention_mask=torch.ones(1, len(ids), dtype=torch.long),
            do_sample=False,
            max_new_tokens=limit,
            eos_token_id=stops,
            pad_token_id=stops[0],
        )
        return [token for token in output[0, len(ids) :].tolist() if token not in stops]

    def greedy_text(self, prompt, limit):
        return self.tokenizer.decode(self.greedy(prompt, limit), skip_special_tokens=True).strip()


def perturb_adapter(adapted, size=0.05):
    """Move B, and any weights or rows that are trained whole, away from where peft starts them."""
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(0, size)
        elif weight.requires_grad and "lora_A" not in name:
            weight.data += 0.1 * torch.randn_like(weight)
    return adapted


def write_peft_adapter(model, folder, size=0.05, **config):
    """Write an adapter with peft, with B far enough from zero that every gradient is alive."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    settings = {"r": 4, "lora_alpha": 8, "target_modules": PROJECTIONS, "task_type": "CAUSAL_LM"} | config
    perturb_adapter(get_peft_model(Oracle(model).model, LoraConfig(**settings)), size).save_pretrained(folder)
    return folder


def example_pairs(sentences=6):
    """Return pairs as selection makes them: up to four a sentence, over two prompts and four similar answers."""
    rng, pairs, context = random.Random(0), [], ""
    for index, row in enumerate(read_jsonl(DEMO["sft"])[:sentences]):
        prompts = {"sent": f"Translate: {row['src']}", "ctx": f"{context}\nNow translate: {row['src']}"}
        words = row["ref"].split()
        variants = [words, words[:-2], [*words[:3], "le", *words[3:]], words[::-1]]
        best, worst, other_best, other_worst = (" ".join(variant) for variant in variants)
        winner, loser = rng.sample(["sent", "ctx"], 2)
        sides = {
            winner: (winner, best, winner, worst),
            loser: (loser, other_best, loser, other_worst),
            "cross-best": (winner, best, loser, other_best),
            "cross-worst": (winner, best, loser, other_worst),
        }
        for kind in rng.sample(list(sides), 4 - index % 4):
            chosen_under, chosen, rejected_under, rejected = sides[kind]
            pairs.append(
                {"doc": row["doc"], "index": index, "kind": kind, "chosen": chosen, "rejected": rejected}
                | {"chosen_prompt": prompts[chosen_under], "rejected_prompt": prompts[rejected_under]}
            )
        context = f"{context} {row['src']}"[-120:]
    return pairs
