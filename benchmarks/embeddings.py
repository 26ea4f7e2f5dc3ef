"""Compare `task="embedding"` with kNN on the same embeddings, by the AUROC for classes that `fit` has not seen."""

import torch
import torch.nn.functional as F
from classifiers import cached
from shared import print_table, run_parts
from sklearn.metrics import roc_auc_score
from torch import nn
from transformers import AutoModel
from trust_problems import MINILM, Pretrained, Sentences, cifar_sets, clinc_sets

import capsa_like as cl

DINO, PIXELS = "facebook/dinov2-small", 84
SETS = ("train", "held out", "test", "near")
NEIGHBOURS = (1, 10, 50)


def auroc(scores):
    is_unseen = [0] * len(scores["test"]) + [1] * len(scores["near"])
    return round(roc_auc_score(is_unseen, torch.cat([scores["test"], scores["near"]])), 3)


def measured(name, model, sets, *, validation):
    """Return the AUROCs of novelty, with and without early layers, and of the cosine distance to the k-th neighbour."""
    wrapped = cl.wrap(model, task="embedding").fit(sets["train"], validation=sets["held out"] if validation else None)
    outs = {key: wrapped.predict(sets[key]) for key in ("test", "near")}
    train, alone = wrapped.predict(sets["train"]).prediction, wrapped
    if not isinstance(model, nn.Identity):
        alone = cl.wrap(nn.Identity(), task="embedding").fit(train)
    train = F.normalize(train)
    nearest = {key: (F.normalize(out.prediction) @ train.T).topk(max(NEIGHBOURS)).values for key, out in outs.items()}
    return {
        "model": name,
        "rows": len(train),
        "validation": validation,
        "novelty": auroc({key: out.novelty for key, out in outs.items()}),
        "embedding alone": auroc({key: alone(out.prediction).novelty for key, out in outs.items()}),
        **{f"kNN, k={k}": auroc({key: 1 - cosines[:, k - 1] for key, cosines in nearest.items()}) for k in NEIGHBOURS},
        "above 3": round(float((outs["test"].novelty > 3).double().mean()), 3),
    }


def images(data):
    train, held_out, test, near, _ = cifar_sets(data, 3000)
    return dict(zip(SETS, (train[0], held_out[0], test[0], near), strict=True))


def requests(data, size=100):
    names = "input_ids", "attention_mask"
    sets = zip(SETS, clinc_sets(data, size), strict=False)
    return {key: [dict(zip(names, x, strict=True)) for x, _ in batches] for key, batches in sets}


@torch.no_grad()
def stored_embeddings(data, cache, out):
    """Measure on all rows, embedded beforehand. Features that trust.py has cached are reused."""

    def embed_images():
        model = Pretrained(DINO, PIXELS)
        return {key: torch.cat([model(batch) for batch in x.split(100)]) for key, x in images(data).items()}

    def embed_requests():
        model = Sentences(nn.Identity(), unit=True).eval()
        return {key: torch.cat([model(**batch) for batch in batches]) for key, batches in requests(data).items()}

    rows = []
    for name, number, embed in (("DINOv2, CIFAR-10", 3, embed_images), ("MiniLM, CLINC150", 4, embed_requests)):
        path = cache / f"trust_sets_{number}_0.pt"
        sets = cached(path if path.exists() else cache / f"embeddings_{number}.pt", embed)
        rows += [measured(name, nn.Identity(), sets, validation=validation) for validation in (True, False)]
    print_table(rows)
    return rows


@torch.no_grad()
def whole_encoders(data, cache, out):
    """Measure the whole Hugging Face models on a part of the rows, so that their early layers count too."""
    pixels = {
        key: (F.interpolate(x[:count], PIXELS, mode="bilinear") - 0.45) / 0.226
        for (key, x), count in zip(images(data).items(), (300, 100, 150, 150), strict=True)
    }
    batches = requests(data, 10).items()
    texts = {key: rows[::step] for (key, rows), step in zip(batches, (15, 10, 10, 3), strict=True)}
    problems = ("DINOv2, CIFAR-10", DINO, pixels), ("MiniLM, CLINC150", MINILM, texts)
    rows = [measured(name, AutoModel.from_pretrained(hub), sets, validation=True) for name, hub, sets in problems]
    print_table(rows)
    return rows


if __name__ == "__main__":
    run_parts(__doc__, {"stored_embeddings": stored_embeddings, "whole_encoders": whole_encoders})
