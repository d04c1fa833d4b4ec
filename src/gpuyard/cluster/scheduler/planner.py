"""Deciding for gangs, and for pods that may preempt. It makes no call, and only lists actions."""

import time
from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from gpuyard.cluster.scheduler.actions import Action, Nominate, Preempt, Report, Target, Wake
from gpuyard.cluster.scheduler.arrangement import arrange
from gpuyard.cluster.scheduler.claims import Claim, claim_of_gang, claim_of_pod
from gpuyard.cluster.scheduler.plans import Plan, Plans
from gpuyard.cluster.scheduler.preemption import Room, make_room
from gpuyard.cluster.scheduler.state import State
from gpuyard.cluster.scheduler.trial import Trial
from gpuyard.cluster.scheduler.victims import Overtaking, Preemption, is_fresh
from gpuyard.cluster.scheduler.waiting import Waiter, Waiting

# After a refusal, kube-scheduler takes a moment to find its own victims.
_DRY_RUN_SECONDS = 0.25
# The pods that are left out are asked about again at the next event.
_MOST_DUE = 256
# Beyond the first, looking takes at most a fifth of the time, so that other pods are placed too.
_FREE_SECONDS, _REST_FACTOR = 0.1, 4
_SPARED_SECONDS = 30
_FIRST_REST_SECONDS, _MOST_REST_SECONDS = 10, 300
# A gang that kube-scheduler keeps refusing may use only free room, until it has long had no try.
_MOST_FAILURES, _FORGIVEN_SECONDS = 2, 3600
_MOST_REPORTED = 64
_NO_ROOM = "there is no room for all of its members now"
_BUDGET = "a disruption budget protects pods of lower priority"


class _Record(Struct):
    """What is remembered of a gang while it has pending members."""

    reason: str = _NO_ROOM
    # The members that have been told of its mistake.
    told: set[str] = set()
    # What it was last tried on an idle cluster with, and why it did not fit.
    tried_idle: tuple[object, str] = None, ""
    failures: int = 0
    failed_at: float = 0
    rests_until: float = 0
    # Members that kube-scheduler has never asked about, and that a start has waited for in vain.
    absent: Sequence[Waiter] = ()
    woken_at: float = 0


class Planner:
    def __init__(self, state: State, waiting: Waiting, actions: list[Action]) -> None:
        self._state, self._waiting, self._actions = state, waiting, actions
        self.plans = Plans(state, actions)
        self._gangs: dict[str, _Record] = {}
        # Refused pods that may preempt, by UID, and from when on they can be decided.
        self._due: dict[str, float] = {}
        # The kinds of pod for which no victims were found in the cluster as it is.
        self._hopeless: tuple[int, dict[object, bool]] = -1, {}
        self._told_of_budget: set[str] = set()
        # Pods whose eviction was refused, and until when they are left alone.
        self._spared: dict[str, float] = {}
        self._seen: object = None
        self._not_before = 0.0

    def begin(self) -> None:
        """Take over from another replica, or from before a restart."""
        self._due = {uid: 0 for uid, each in self._waiting.pods.items() if each.nominated}
        self._seen = None
        self.look()

    def end(self) -> None:
        for key in list(self.plans.by_key):
            self.plans.drop(key, "another replica has taken over")
        self._gangs, self._due = {}, {}

    def gang_reason(self, key: str) -> str:
        """Say what keeps a gang's pending members back. Nothing if they are placed singly."""
        found = claim_of_gang(self._state, self._waiting, key)
        if isinstance(found, Claim):
            return self._gangs.get(key, _Record()).reason
        return found.reason if found else ""

    def hear(self, waiter: Waiter, names: Sequence[str]) -> None:
        """Note the nodes that kube-scheduler offered to a pod that has to wait."""
        # It takes members that wait for their gang to be on their nodes.
        starting = (plan for plan in self.plans.by_key.values() if plan.phase == "starting")
        unsure = {plan.seats[uid].node for plan in starting for uid in plan.arrived}
        self._waiting.offered(waiter, names, unsure)

    def consider(self, waiter: Waiter, names: Sequence[str] | None) -> None:
        """Have the next look make room for a refused pod, if its priority could gain it any."""
        if waiter.uid in self.plans.by_key or not waiter.is_valid:
            return
        claim = claim_of_pod(waiter)
        outranks = claim.priority > min(self._state.priorities, default=claim.priority)
        if (outranks and claim.may_preempt) or waiter.nominated or self.plans.out_of_the_way(claim):
            if names is not None:
                self.hear(waiter, names)
            self._due.setdefault(waiter.uid, time.monotonic() + _DRY_RUN_SECONDS)
        if len(self._due) > _MOST_DUE:
            pods = filter(None, map(self._waiting.pods.get, self._due))
            last = max(pods, key=lambda x: (-x.pod.spec.priority, x.created_at), default=waiter)
            last.victims = {}
            self._due.pop(last.uid, None)

    def hear_victims(self, waiter: Waiter, victims: Mapping[str, Sequence[str]]) -> None:
        """Note whom kube-scheduler would preempt on the nodes that its own filters refused."""
        if waiter.uid in self._due:
            waiter.victims, self._due[waiter.uid] = victims, 0
        elif waiter.gang:
            self._waiting.changes += victims.keys() != waiter.victims.keys()
            waiter.victims = victims

    def look(self) -> None:
        """Attend to every claim in order of rank, if anything has changed."""
        if not (self._due or self.plans.by_key or self._waiting.gangs or self._gangs):
            return
        began_at = time.monotonic()
        self._expire(began_at)
        due = [uid for uid, at in self._due.items() if at <= began_at]
        version = self._state.changes, self._waiting.changes
        if (version == self._seen and not due) or began_at < self._not_before:
            return
        self._seen = version
        for claim in sorted(self._claims(due), key=lambda claim: claim.rank):
            is_late = time.monotonic() > began_at + _FREE_SECONDS
            if not (is_late and claim.key in due and claim.key != due[0]):
                self._attend(claim)
        ended_at = time.monotonic()
        self._not_before = ended_at + _REST_FACTOR * (ended_at - began_at - _FREE_SECONDS)

    def _expire(self, now: float) -> None:
        for plan in [plan for plan in self.plans.by_key.values() if plan.is_overdue]:
            self._give_up(plan)
        for uid in [uid for uid, until in self._spared.items() if until <= now]:
            del self._spared[uid]
            self._state.note_change()
        for record in (x for x in self._gangs.values() if 0 < x.rests_until <= now):
            record.rests_until, self._seen = 0, None
        if self._state.has_newly_stuck():
            self._state.note_change()

    def _give_up(self, plan: Plan) -> None:
        missing = [x.member for uid, x in plan.seats.items() if uid not in plan.binds]
        name = missing[0].pod.metadata.name
        reason = f"kube-scheduler found no place for {name} beside the other members"
        self.plans.drop(plan.claim.key, reason)
        if record := self._gangs.get(plan.claim.key):
            seconds = min(_FIRST_REST_SECONDS << record.failures, _MOST_REST_SECONDS)
            record.failures, record.rests_until = record.failures + 1, time.monotonic() + seconds
            record.failed_at = time.monotonic()
            record.absent = [member for member in missing if member.heard_at is None]
            self._tell(plan.claim.members, record, reason)

    def _claims(self, due: Sequence[str]) -> list[Claim]:
        pods, plans, claims = self._waiting.pods, self.plans.by_key, []
        for uid in {*due, *(key for key, plan in plans.items() if not plan.claim.gang)}:
            if uid in pods and uid not in self._state.reserved and pods[uid].is_valid:
                claims.append(claim_of_pod(pods[uid]))
            else:
                self._due.pop(uid, None)
                self.plans.drop(uid)
        self._told_of_budget.intersection_update(pods)
        for key in self._waiting.gangs.keys() | self._gangs.keys():
            found = claim_of_gang(self._state, self._waiting, key)
            members = list(self._waiting.gangs.get(key, {}).values())
            if isinstance(found, Claim):
                self._gangs.setdefault(key, _Record())
                claims.append(found)
                continue
            self.plans.drop(key, found.reason if found else "its members have gone")
            if not found:
                self._gangs.pop(key, None)
                continue
            self.plans.withdraw_nominations(key, members)
            if found.is_mistake:
                self._tell(members, self._gangs.setdefault(key, _Record()), found.reason)
        return claims

    def _tell(self, members: Sequence[Waiter], record: _Record, reason: str) -> None:
        """Tell the members in an event, since kube-scheduler may never ask about some of them."""
        if reason != record.reason:
            record.reason, record.told = reason, set()
        for member in members[:_MOST_REPORTED]:
            if member.gang and member.uid not in record.told:
                record.told.add(member.uid)
                message = f"gang {member.gang.name} cannot start: {reason}"
                self._actions.append(Report(Target.of(member.pod), "GangCannotStart", message))

    def _attend(self, claim: Claim) -> None:
        plan, is_due = self.plans.by_key.get(claim.key), self._due.pop(claim.key, None) is not None
        is_whole = plan and plan.seats.keys() == {member.uid for member in claim.members}
        if not (plan and plan.phase != "keeping" and is_whole and self.plans.will_fit(plan)):
            if plan and plan.phase != "keeping":
                self.plans.drop(claim.key)
            if claim.gang:
                self._plan_gang(claim, self._gangs[claim.key])
            elif is_due:
                self._plan_pod(claim)
        if plan := self.plans.by_key.get(claim.key):
            self.plans.start_if_clear(plan)
        self.plans.withdraw_nominations(claim.key, claim.members)

    def _trials(self, claim: Claim, leaving: Mapping[str, str]) -> Callable[[], Trial]:
        gone = {**leaving, **self.plans.out_of_the_way(claim)}
        return lambda: Trial(self._state, gone)

    def _plan_pod(self, claim: Claim) -> None:
        (waiter,), state = claim.members, self._state
        if self._hopeless[0] != state.changes:
            self._hopeless = state.changes, {}
        evidence = waiter.barred, frozenset(waiter.victims), is_fresh(waiter)
        # Age matters only against the room that is kept for a gang.
        since = claim.since if self._gangs else 0
        kind = waiter.shape, claim.priority, claim.may_preempt, since, evidence
        if kind not in self._hopeless[1]:
            preemption = Preemption(state, claim, self._spared)
            if room := make_room(self._trials(claim, state.leaving()), claim, preemption):
                self._clear(claim, room)
            elif preemption.has_met_binding:
                self._due[waiter.uid] = time.monotonic() + _DRY_RUN_SECONDS
                return
            else:
                self._hopeless[1][kind] = preemption.has_met_budget
        waiter.victims = {}
        if self._hopeless[1].get(kind) and waiter.uid not in self._told_of_budget:
            self._told_of_budget.add(waiter.uid)
            self._actions.append(Report(Target.of(waiter.pod), "PreemptionBlocked", _BUDGET))

    def _plan_gang(self, claim: Claim, record: _Record) -> None:
        state = self._state
        if record.rests_until or any(
            each.heard_at is None and each in claim.members for each in record.absent
        ):
            return self.plans.drop(claim.key)
        if found := arrange(self._trials(claim, {}), claim.members, claim.near):
            self.plans.hold(claim, found.seats, "clearing")
            record.reason = "it is about to start"
            return None
        if reason := self._why_never(claim, record):
            self.plans.drop(claim.key)
            return self._tell(claim.members, record, reason)
        is_forgiven = time.monotonic() > record.failed_at + _FORGIVEN_SECONDS
        if record.failures >= _MOST_FAILURES and not is_forgiven:
            return self.plans.drop(claim.key)
        begin, preemption = (
            self._trials(claim, state.leaving()),
            Preemption(state, claim, self._spared),
        )
        room = make_room(begin, claim, preemption)
        if not room and preemption.has_met_binding:
            self._seen = None
        if room and (room.victims or any(member.nominated for member in claim.members)):
            record.reason = "pods of lower priority are being preempted for it"
            return self._clear(claim, room)
        if room := room or self._room_to_keep(claim, record, begin, preemption):
            self.plans.hold(claim, room.trial.seats, "keeping")
            record.reason = "it is next, and the room that later pods leave is kept for it"
            return None
        record.reason = _NO_ROOM + f", and {_BUDGET}" * preemption.has_met_budget
        if state.quotas.limit(claim.members[0].traits.namespace):
            record.reason += " within its quota"
        return self.plans.drop(claim.key)

    def _why_never(self, claim: Claim, record: _Record) -> str:
        asked = self._state.lasting_changes, [member.shape for member in claim.members]
        if record.tried_idle[0] != asked:
            trials: list[Trial] = []

            def begin() -> Trial:
                trials.append(Trial(self._state, None))
                return trials[-1]

            reason = ""
            if not arrange(begin, claim.members):
                reason = f"its {len(claim.members)} members would not fit even on idle nodes"
                reason += f" ({trials[-1].excess})" * bool(trials[-1].excess)
            record.tried_idle = asked, reason
        return record.tried_idle[1]

    def _room_to_keep(
        self, claim: Claim, record: _Record, begin: Callable[[], Trial], preemption: Preemption
    ) -> Room | None:
        """Find seats for a gang that waits only for pods that have overtaken it."""
        state = self._state
        overtaking = Overtaking(state, claim, preemption)
        later = {uid for uid, pod in state.residents.items() if overtaking.has_overtaken(uid, pod)}

        def begin_with_quota() -> Trial:
            trial = begin()
            trial.credit(later.difference(trial.gone))
            return trial

        if not (room := make_room(begin_with_quota, claim, overtaking)):
            return None
        if room.victims and room.victims.isdisjoint(later):
            # It could preempt these, if kube-scheduler had a word on its members.
            if time.monotonic() > record.woken_at + _FIRST_REST_SECONDS:
                record.woken_at = time.monotonic()
                stale = (each for each in claim.members if not is_fresh(each))
                self._actions.extend(Wake(Target.of(each.pod)) for each in stale)
            return None
        return room

    def _clear(self, claim: Claim, room: Room) -> None:
        state, seats = self._state, room.trial.seats
        self.plans.hold(claim, seats, "clearing")
        victims = {uid: state.residents[uid] for uid in sorted(room.victims)}
        # Those with a budget go first, since only they can be refused.
        order = sorted(victims, key=lambda uid: not state.budgets.over(victims[uid]))
        for uid, victim in victims.items():
            state.expect_to_leave(uid, victim.node, time.time())
            state.budgets.spend(victim)
        if victims:
            targets = [Target(victims[uid].namespace, victims[uid].name, uid) for uid in order]
            nominations = [Nominate(Target.of(x.member.pod), x.node) for x in seats.values()]
            self._actions.append(Preempt(claim.key, claim.title, targets, nominations))

    def still_wants(self, action: Preempt) -> bool:
        """Whether the pods that a preemption was decided for still wait for that room."""
        held = (self._state.residents.get(x.pod.uid) for x in action.nominations)
        is_same = [pod and pod.node for pod in held] == [x.node for x in action.nominations]
        return is_same and self._state.holds.issuperset(x.pod.uid for x in action.nominations)

    def call_off(self, action: Preempt, refused: Target | None, alive: Sequence[Target]) -> None:
        """Undo a preemption that was not carried out for these victims."""
        for victim in alive:
            self._state.expect_to_stay(victim.uid)
            if resident := self._state.residents.get(victim.uid):
                self._state.budgets.spend(resident, -1)
        if refused:
            self._spared[refused.uid] = time.monotonic() + _SPARED_SECONDS
        self.plans.drop(action.key)
