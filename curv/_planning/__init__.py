"""Before the real work: read the data, try the model on two examples, and cut batches to fit the budget."""

from curv._planning.data import Data, RepeatedData
from curv._planning.quick_cut import CutShows
from curv._planning.splitter import Demand, Splitter
from curv._planning.trial import Trial

__all__ = ["CutShows", "Data", "Demand", "RepeatedData", "Splitter", "Trial"]
