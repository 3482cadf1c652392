"""The modules that earlier releases' pickles of the public `Packing` and `Plan` name."""

import sys
from types import ModuleType

from .codec import packing
from .planning.plan import Plan

sys.modules["tilequant_kernels.layout.packing"] = packing


class PrivatePart:
    """Stands for the private parts of a `Plan` that an earlier release pickled. None is read."""

    def __new__(cls, *fields: object) -> "PrivatePart":
        return super().__new__(cls)


_PARTS = "Problem Listing Scheme Grid Tasks Tiling Plain FewRows Blocked ManyRows"
_former_plans = ModuleType(f"{__name__}.former_plans")
vars(_former_plans).update(dict.fromkeys(_PARTS.split(), PrivatePart), Plan=Plan)
for _name in "plan", "problem", "layout.scheme", "cpu.tiles", "cuda.tiles":
    sys.modules[f"tilequant_kernels.{_name}"] = _former_plans
