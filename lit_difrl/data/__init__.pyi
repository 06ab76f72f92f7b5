from .datamodule import DataModule as DataModule
from .datamodule import EvalSet as EvalSet
from .source import Demonstration as Demonstration
from .source import RowFormat as RowFormat
from .source import Source as Source
from .source import Stage as Stage
