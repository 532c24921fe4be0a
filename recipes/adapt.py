"""Speech: adapt a model to a new language or domain, and compare it with training from scratch.

cpc recipe run adapt runs/english fieldwork/ --labels textgrids/ --out runs/adapted --minutes 5

MODEL is a run, pretrained:NAME or hf://OWNER/NAME. The labels are only probed.
"""

from argparse import Namespace
from pathlib import Path

import cpc

LEARNING_RATE_FACTOR = 0.5
"""The default fraction of the model's own learning rate."""

recipe = cpc.Recipe(__doc__, preset=None)
recipe.add_argument("model")
recipe.add_argument("corpus", type=Path)
recipe.add_argument("--labels", required=True, help="as for cpc probe")


def main(args: Namespace) -> None:
    original = cpc.load(args.model, args.device)
    results = {"original": cpc.probe(original, args.corpus, args.labels)}
    settings = args.settings
    if original.config.objective.name != "distill":  # For that, `init` lowers the rate itself.
        learning_rate = LEARNING_RATE_FACTOR * original.config.training.learning_rate
        settings = {"training.learning_rate": learning_rate} | settings
    adapted = recipe.train("speech", args.corpus, "adapted", settings, init=original)
    results["adapted"] = cpc.probe(adapted, args.corpus, args.labels)
    results["new"] = cpc.probe(recipe.train("speech", args.corpus, "new"), args.corpus, args.labels)
    rows = {name: {"accuracy": result.accuracy["trained"]} for name, result in results.items()}
    recipe.save_table(rows, "model")


if __name__ == "__main__":
    recipe.run(main)
