"""Small random COMET checkpoints, built offline from unbabel-comet's classes and laid out as on the hub."""

import json

import numpy as np
import torch

from benchmarks.support.comet import save_checkpoint, write_encoder
from tests.support.tiny_models import DEMO

TEXTS = [text for path in DEMO.values() for line in path.read_text().splitlines() for text in json.loads(line).values()]
MODEL_CLASSES = {
    "regression": ("RegressionMetric", {}),
    "referenceless": ("ReferencelessRegression", {}),
    "kiwi": ("UnifiedMetric", {"input_segments": ["mt", "src"], "word_layer": 2}),
    "xcomet": ("XCOMETMetric", {"encoder_model": "XLM-RoBERTa", "word_layer": 2}),
}


def write_tiny_comet(folder, kind="regression", seed=0, **changes):
    """Use it as `--metric-models comet=FOLDER`, or `cometkiwi=FOLDER` for the kind "kiwi". Scores lie about 0.6."""
    import comet.models

    name, settings = MODEL_CLASSES[kind]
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


def predict(folder, samples, context=False):
    """Return the scores that unbabel-comet itself gives."""
    from comet import load_from_checkpoint

    model = load_from_checkpoint(folder / "checkpoints/model.ckpt")
    if context:
        model.enable_context()
    return np.array(model.predict(samples, gpus=0, progress_bar=False).scores)
