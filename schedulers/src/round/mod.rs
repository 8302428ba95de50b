//! One round of decisions: what a policy sees, and the calls with which it builds a proposal.

mod assign;
mod holds;
mod rehearsal;
mod shortcuts;
mod suiting;
mod walk;

use ohm_cellstate::placeable::{must_start, obstacle};
use ohm_cellstate::{
    Ask, Charge, Claim, Job, JobId, NodeId, NodeState, Pick, QueueId, Refusal, Replica, ShapeId, StageId,
    Standing, StandingClaim, State, Time, Transaction,
};
use rustc_hash::FxHashSet;

pub(crate) use self::assign::Quota;
pub use self::holds::Holding;
pub(crate) use self::walk::{UserLines, Walk};
use crate::affinity::Affinity;
use crate::backlog::Backlog;
use crate::chooser::{Chooser, Gate};
use crate::locality::{Locality, Spot, has_preference};
use crate::{Candidate, Distance, Line, LineId, Patience, Ranked, Wait};

/// How much one round may draft.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RoundLimit {
    pub tasks: usize,
    /// The last of these is given all that fits, whatever the policy asked for.
    pub jobs: usize,
}

impl Default for RoundLimit {
    /// Keeps the commit's critical section short.
    fn default() -> Self {
        Self { tasks: 256, jobs: usize::MAX }
    }
}

/// A node that the commit keeps refusing for a shape, though the replica allows it.
#[derive(Clone, Debug)]
pub(crate) struct Shunned {
    pub shape: ShapeId,
    pub node: NodeId,
    pub refusal: Refusal,
    pub until: Time,
}

/// What a round has decided so far.
#[derive(Debug, Default)]
pub(crate) struct Plan {
    pub transactions: Vec<Transaction>,
    /// The stages whose holds are wanted.
    pub holds: Vec<StageId>,
    pub standing: Vec<StandingClaim>,
    /// The queues whose neediest line the rehearsal has come to.
    pub rehearsed: FxHashSet<QueueId>,
    /// Starving lines that were passed, each with how much had been drafted by then.
    passed: Vec<(LineId, usize)>,
    /// For the latest drafts, if it matters which of their stage's tasks they are.
    picks: Vec<Pick>,
    /// Jobs whose claims are to have no fallbacks.
    pub pinned: FxHashSet<JobId>,
    /// How often a solver ran out of steps, and its tasks were placed greedily.
    pub budgets_spent: u64,
}

pub struct Round<'a> {
    pub(crate) replica: &'a mut Replica,
    pub(crate) backlog: &'a mut Backlog,
    pub(crate) chooser: &'a mut Chooser,
    pub(crate) shunned: &'a [Shunned],
    pub(crate) now: Time,
    /// How many more tasks it may draft.
    pub(crate) budget: usize,
    pub(crate) most_jobs: usize,
    pub(crate) locality: &'a mut Locality,
    /// If it matters.
    pub(crate) affinity: Option<&'a mut Affinity>,
    pub(crate) walk: Walk,
    /// It goes through every user, and asks again for the holds that are in force, so that they do not lapse.
    pub(crate) is_sweep: bool,
    pub(crate) is_contended: bool,
    /// The least that any task in the cell asks for.
    pub(crate) least_in_cell: [i64; 3],
    /// Another thread has placed something lately.
    pub(crate) has_rival: bool,
    /// The last two queues that have been given room.
    pub(crate) served: [QueueId; 2],
    pub(crate) threads: u16,
    pub(crate) plan: Plan,
}

impl Round<'_> {
    /// The replica, with this round's drafts counted as taken.
    #[inline]
    pub fn state(&self) -> &State {
        self.replica.state()
    }

    pub fn now(&self) -> Time {
        self.now
    }

    /// How many its scheduler has.
    pub fn threads(&self) -> u16 {
        self.threads
    }

    pub fn is_rehearsal(&self) -> bool {
        self.walk.is_rehearsal
    }

    #[inline]
    pub fn line(&self, id: LineId) -> &Line {
        self.backlog.line(id)
    }

    #[inline]
    pub fn is_spent(&self) -> bool {
        self.budget == 0
    }

    /// Drafts up to `most` tasks of the line's first job, or all of a gang, and returns how many.
    /// If one cannot start, the line closes and keeps the reason.
    #[inline]
    pub fn place(&mut self, line: LineId, most: u32) -> u32 {
        let head = self.line(line).head().filter(|_| self.line(line).is_open() && !self.is_spent());
        head.map_or(0, |head| self.place_stage(line, head.stage, most))
    }

    #[inline]
    fn place_stage(&mut self, line: LineId, stage: StageId, most: u32) -> u32 {
        let mark = self.replica.drafted().len();
        let undrafted = self.backlog.undrafted(stage);
        let jobs =
            if self.walk.is_rehearsal { self.plan.standing.len() } else { self.plan.transactions.len() };
        let is_last_job = jobs + 1 >= self.most_jobs;
        let most = if is_last_job { undrafted } else { most.min(undrafted) };
        let most = most.min(self.budget.try_into().unwrap_or(u32::MAX));
        let is_gang = self.job(stage).gang;
        let result = match (self.walk.is_rehearsal, is_gang) {
            (true, _) => self.rehearse(line, stage, most),
            (false, true) => self.draft_gang(stage),
            (false, false) => self.draft_tasks(stage, most),
        };
        let drafted = self.replica.drafted().len() - mark;
        if drafted > 0 {
            self.budget = if is_last_job { 0 } else { self.budget.saturating_sub(drafted) };
            self.claim_drafts(line, stage, mark, if is_gang { undrafted } else { drafted as u32 });
        }
        match result {
            Err(_) if self.walk.is_rehearsal => self.backlog.line_mut(line).is_open = false,
            Err(wait) => self.park(line, stage, wait),
            Ok(()) => {}
        }
        drafted as u32
    }

    /// Moves the line's first job back, unless that has been done since it last changed. Says whether it has.
    pub fn rerank(&mut self, line: LineId, ranking: impl FnOnce(&Candidate<'_>) -> Ranked) -> bool {
        let head = self.line(line).head();
        head.is_some_and(|head| self.backlog.rerank(self.replica.state(), head.stage, self.now, ranking))
    }

    /// How far from its input the line's next task would start, if it has input and there is room.
    pub fn distance(&mut self, line: LineId) -> Option<Distance> {
        let (line, state) = (self.backlog.line(line), self.replica.state());
        let stage = line
            .head()
            .filter(|_| line.likeness.has_preference && line.is_open() && !self.walk.is_rehearsal)?
            .stage;
        let job = state.job(stage.job)?;
        let (room, ask) = (state.room(), &job.ask(stage.stage, self.now));
        let gate = Gate { room, ask, avoid: &[], heeds_load: self.chooser.heeds_load() };
        self.chooser.may_fit(room, ask.shape).then(|| {
            let spot = self.locality.find(room, job, stage.stage, |node| gate.admit(node));
            spot.map_or(Distance::Anywhere, |spot| spot.distance)
        })
    }

    /// Room that is held for a task, or has been cleared for it, is not passed up.
    pub(crate) fn may_hold_out(&self, stage: StageId) -> bool {
        self.backlog.habits.waits_for_input && !self.has_hold(stage)
    }

    /// Whether its next task would. By cost, a guarantee is a bound that no read outweighs.
    fn waits_for_input(&self, stage: StageId) -> bool {
        self.may_hold_out(stage)
            && (self.backlog.habits.patience == Patience::ByOdds || !self.is_under_guarantee(stage))
    }

    /// Whether its queue, or one above that, has less than it is guaranteed.
    fn is_under_guarantee(&self, stage: StageId) -> bool {
        let ledger = self.state().room().ledger();
        ledger.layout().ancestry(self.job(stage).queue).any(|(id, queue)| {
            id != QueueId::ROOT
                && queue.guarantee.is_some()
                && matches!(ledger.standing(id), Standing::Under(_))
        })
    }

    fn has_hold(&self, stage: StageId) -> bool {
        self.state().room().hold(stage).is_some() || self.plan.holds.contains(&stage)
    }

    #[inline]
    fn job(&self, stage: StageId) -> &Job {
        self.state().job(stage.job).expect("a waiting job is in the replica")
    }

    /// The nodes that the commit keeps refusing, with their number, and then those where the stage's tasks have failed.
    #[inline]
    fn avoided(&self, id: StageId) -> (Vec<NodeId>, usize) {
        let stage = self.job(id).stage(id.stage);
        let shunned = self.shunned.iter().filter(|shunned| shunned.shape == stage.shape);
        let mut avoid: Vec<NodeId> = shunned.map(|shunned| shunned.node).collect();
        let refused = avoid.len();
        avoid.extend_from_slice(stage.suspects());
        (avoid, refused)
    }

    #[inline]
    fn draft_tasks(&mut self, stage: StageId, tasks: u32) -> Result<(), Wait> {
        let (job, (avoid, must_avoid)) = (self.job(stage), self.avoided(stage));
        let ask = job.ask(stage.stage, self.now);
        let all_shunned = self.shunned;
        let shunned = || all_shunned.iter().filter(|shunned| shunned.shape == ask.shape);
        let profile = job.stage(stage.stage).profile();
        let is_particular = has_preference(job, stage.stage) && !self.walk.is_survey;
        for drafted in 0..tasks {
            self.state().room().within_limits(&ask).map_err(Wait::Limit)?;
            let mut avoid = &avoid[..];
            let charge = loop {
                let (state, heeds_load) = (self.replica.state(), self.chooser.heeds_load());
                let gate = Gate { room: state.room(), ask: &ask, avoid, heeds_load };
                let charge = match is_particular {
                    _ if self.affinity.is_some() => self.choose_suited(&ask, avoid, drafted)?,
                    false => self.chooser.choose(&gate, profile),
                    true => {
                        let waits = self.waits_for_input(stage).then_some(self.now);
                        choose_near(
                            state,
                            &gate,
                            (self.chooser, None),
                            self.locality,
                            waits,
                            &mut self.plan.picks,
                        )?
                    }
                };
                match charge {
                    None if avoid.len() > must_avoid => avoid = &avoid[..must_avoid],
                    charge => break charge,
                }
            };
            let no_node = || {
                shunned()
                    .next()
                    .map_or(Wait::NoRoom, |first| Wait::Refused(first.refusal.clone(), first.until))
            };
            let charge = charge.ok_or_else(no_node)?;
            self.replica.draft(ask, charge);
            if let Some(affinity) = &mut self.affinity {
                affinity.draft(&ask, charge, self.now, self.replica.state(), &mut self.backlog.surcharges);
            }
        }
        Ok(())
    }

    fn draft_gang(&mut self, first: StageId) -> Result<(), Wait> {
        let mark = self.replica.drafted().len();
        let mut stages = must_start(self.job(first), first.stage).into_iter();
        // Most gangs that wait are too wide for what is free, and counting that is quicker than drafting them.
        let (room, ask) = (self.replica.state().room(), self.job(first).ask(first.stage, self.now));
        if !room.ledger().is_limited(ask.account)
            && !self.chooser.may_fit_all(room, ask.shape, self.backlog.undrafted(first))
        {
            return Err(Wait::NoRoom);
        }
        let result =
            stages.try_for_each(|(stage, tasks)| self.draft_tasks(StageId { stage, ..first }, tasks));
        if result.is_err() && self.replica.drafted().len() > mark {
            let charges = self.replica.drafted()[mark..].iter().filter_map(|(_, charge)| *charge);
            self.chooser.note_freed(charges.map(|charge| charge.node));
            self.replica.undo_draft(mark);
            self.chooser.refresh(self.replica.state().room());
            if let Some(affinity) = &mut self.affinity {
                affinity.undo_draft(mark, self.replica.state().room(), &mut self.backlog.surcharges);
                affinity.recount(self.replica.state().room());
            }
        }
        result
    }

    /// Turns the draft from `mark` on, which covers `tasks` of the line's first stage, into claims.
    #[inline]
    fn claim_drafts(&mut self, line: LineId, stage: StageId, mark: usize, tasks: u32) {
        let (state, drafts) = (self.replica.state(), &self.replica.drafted()[mark..]);
        let job = state.job(stage.job).expect("a waiting job is in the replica");
        if !self.walk.is_rehearsal && !self.walk.is_survey {
            self.backlog.line_mut(line).last_progress = self.now;
        }
        let transaction = self.backlog.note_drafted(state, job, stage.stage, tasks, self.now);
        if self.walk.is_rehearsal {
            return self.stand(line, stage, tasks);
        } else if self.walk.is_survey {
            return;
        }
        let transactions = &mut self.plan.transactions;
        let at = *transaction.get_or_insert_with(|| {
            transactions.push(Transaction { job: stage.job, ..Transaction::default() });
            transactions.len() - 1
        });
        let claim = |(ask, charge): &(Ask, Option<Charge>)| {
            let node = charge.expect("only a rehearsal drafts without nodes").node;
            Claim { stage: ask.stage.stage, task: Pick::Next, node }
        };
        let claims = &mut transactions[at].claims;
        claims.extend(drafts.iter().map(claim));
        while let Some(pick) = self.plan.picks.pop() {
            let at = claims.len() - drafts.len() + self.plan.picks.len();
            claims[at].task = pick;
        }
    }

    pub(crate) fn park(&mut self, id: LineId, stage: StageId, wait: Wait) {
        let (state, epoch) = (self.replica.state(), self.chooser.node_epoch());
        let line = self.backlog.line_mut(id);
        let is_placeable = match line.placeable {
            Some((judged, answer)) if judged == epoch => answer,
            _ => {
                let job = state.job(stage.job).expect("a waiting job is in the replica");
                obstacle(state, job, stage.stage, |node| node.status.state() == NodeState::Ready).is_none()
            }
        };
        line.placeable = Some((epoch, is_placeable));
        line.close(if is_placeable { wait } else { Wait::Unplaceable });
    }
}

/// As near to its input as there is room. Given the time, it passes up room for as long as that is likely to pay.
#[inline(never)]
fn choose_near(
    state: &State,
    gate: &Gate<'_>,
    (chooser, affinity): (&mut Chooser, Option<&mut Affinity>),
    locality: &mut Locality,
    waits: Option<Time>,
    picks: &mut Vec<Pick>,
) -> Result<Option<Charge>, Wait> {
    let (StageId { job, stage: index }, room) = (gate.ask.stage, state.room());
    let job = state.job(job).expect("a waiting job is in the replica");
    if !chooser.may_fit(room, gate.ask.shape) {
        return Ok(None);
    }
    let stage = job.stage(index);
    let far = |charge| Spot { charge, task: None, distance: Distance::Anywhere };
    let spot = match (locality.find(room, job, index, |node| gate.admit(node)), affinity) {
        (None, None) => chooser.choose(gate, stage.profile()).map(far),
        (None, Some(affinity)) => affinity.choose(gate, stage.profile(), None, state.time())?.map(far),
        (Some(near), None) => Some(near),
        (Some(near), Some(affinity)) => {
            Some(suiting::weigh_input(near, (state, job), gate, affinity, locality)?)
        }
    };
    let Some(spot) = spot else { return Ok(None) };
    if let Some(until) = waits.and_then(|now| locality.passes_up(room, job, index, &spot, now)) {
        return Err(Wait::FarFromInput(until));
    }
    picks.extend(locality.take(job, index, &spot));
    Ok(Some(spot.charge))
}
