"""Finds the learning rate that fits a line best, with one job for each rate."""

import random

import tidemill

RATES = [0.0003, 0.003, 0.03, 0.3]


def train(points, rate, steps=200):
    """Fits y = slope * x by gradient descent, and returns the loss and the slope."""
    slope = 0.0
    for _ in range(steps):
        slope -= rate * sum(2 * x * (slope * x - y) for x, y in points) / len(points)
    return sum((slope * x - y) ** 2 for x, y in points) / len(points), slope


def main():
    noise = random.Random(0)
    points = [(x / 100, 3 * x / 100 + noise.gauss(0, 0.01)) for x in range(100)]
    with tidemill.Executor(memory="256MiB", retries=1) as pool:
        results = list(pool.map(lambda rate: train(points, rate), RATES))
    (_, slope), rate = min(zip(results, RATES, strict=True))
    print(f"the best rate is {rate}, which gives the slope {slope:.2f}")


if __name__ == "__main__":
    main()
