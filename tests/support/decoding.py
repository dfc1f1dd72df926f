import torch

from cplcore.corpus.corpus import place_in_documents
from cplcore.corpus.formats.segment import Segment
from cplcore.decoding.engine import Pace
from cplcore.decoding.generator import Generator
from cplcore.model.model import Model
from cplcore.runtime.journal import Journal
from cplcore.runtime.ranks import Ranks
from cplcore.settings import DecodeSettings
from tests.support.commands import read_jsonl
from tests.support.tiny_models import DEMO

LIKE_A_GPU = Pace(prefill_rows=50, sizes=(2, 5, 8), burst=4)
CPU = torch.device("cpu")
ROWS = read_jsonl(DEMO["test"])
SENTENCES = place_in_documents(Segment(row["doc"], row["src"], row["ref"]) for row in ROWS)
IN_MEMORY = Journal(None, Ranks("cpu"))


def make_generator(model, sampling=None, on=CPU, **options):
    decoding = {name: options.pop(name) for name in DecodeSettings.model_fields if name in options}
    loaded = Model(model, src_lang="en", tgt_lang="fr", device=on.type, **options)
    return Generator(loaded, DecodeSettings(**decoding), sampling)


def generate(engine, requests):
    outputs = dict(engine.generate(requests))
    return [outputs[number] for number in range(len(requests))]
