"""Test Laplace on MNLI, for a model that is fine-tuned on SNLI. Priors and the temperature see SNLI dev only."""

import csv

import torch
import torch.nn.functional as F
import transformers
from common import cache, cached, data_folder, finish, options_for, panels

from capsa_like import LaplaceWrapper, decompose, evaluate, plot_reliability, plot_risk_coverage

LABELS = ["entailment", "neutral", "contradiction"]
SETS = ["snli_train", "snli_dev", "snli_test", "mnli_matched_dev"]


def model_and_examples(options):
    """Return the model and the sets in a fixed random order. An example is a dict of unpadded inputs and its label."""
    if data_folder(options) is None:
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
        config = transformers.BertConfig(vocab_size=12, max_position_embeddings=8, num_labels=3, **sizes)
        rows = {name: torch.randint(1, 12, (24, 6)) for name in SETS}
        sets = {
            name: [{"input_ids": ids, "attention_mask": [1] * 6, "labels": ids[0] % 3} for ids in input_ids.tolist()]
            for name, input_ids in rows.items()
        }
        return transformers.BertForSequenceClassification(config), sets
    tokenizer, sets = transformers.AutoTokenizer.from_pretrained(options.model), {}
    for name in SETS:
        with open(options.data / f"{name}.tsv", encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
        rows = [rows[i] for i in torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
        sets[name] = [
            {
                **tokenizer(row["premise"], row["hypothesis"], truncation=True, max_length=128),
                "labels": LABELS.index(row["label"]),
            }
            for row in rows[: 24 if options.quick else None]
        ]
    return transformers.AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=3), sets


def batches(examples, device):
    """Return batches of 32 examples of similar length, padded to a multiple of 4."""
    ordered, padded = sorted(examples, key=lambda example: len(example["input_ids"])), []
    for start in range(0, len(ordered), 32):
        batch = ordered[start : start + 32]
        width = -(-len(batch[-1]["input_ids"]) // 4) * 4
        columns = {
            key: [example[key] + [0] * (width - len(example[key])) for example in batch]
            for key in batch[0]
            if key != "labels"
        }
        columns["labels"] = [example["labels"] for example in batch]
        padded.append({key: torch.tensor(values, device=device) for key, values in columns.items()})
    return padded


def fine_tune(model, examples, options):
    """Train with AdamW, a 10% warm-up and a linear decay. `--training bfloat16` needs hardware that supports it."""
    steps, optimiser = (
        options.epochs * -(-len(examples) // 32),
        torch.optim.AdamW(model.parameters(), options.lr, fused=True),
    )
    schedule = transformers.get_linear_schedule_with_warmup(optimiser, steps // 10, steps)
    for epoch in range(options.epochs):
        grouped = batches([examples[i] for i in torch.randperm(len(examples))], options.device)
        for number in torch.randperm(len(grouped)):
            with torch.autocast(torch.device(options.device).type, torch.bfloat16, options.training == "bfloat16"):
                loss = model.train()(**grouped[number]).loss
            loss.backward()
            optimiser.step()
            schedule.step()
            optimiser.zero_grad()
        print(f"epoch {epoch} is done", flush=True)


@torch.no_grad()
def logits_of(model, data):
    return torch.cat([model(**batch).logits.cpu() for batch in data])


def labels_of(data):
    return torch.cat([batch["labels"].cpu() for batch in data])


def measures(out, y):
    """Return the metrics. `std` is the median deviation across draws of the predicted class's probability."""
    answered = out.logits.amax(1).argsort(descending=True)[: len(y) // 5]
    std = out.prediction_std.gather(1, out.logits.argmax(1, keepdim=True)).median()
    return evaluate(out, y) | {
        "std": std,
        "error_at_80_abstention": 1 - evaluate(out[answered], y[answered])["accuracy"],
    }


def median_bernoulli_variance(logits):
    """Return the median p(1 − p) of the predicted class. A fixed noise on its log odds moves p in proportion."""
    p = logits.softmax(-1).amax(-1)
    return (p * (1 - p)).median()


def main():
    models = ("sentence-transformers/all-MiniLM-L6-v2",) * 2 + ("google-bert/bert-base-uncased",)
    scale = {"model": models, "epochs": (4, 1, 4), "lr": (1e-4, 1e-4, 2e-5), "rows": (1000, 24, 10_000)}
    scale |= {"fitted": (2000, 24, 600_000), "dev": (200, 24, 10_000), "training": ("float32",) * 3}
    options = options_for(__file__, __doc__, **scale)
    model, sets = model_and_examples(options)
    path = cache(options, "nli", options.model.replace("/", "_"), options.epochs, options.lr, options.training)
    model = cached(model.to(options.device), path, lambda model: fine_tune(model, sets["snli_train"], options))
    tests = {
        name: batches(sets[key][: options.rows], options.device) for name, key in (("SNLI", SETS[2]), ("MNLI", SETS[3]))
    }
    dev = batches(sets["snli_dev"][: max(options.rows, options.dev)], options.device)
    logits, temperatures = logits_of(model, dev), torch.logspace(-1, 1, 201)
    temperature = min(temperatures, key=lambda t: F.cross_entropy(logits / t, labels_of(dev)))
    bare = {name: logits_of(model, data)[None] for name, data in tests.items()}
    outs = {
        "bare model": {name: decompose(logits) for name, logits in bare.items()},
        "temperature scaling": {name: decompose(logits / temperature) for name, logits in bare.items()},
    }
    results = {
        "temperature": temperature,
        "priors": {},
        "doubt_ratio": median_bernoulli_variance(bare["MNLI"]) / median_bernoulli_variance(bare["SNLI"]),
    }
    for layers, rows, held_out in (
        ("last", None, dev),
        ("all", options.fitted, batches(sets["snli_dev"][: options.dev], options.device)),
    ):
        wrapped = LaplaceWrapper(model, layers=layers).fit(
            batches(sets["snli_train"][:rows], options.device), validation=held_out
        )
        outs[f"Laplace, {layers}"] = {name: wrapped.predict(data) for name, data in tests.items()}
        results["priors"][layers] = wrapped.prior_precision_[0]
    figure, (left, right) = panels(2)
    for method, by_set in outs.items():
        results[method] = metrics = {name: measures(out, labels_of(tests[name])) for name, out in by_set.items()}
        if method.startswith("Laplace"):
            metrics["std_ratio"] = metrics["MNLI"]["std"] / metrics["SNLI"]["std"]
        plot_reliability(by_set["MNLI"], labels_of(tests["MNLI"]), ax=left, label=method)
        plot_risk_coverage(by_set["MNLI"], labels_of(tests["MNLI"]), ax=right, label=method)
    for ax in (left, right):
        ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), frameon=False)
    figure.set_size_inches(10, 5.5)
    figure.suptitle("MNLI")
    finish(options, results, figure)


if __name__ == "__main__":
    main()
