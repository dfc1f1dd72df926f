"""Small random COMET checkpoints, built offline from unbabel-comet's own classes and laid out as on the hub."""

import json

import torch

from benchmarks.comet_checkpoint import save_checkpoint, write_encoder
from tests.support.tiny_models import DEMO

TEXTS = [text for path in DEMO.values() for line in path.read_text().splitlines() for text in json.loads(line).values()]
KINDS = {
    "regression": ("RegressionMetric", {}),
    "referenceless": ("ReferencelessRegression", {}),
    "kiwi": ("UnifiedMetric", {"input_segments": ["mt", "src"], "word_layer": 2}),
    "xcomet": ("XCOMETMetric", {"encoder_model": "XLM-RoBERTa", "word_layer": 2}),
}


def write_tiny_comet(folder, kind="regression", seed=0, **changes):
    """Use it as `--metric-models comet=FOLDER`, or `cometkiwi=FOLDER` for the kind "kiwi". Scores lie about 0.6."""
    import comet.models

    name, settings = KINDS[kind]
    encoder = str(write_encoder(folder / "encoder", TEXTS, hidden=16, layers=2, heads=2))
    settings = {"pretrained_model": encoder, "hidden_sizes": [16], "load_pretrained_weights": False} | settings
    model = getattr(comet.models, name)(**settings | changes)
    generator = torch.Generator().manual_seed(seed)
    for key, weight in model.named_parameters():
        weight.data.normal_(1.0 if key.endswith(("LayerNorm.weight", "gamma")) else 0.0, 0.3, generator=generator)
    last = [layer for layer in model.estimator.ff if isinstance(layer, torch.nn.Linear)][-1]
    last.weight.data *= 0.15
    last.bias.data.fill_(0.6)
    return save_checkpoint(model, folder)
