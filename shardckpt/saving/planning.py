"""How the ranks get from their captured state to a draft: with one exchange where their last plan still fits."""

from collections.abc import Callable
from functools import partial

from shardckpt.format.manifest import UNEQUAL_NAMES
from shardckpt.format.values import Path
from shardckpt.host.tensors import Held
from shardckpt.ranks.messages import Message
from shardckpt.ranks.team import Team
from shardckpt.saving.agreement import (
    Agreement,
    Digests,
    agree,
    divided_otherwise,
    samples_differ,
    unequal_copies,
)
from shardckpt.saving.assignment import Assignment, Tables, assign
from shardckpt.saving.commit.messages import Order
from shardckpt.saving.comparison import Comparison
from shardckpt.saving.description import Description, Holdings, RankState
from shardckpt.saving.draft import Draft
from shardckpt.saving.merging import Merged, merge
from shardckpt.saving.own_copies import with_own_copies
from shardckpt.saving.plan import SavePlan, assigned_pieces, bind
from shardckpt.saving.plan_cache import PlanCache
from shardckpt.shards.writing.binding import Binder
from shardckpt.shards.writing.live import LiveShard
from shardckpt.shards.writing.packing import pack
from shardckpt.state.capture import Capture

Begin = Callable[[list[int]], Order]
Arrange = Callable[[Merged], Merged]


class Offer(Message):
    """A rank's word that a plan still fits its tensors."""

    token: bytes
    outline: bytes  # its tree as it is today
    size: int


class Opening(Message):
    digests: Digests
    offer: Offer | None


class Verdict(Message):
    agreement: Agreement
    next_turn: int  # of the replicas' sample
    unequal_copies: tuple[str, ...] = ()
    compare_copies: bool = False  # in full
    samples_differ: bool = False
    divided: dict[str, bool] | None = None  # where the ranks have to take their objects apart in another way
    plan_holds: bool = False
    order: Order | None = None


class Planning:
    """The planning of one save, on each rank. With `arrange`, the first rank gives the merged tree another form."""

    def __init__(
        self, team: Team, step: int | None, compress: bool, binder: Binder, arrange: Arrange = lambda merged: merged
    ) -> None:
        self._arrange = arrange
        self._team, self._step, self._compress, self._binder = team, step, compress, binder
        self._tables: Tables | None = None  # these two are set on the first rank
        self._contents = b""

    def draft(
        self, capture: Capture, base: dict[Path, Held], cache: PlanCache, begin: Begin | None
    ) -> tuple[Draft[LiveShard], Order | None]:
        """Where the plan holds, `begin` starts the transaction within the same exchange, and its order is returned."""
        team = self._team
        replicas = cache.replicas[team.name] if team.size > 1 else None
        comparison, next_turn = Comparison(capture, base, replicas), replicas.turn + 1 if replicas else 0
        key = (team.name, self._compress, bool(base), tuple(capture.tree))
        have_differed = bool(replicas and replicas.copies_have_differed)  # then every save is planned anew
        plan, description, offer = None if have_differed else cache.get(key), None, None
        if plan:
            # On the guess that the same values differ between the ranks as last time, which the verdict checks.
            description = Description(comparison.state_under(plan.agreement), team.rank)
            if plan.fits(description):
                offer = Offer(plan.token, description.outline, plan.size)
        judge = partial(self._judge, next_turn, have_differed)
        verdict = team.exchange(Opening(comparison.digests, offer), partial(judge, plan, begin))
        # Where samples differ, others may have drifted where the sample did not look.
        if verdict.samples_differ or verdict.divided:
            comparison = Comparison(capture, base, replicas, in_full=True, divided=verdict.divided)
            description = None
            verdict = team.exchange(Opening(comparison.digests, None), partial(judge, None, None))
        kept: tuple[str, ...] = ()
        if verdict.compare_copies:
            state, kept = with_own_copies(comparison.state_under(verdict.agreement), team)
            description = Description(state, team.rank)
        elif not (plan and description and plan.agreement == verdict.agreement):
            description = Description(comparison.state_under(verdict.agreement), team.rank)
        unequal = kept or verdict.unequal_copies[:UNEQUAL_NAMES]
        comparison.conclude(verdict.agreement, verdict.next_turn, unequal)
        if not (plan and verdict.plan_holds):
            plan = self._plan(description, verdict.agreement)
        cache.keep(key, plan)
        return bind(plan, description, self._step, self._contents, self._binder, unequal, bool(kept)), verdict.order

    def draft_once(self, state: RankState) -> Draft[LiveShard]:
        """For state that is saved a single time, and has nothing to compare."""
        description = Description(state, self._team.rank)
        return bind(self._plan(description, Agreement()), description, self._step, self._contents, self._binder)

    def _judge(
        self, next_turn: int, have_differed: bool, plan: SavePlan | None, begin: Begin | None, openings: list[Opening]
    ) -> Verdict:
        digests = [opening.digests for opening in openings]
        if divided := divided_otherwise(digests):
            return Verdict(Agreement(), next_turn, divided=divided)
        agreement = agree(digests)
        unequal = unequal_copies(digests, agreement)
        compare_copies = have_differed or bool(unequal)
        verdict = partial(Verdict, agreement, next_turn, unequal, compare_copies)
        if samples_differ(digests):
            return verdict(samples_differ=True)
        if compare_copies or not (plan and plan.tables and plan.agreement == agreement):
            return verdict()
        offers = [each.offer for each in openings if each.offer and each.offer.token == plan.token]
        if len(offers) < len(openings) or not plan.tables.fit(merged := merge([offer.outline for offer in offers])):
            return verdict()
        self._contents = plan.tables.contents(self._arrange(merged))
        return verdict(plan_holds=True, order=begin([offer.size for offer in offers]) if begin else None)

    def _plan(self, description: Description, agreement: Agreement) -> SavePlan:
        assignment = self._team.exchange(description.holdings, self._assign)
        shards = pack(assigned_pieces(description, assignment, self._team.rank), by_itemsize=self._compress)
        structure = (description.shared, description.own)
        return SavePlan(assignment.token, agreement, structure, self._compress, shards, self._tables)

    def _assign(self, reports: list[Holdings]) -> Assignment:
        merged = merge([report.outline for report in reports])
        assignment, self._tables = assign(merged, reports)
        self._contents = self._tables.contents(self._arrange(merged))
        return assignment
