"""Trains a network to tell three spirals apart, and goes on from ./checkpoints if it was interrupted."""

import argparse
import json
from pathlib import Path

import tomllib
import torch
from spirals.data import make_spirals
from spirals.model import make_model

CHECKPOINT = Path("checkpoints/last.pt")


def save(state):
    """Writes beside the checkpoint and then renames, so that an interruption never leaves half of one."""
    CHECKPOINT.parent.mkdir(exist_ok=True)
    torch.save(state, CHECKPOINT.with_suffix(".partial"))
    CHECKPOINT.with_suffix(".partial").replace(CHECKPOINT)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, default=Path("config.toml"))
    config = tomllib.loads(parser.parse_args().config.read_text())
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(config["seed"])
    model = make_model(config["hidden_units"]).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=config["learning_rate"])
    done = 0
    if CHECKPOINT.exists():
        state = torch.load(CHECKPOINT, map_location=device)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["epoch"]
        print(f"resuming after epoch {done}")

    for epoch in range(done + 1, config["epochs"] + 1):
        points, labels = make_spirals(4096, seed=epoch, device=device)
        size = config["batch_size"]
        for batch, wanted in zip(points.split(size), labels.split(size), strict=True):
            loss = torch.nn.functional.cross_entropy(model(batch), wanted)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        save({"epoch": epoch, "model": model.state_dict(), "optimizer": optimizer.state_dict()})
        print(f"epoch {epoch}: loss {loss.item():.4f}")

    points, labels = make_spirals(4096, seed=0, device=device)
    accuracy = (model(points).argmax(dim=1) == labels).float().mean().item()
    print(f"accuracy {accuracy:.3f} on the {device}")
    Path("metrics.json").write_text(json.dumps({"accuracy": accuracy}))


if __name__ == "__main__":
    main()
