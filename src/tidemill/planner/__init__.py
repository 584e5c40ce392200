"""Demand and offers in, placements and purchases out. Deterministic, and free of I/O."""

from tidemill.planner.buying import buy
from tidemill.planner.forecast import Forecast
from tidemill.planner.history import History
from tidemill.planner.offer_index import OfferIndex
from tidemill.planner.placing import fill

__all__ = ["Forecast", "History", "OfferIndex", "buy", "fill"]
