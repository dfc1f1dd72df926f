"""An unchanged transformers model that computes each shared prompt once: `python examples/shared_prompts.py MODEL`."""

import argparse
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from cpl_kernels import pack_sequences, tree_attention


def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, *, tree: Any, **rest: Any) -> tuple[Tensor, None]:
    """transformers passes [1, heads, N, D], and hands on any keyword that the model was called with."""
    if rest.get("dropout") or rest.get("s_aux") is not None:
        raise ValueError("tree_attention has neither dropout nor attention sinks")
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    scale, window, softcap = map(rest.get, ("scaling", "sliding_window", "softcap"))
    return tree_attention(q, k, v, tree, scale=scale, window=window, softcap=softcap)[None], None


AttentionInterface.register("tree", attend)


def answer_logprobs(model: Any, completions: list[tuple[list[int], list[int]]]) -> Tensor:
    """Return each answer's summed log-probability. `model` was loaded with `attn_implementation="tree"`."""
    tree = pack_sequences([prompt + answer for prompt, answer in completions], model.device)
    # A token is predicted from the row before it on its path, which is not always the row above.
    paths = [path[len(prompt) - 1 :] for path, (prompt, _) in zip(tree.paths, completions, strict=True)]
    rows, targets = torch.cat([path[:-1] for path in paths]), torch.cat([tree.tokens[path[1:]] for path in paths])
    inputs = {"input_ids": tree.tokens[None], "position_ids": tree.positions[None], "tree": tree}
    logits = model(**inputs, logits_to_keep=rows, use_cache=False).logits[0]
    tokens = logits.float().log_softmax(1).gather(1, targets[:, None])[:, 0]
    return torch.stack([part.sum() for part in tokens.split([len(answer) for _, answer in completions])])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Llama, Mistral, Qwen or Gemma model's folder or hub name")
    name = parser.parse_args().model
    model: Any = AutoModelForCausalLM.from_pretrained(name, attn_implementation="tree")
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt = tokenizer.encode("English: The bank is closed.\nGerman:")
    answers = [" Die Bank ist geschlossen.", " Die Bank ist zu.", " Das Ufer ist geschlossen."]
    sums = answer_logprobs(model, [(prompt, tokenizer.encode(text, add_special_tokens=False)) for text in answers])
    for text, value in zip(answers, sums.tolist(), strict=True):
        print(f"{value:8.2f}{text}")


if __name__ == "__main__":
    main()
