"""Compute lm-polygraph's scores that need no second model, in a separate environment, after `text.py --only answers`.

The peer writes its own greedy answers. Its sample-based scores get our five samples, so that the two are paired.
Its scores of attention weights are left out: it reads them from the first row of a batch only.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
from lm_polygraph import estimators as e
from lm_polygraph.stat_calculators import EntropyCalculator, GreedyProbsCalculator
from lm_polygraph.utils.model import WhiteboxModel
from text_problems import BATCH, TASKS, batches

FREE = [e.MaximumSequenceProbability, e.Perplexity, e.MeanTokenEntropy, e.SelfCertainty, e.RenyiNeg, e.FisherRao]
FREE += [e.BoostedProbSequence]
SAMPLED = [e.MonteCarloSequenceEntropy(), e.MonteCarloNormalizedSequenceEntropy()]
SAMPLED += [e.LexicalSimilarity(metric) for metric in ("rouge1", "rougeL")]
SAMPLED += [kind(similarity_score="Jaccard_score") for kind in (e.DegMat, e.Eccentricity, e.EigValLaplacian)]


def run(name, data, cache):
    task = TASKS[name]
    model, tokenizer = task.load()
    causal = not model.config.is_encoder_decoder
    free = [kind() for kind in FREE]
    peer = WhiteboxModel(model, tokenizer, model_type="CausalLM" if causal else "Seq2SeqLM")
    pairs, samples = task.prompts(data, tokenizer), json.loads((cache / f"{name}.samples").read_text())
    texts, scores, seconds = [], {}, 0.0
    for number, prompts in enumerate(batches(pairs)):
        start = time.perf_counter()
        stats = GreedyProbsCalculator(output_attentions=False)({}, prompts, peer, task.max_new_tokens)
        stats |= EntropyCalculator()(stats, prompts, peer, task.max_new_tokens)
        seconds += time.perf_counter() - start
        batch_samples = samples[number * BATCH :][:BATCH]
        stats["sample_tokens"], stats["sample_log_probs"] = (
            [[s[at] for s in row] for row in batch_samples] for at in (0, 1)
        )
        stats["sample_texts"] = [
            tokenizer.batch_decode(row, skip_special_tokens=True) for row in stats["sample_tokens"]
        ]
        texts += tokenizer.batch_decode(stats["greedy_tokens"], skip_special_tokens=True)
        for kind, estimators in (("free", free), ("samples", SAMPLED)):
            for estimator in estimators:
                scores.setdefault(f"{kind}: {estimator}", []).extend(np.real(estimator(stats)).tolist())
    quality = [task.quality(text, reference) for text, (_, reference) in zip(texts, pairs, strict=True)]
    (cache / f"{name}.peer").write_text(json.dumps({"quality": quality, "scores": scores, "seconds": seconds}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of data sets")
    parser.add_argument("--out", type=Path, default=Path("results"), help="as for text.py")
    parser.add_argument("--only", choices=TASKS, nargs="+", default=list(TASKS))
    arguments = parser.parse_args()
    for name in arguments.only:
        run(name, arguments.data, arguments.out / "models")
