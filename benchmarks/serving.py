"""How fast does an encoder-decoder translate? Time `Translator` beside CTranslate2 on its export, from text to text.

    python -m benchmarks.serving --data FILE

Each side decodes greedily, once with all the sentences in one call, and once with a call for each sentence.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from tabulate import tabulate

import cplcore
from benchmarks.generation import evenly_spaced
from benchmarks.support import harness

MAX_TOKENS = 128
LANGUAGES: dict[str, Any] = {"src_lang": "en", "tgt_lang": "de"}
DEMO = Path(cplcore.__file__).parent / "recipes/shipped/demo.sft.jsonl"


def ctranslate2_for(model: cplcore.Model, folder: Path, compute_type: str) -> Callable[..., list[str]]:
    """Export and convert the model as the manual says, and return a function from sentences to translations."""
    import ctranslate2
    from transformers import AutoTokenizer

    if not (folder / "converted").is_dir():
        cplcore.export(model, folder / "export")
        ctranslate2.converters.TransformersConverter(str(folder / "export")).convert(str(folder / "converted"))
    tokenizer, device = AutoTokenizer.from_pretrained(folder / "export"), model.ranks.device.type
    threads = torch.get_num_threads()
    server = ctranslate2.Translator(str(folder / "converted"), device, compute_type=compute_type, intra_threads=threads)

    def translate(sentences: list[str], batch_size: int = 0) -> list[str]:
        prompts = (model.prompter.prompt(sentence, "sent") for sentence in model.read_corpus(sentences))
        pieces = [tokenizer.tokenize(prompt, add_special_tokens=True) for prompt in prompts]
        results = server.translate_batch(pieces, beam_size=1, max_batch_size=batch_size, max_decoding_length=MAX_TOKENS)
        ids = (tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results)
        return [tokenizer.decode(tokens, skip_special_tokens=True).strip() for tokens in ids]

    return translate


def measure(systems: dict[str, Any], calls: list[list[str]], repeats: int) -> dict[str, Any]:
    outputs: dict[str, list[str]] = {}

    def run(name: str) -> None:
        outputs[name] = [text for sentences in calls for text in systems[name](sentences)]

    seconds = harness.time_side_by_side(
        {name: partial(run, name) for name in systems}, harness.default_device(), repeats
    )
    return {
        name: {
            "seconds": seconds[name],
            "ours_is_faster_by": harness.speedup(seconds, "ours", over=name),
            "outputs_equal_to_ours": sum(map(str.__eq__, outputs[name], outputs["ours"])),
        }
        for name in systems
    }


def main() -> None:
    device, parser = harness.default_device(), harness.make_parser(__doc__, "runs/benchmarks/serving.json")
    add = parser.add_argument
    add("--model", default="google-t5/t5-small", help="a T5, which is asked for German (%(default)s)")
    add("--data", type=Path, default=DEMO, help="a corpus of English (default: the demo's)")
    add("--sentences", type=int, default=100, help="in the one call")
    add("--single", type=int, default=20, help="sentences that get a call each")
    add("--peer-batch-sizes", type=int, nargs="+", default=[16, 32, 64, 128])
    add("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    sentences = evenly_spaced([row.src for row in cplcore.read_corpus(arguments.data)], arguments.sentences)
    translator = cplcore.Translator(arguments.model, max_new_tokens=MAX_TOKENS, **LANGUAGES)
    systems: dict[str, Any] = {"ours": partial(translator.translate, condition="sent")}
    systems["ours"](sentences[:4])  # the warm-up
    batch_sizes = {}
    with tempfile.TemporaryDirectory() as folder:
        for compute_type in ("bfloat16" if device.type == "cuda" else "float32", "int8"):
            peer = ctranslate2_for(cplcore.Model(arguments.model, **LANGUAGES), Path(folder), compute_type)
            timed = partial(lambda peer, size: harness.seconds(partial(peer, sentences, size), device), peer)
            name = f"CTranslate2, {compute_type}"
            batch_sizes[name] = harness.search_batch_size(timed, arguments.peer_batch_sizes)["batch_size"]
            systems[name] = partial(peer, batch_size=batch_sizes[name])
    workloads = {"one call": [sentences], "single": [[text] for text in evenly_spaced(sentences, arguments.single)]}
    results = {name: measure(systems, calls, arguments.repeats) for name, calls in workloads.items()}

    about = {"model": arguments.model, "data": arguments.data.name, "batch_sizes": batch_sizes}
    about |= {"sentences": arguments.sentences, "single_sentences": arguments.single}
    harness.write_result(arguments.out, harness.describe_machine(device, ["ctranslate2"]) | about | results)
    rows = [
        [workload, name, median(row["seconds"]), row["ours_is_faster_by"], row["outputs_equal_to_ours"]]
        for workload, by_system in results.items()
        for name, row in by_system.items()
    ]
    print(tabulate(rows, ["", "system", "seconds", "ours is faster by", "equal outputs"], floatfmt=".3g"))


if __name__ == "__main__":
    main()
