"""Fits a line by gradient descent. Nothing in it knows of Tidemill."""

import json
import logging
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig

log = logging.getLogger(__name__)
POINTS = [(x / 10, 3 * x / 10 + 1) for x in range(10)]


@hydra.main(version_base="1.3", config_path=".", config_name="config")
def train(cfg):
    slope = offset = 0.0
    for _ in range(cfg.steps):
        for x, y in POINTS:
            error = slope * x + offset - y
            slope, offset = slope - cfg.lr * error * x, offset - cfg.lr * error
    loss = sum((slope * x + offset - y) ** 2 for x, y in POINTS) / len(POINTS)
    log.info("lr %g gives the loss %.3g", cfg.lr, loss)
    model = {"slope": slope, "offset": offset}
    Path(HydraConfig.get().runtime.output_dir, "model.json").write_text(json.dumps(model))
    return loss


if __name__ == "__main__":
    train()
