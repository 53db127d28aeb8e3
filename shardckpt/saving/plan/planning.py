"""How the ranks get from their state to a draft: with one exchange where their last plan still fits."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain

from shardckpt.format.copies import Copies
from shardckpt.format.digests import digest
from shardckpt.format.values import Path
from shardckpt.ranks.messages import Message
from shardckpt.ranks.team import Team
from shardckpt.saving.commit.messages import Order
from shardckpt.saving.draft import Draft, ManifestFacts
from shardckpt.saving.plan.assignment import Assignment, Tables, assign
from shardckpt.saving.plan.cache import PlanCache
from shardckpt.saving.plan.comparison import Comparison, Duties, Survey
from shardckpt.saving.plan.outline import Holdings, Outline
from shardckpt.saving.plan.plan import SavePlan, index_of, own_part, own_paths, own_pieces, shared_pieces
from shardckpt.saving.plan.scanned import non_finite_in, packed_codes
from shardckpt.saving.rank_state import RankState
from shardckpt.shards.writing.binding import Binder
from shardckpt.shards.writing.digests import SHORT_BYTES, TensorDigests
from shardckpt.shards.writing.live import LiveShard
from shardckpt.shards.writing.packing import pack
from shardckpt.text import dotted, log, some_of

Begin = Callable[[list[int]], Order]


class Evidence(Message):
    """What a rank has today, in the order of its duties."""

    token: bytes  # of its last plan, if that still fits its structure
    digests: bytes
    shared_values: Sequence[bytes]
    size: int  # of its shards, if its last plan holds


class Verdict(Message):
    assignment: Assignment | None = None  # None where the last plan holds
    order: Order | None = None


class Planning:
    """The planning of one save, on each rank."""

    def __init__(self, team: Team, state: RankState, step: int | None, compress: bool, binder: Binder) -> None:
        self._team, self._step, self._compress, self._binder = team, step, compress, binder
        self._outline = Outline(state)
        self._digests = TensorDigests(binder.workspace)
        self._comparison: Comparison | None = None  # these three are set on the first rank
        self._tables: Tables | None = None
        self._contents = b""

    def draft(self, cache: PlanCache, begin: Begin | None) -> tuple[Draft[LiveShard], Order | None]:
        """Where the plan holds, `begin` starts the transaction within the same exchange, and its order is returned."""
        state = self._outline.state
        top_keys = tuple(state.tree) if isinstance(state.tree, dict) else ()
        key = self._team.name, self._compress, state.partial, top_keys
        last = cache.get(key)
        still_fits = last is not None and last.structure == self._outline.structure
        plan, order = self._plan(last if still_fits else None, begin)
        if plan.unequal and not (last and last.unequal):
            log.warning(
                "%s: ranks have different values for the same weights, as when replicas have drifted apart or pipeline "
                "stages use the same names. Each rank's copy is saved, which takes more room.",
                some_of(plan.unequal),
            )
        cache.keep(key, plan)
        return self._bound(plan), order

    def _plan(self, last: SavePlan | None, begin: Begin | None) -> tuple[SavePlan, Order | None]:
        team = self._team
        evidence = self._evidence(last.duties, last.token, last.size) if last else None
        verdict = team.exchange(evidence, partial(self._judge_again, last, begin))
        if last and verdict:
            plan = self._assigned(verdict.assignment, last.duties) if verdict.assignment else last
            return plan, verdict.order
        survey = team.exchange(self._outline.structure.holdings(), self._survey)
        duties = survey.duties[survey.duties_of[team.rank]]
        assignment = team.exchange(self._evidence(duties), self._judge_anew)
        return self._assigned(assignment, duties), None

    def _evidence(self, duties: Duties, token: bytes = b"", size: int = 0) -> Evidence:
        tensors, values = self._outline.tensors, self._outline.values
        found = self._digests.of([tensors[at] for at in duties.tensors], {tensors[at] for at in duties.on_the_host})
        found += [digest(values[at])[:SHORT_BYTES] for at in duties.values]
        return Evidence(token, b"".join(found), [values[at] for at in duties.shared_values], size)

    def _survey(self, reports: list[Holdings]) -> Survey:
        self._comparison = Comparison(reports)
        return Survey(self._comparison.duties, self._comparison.duties_of)

    def _judge_again(
        self, last: SavePlan | None, begin: Begin | None, reports: list[Evidence | None]
    ) -> Verdict | None:
        """None where some rank's structure has changed."""
        evidence = [each for each in reports if each and last and each.token == last.token]
        if not last or len(evidence) < len(reports):
            return None
        assert last.comparison and last.tables
        self._comparison = last.comparison
        copies = last.comparison.copies([each.digests for each in evidence])
        if copies != last.tables.copies:
            return Verdict(self._assign(copies, evidence))
        self._use(last.tables, evidence)
        return Verdict(order=begin([each.size for each in evidence]) if begin else None)

    def _judge_anew(self, evidence: list[Evidence]) -> Assignment:
        assert self._comparison
        return self._assign(self._comparison.copies([each.digests for each in evidence]), evidence)

    def _assign(self, copies: dict[Path, Copies], evidence: list[Evidence]) -> Assignment:
        assert self._comparison
        assignment, tables = assign(self._comparison, copies)
        self._use(tables, evidence)
        return assignment

    def _use(self, tables: Tables, evidence: list[Evidence]) -> None:
        self._contents = tables.contents([each.shared_values for each in evidence])
        self._tables = tables

    def _assigned(self, assignment: Assignment, duties: Duties) -> SavePlan:
        outline, rank = self._outline, self._team.rank
        paths = own_paths(assignment, rank)
        positions = {tensor: at for at, tensor in enumerate(outline.tensors)}
        own = own_pieces(own_part(outline, paths, rank), positions, rank)
        shards = pack(chain(shared_pieces(outline, assignment, rank), own), by_itemsize=self._compress)
        return SavePlan(
            token=assignment.token,
            structure=outline.structure,
            duties=duties,
            own_paths=paths,
            shards=shards,
            unequal=assignment.unequal,
            packed_codes=packed_codes(outline.state.tree),
            comparison=self._comparison,
            tables=self._tables,
        )

    def _bound(self, plan: SavePlan) -> Draft[LiveShard]:
        """Attaches today's tensors and values to a plan that fits them."""
        outline = self._outline
        own_fields = own_part(outline, plan.own_paths, self._team.rank).fields
        has_copies = bool(self._tables and self._tables.copies)
        facts = ManifestFacts(
            self._step, outline.state.partial, self._compress, has_copies, plan.unequal, self._contents
        )
        layouts = plan.shards
        shards = self._binder.shards(layouts, outline.tensors)
        optimizer_states = tuple(f"{dotted(path)}." for path in outline.state.optimizer_states)
        non_finite = partial(non_finite_in, layouts, plan.packed_codes, optimizer_states)
        return Draft(shards, lambda records: [index_of(layouts, own_fields, records)], facts.manifest, non_finite)
