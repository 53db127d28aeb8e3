"""The last few plans, so that a save of the same structure need not plan again."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the commands that only list a run start without torch
    from shardckpt.saving.plan.plan import SavePlan

_PLANS_KEPT = 4


class PlanCache:
    """The key only picks a likely plan. Whoever takes one checks that it fits."""

    def __init__(self) -> None:
        self._plans: OrderedDict[Hashable, SavePlan] = OrderedDict()

    def get(self, key: Hashable) -> "SavePlan | None":
        return self._plans.get(key)

    def keep(self, key: Hashable, plan: "SavePlan") -> None:
        self._plans[key] = plan
        self._plans.move_to_end(key)
        if len(self._plans) > _PLANS_KEPT:
            self._plans.popitem(last=False)

    def forget_plans(self) -> None:
        self._plans.clear()
