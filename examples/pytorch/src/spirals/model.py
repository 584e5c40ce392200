"""A perceptron with two hidden layers."""

from torch import nn

from spirals.data import CLASSES


def make_model(hidden_units):
    return nn.Sequential(
        nn.Linear(2, hidden_units),
        nn.ReLU(),
        nn.Linear(hidden_units, hidden_units),
        nn.ReLU(),
        nn.Linear(hidden_units, CLASSES),
    )
