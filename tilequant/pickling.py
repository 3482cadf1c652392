"""The names that stored pickles refer to. A pickle names code by its module, so these never move.

`convert/portable.py` describes what the pickles hold.
"""

import copyreg
import sys

from . import layout
from .buffer import restore_buffer
from .convert.portable import describe, restore_format
from .core.format import Format
from .tensor import restore

restore.__module__ = restore_buffer.__module__ = restore_format.__module__ = __name__
copyreg.pickle(Format, lambda format: (restore_format, (describe(format),)))

# Pickles of public classes and functions, such as `Parts`, may name these modules of earlier
# releases. Each now stands for the public module that exports its names.
_FORMER_MODULES = {
    sys.modules["tilequant"]: (
        "convolution encoding format grouping hardware indexing interleaved parts product "
        "resampling"
    ),
    layout: "facts panels",
}
for _exporter, _names in _FORMER_MODULES.items():
    sys.modules.update({f"tilequant.{name}": _exporter for name in _names.split()})
