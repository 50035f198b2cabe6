"""Reads the data, measures one example's memory cost, and splits batches so that each pass fits the budget."""

from curv._planning.data import Data, RepeatedData
from curv._planning.speed_split import PieceMismatch
from curv._planning.splitter import Demand, Splitter
from curv._planning.trial import Trial

__all__ = ["Data", "Demand", "PieceMismatch", "RepeatedData", "Splitter", "Trial"]
