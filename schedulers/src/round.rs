//! One round of decisions: what a policy sees, and the calls with which it builds a proposal.

use ohm_cellstate::{
    Ask, Charge, Claim, HoldRequest, Job, NodeId, NodeState, Pick, QueueId, Refusal, Replica, ShapeId,
    StageId, StandingClaim, State, Time, Transaction,
};
use rustc_hash::FxHashSet;

use crate::backlog::Backlog;
use crate::chooser::Chooser;
use crate::placeable::{must_start, obstacle};
use crate::scheduler::PATIENCE;
use crate::{Line, LineId, Wait};

/// Holds cost every placement in the cell a check, so one thread may not take them all.
const HOLDS_PER_THREAD: usize = 8;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holding {
    InForce,
    /// It is in this round's proposal. The next round knows when it starts, and so what may pass it.
    Requested,
    Impossible,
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
    /// Every task is given room without a node, and becomes a standing claim.
    pub(crate) is_rehearsal: bool,
    /// No node has room for even the smallest waiting task.
    pub(crate) is_full: bool,
    /// Holds that are in force are asked for again, so that they do not lapse.
    pub(crate) renews_holds: bool,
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
        let Some(head) = self.line(line).head().filter(|_| self.line(line).is_open() && !self.is_spent())
        else {
            return 0;
        };
        let (stage, mark) = (head.stage, self.replica.drafted().len());
        let undrafted = self.backlog.undrafted(stage);
        let jobs = if self.is_rehearsal { self.plan.standing.len() } else { self.plan.transactions.len() };
        let is_last_job = jobs + 1 >= self.most_jobs;
        let most = if is_last_job { undrafted } else { most.min(undrafted) };
        let most = most.min(self.budget.try_into().unwrap_or(u32::MAX));
        let is_gang = self.job(stage).gang;
        let result = match (self.is_rehearsal, is_gang) {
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
            Err(_) if self.is_rehearsal => self.backlog.line_mut(line).is_open = false,
            Err(wait) => self.park(line, stage, wait),
            Ok(()) => {}
        }
        drafted as u32
    }

    /// Whether the line's first job has a hold that this round has not used up.
    pub fn is_held(&self, line: LineId) -> bool {
        let is_held = |stage| self.state().room().hold(stage).is_some() && !self.backlog.has_drafted(stage);
        self.line(line).head().is_some_and(|head| is_held(head.stage))
    }

    /// Wants a hold for the first job of a blocked line. One that no round wants any more is given up.
    pub fn hold(&mut self, line: LineId) -> Holding {
        if !self.is_rehearsal {
            self.want_hold(line);
        }
        match self.line(line).head().is_some_and(|head| self.plan.holds.contains(&head.stage)) {
            true if self.is_held(line) => Holding::InForce,
            true => Holding::Requested,
            false => Holding::Impossible,
        }
    }

    fn want_hold(&mut self, line: LineId) {
        let Some(stage) = self.line(line).head().map(|head| head.stage) else { return };
        if self.plan.holds.contains(&stage)
            || self.now < self.line(line).unholdable_until
            || self.plan.holds.len() >= HOLDS_PER_THREAD
        {
            return;
        }
        self.plan.holds.push(stage);
        if !self.is_held(line) || self.renews_holds {
            let job = self.job(stage);
            let tasks = if job.gang { job.ready_tasks(stage.stage) } else { 1 };
            let nodes =
                self.chooser.hold_nodes(self.replica.state().room(), self.backlog.line(line).shape(), tasks);
            // After the claims, so that it is planned around them and not ended by one of its own stage.
            let hold = Some(Box::new(HoldRequest { stage: stage.stage, nodes, evictions: Vec::new() }));
            self.plan.transactions.push(Transaction { job: stage.job, hold, ..Transaction::default() });
        }
    }

    #[inline]
    fn job(&self, stage: StageId) -> &Job {
        self.state().job(stage.job).expect("a waiting job is in the replica")
    }

    #[inline]
    fn draft_tasks(&mut self, stage: StageId, tasks: u32) -> Result<(), Wait> {
        let job = self.job(stage);
        let ask = job.ask(stage.stage, self.now);
        let shunned = || self.shunned.iter().filter(|shunned| shunned.shape == ask.shape);
        let mut avoid: Vec<NodeId> = shunned().map(|shunned| shunned.node).collect();
        let must_avoid = avoid.len();
        avoid.extend_from_slice(job.stage(stage.stage).suspects());
        for _ in 0..tasks {
            let room = self.replica.state().room();
            room.within_limits(&ask).map_err(Wait::Limit)?;
            let mut avoided = &avoid[..];
            let charge = loop {
                match self.chooser.choose(room, &ask, avoided) {
                    None if avoided.len() > must_avoid => avoided = &avoided[..must_avoid],
                    charge => break charge,
                }
            };
            let no_node = || {
                shunned()
                    .next()
                    .map_or(Wait::NoRoom, |first| Wait::Refused(first.refusal.clone(), first.until))
            };
            self.replica.draft(ask, charge.ok_or_else(no_node)?);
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
        }
        result
    }

    fn rehearse(&mut self, line: LineId, stage: StageId, tasks: u32) -> Result<(), Wait> {
        // Whatever the policy, the line that it would serve first in each queue is not passed over for ever.
        let blocked = self.backlog.line(line);
        if blocked.unholdable_until <= self.now
            && self.plan.rehearsed.insert(blocked.queue())
            && blocked.last_progress + PATIENCE <= self.now
        {
            self.want_hold(line);
        }
        if self.job(stage).gang {
            // It can have no standing claim, but it has had its turn.
            self.budget -= 1;
            return Err(Wait::NoRoom);
        }
        let ask = self.job(stage).ask(stage.stage, self.now);
        for _ in 0..tasks {
            self.state().room().within_limits(&ask).map_err(Wait::Limit)?;
            self.replica.draft_unplaced(ask);
        }
        Ok(())
    }

    /// Turns the draft from `mark` on, which covers `tasks` of the line's first stage, into claims.
    #[inline]
    fn claim_drafts(&mut self, line: LineId, stage: StageId, mark: usize, tasks: u32) {
        let (state, drafts) = (self.replica.state(), &self.replica.drafted()[mark..]);
        let job = state.job(stage.job).expect("a waiting job is in the replica");
        if !self.is_rehearsal {
            self.backlog.line_mut(line).last_progress = self.now;
        }
        let transaction = self.backlog.note_drafted(job, stage.stage, tasks, state.room().ledger());
        if self.is_rehearsal {
            match self.plan.standing.last_mut().filter(|last| last.stage == stage) {
                Some(last) => last.tasks += tasks,
                None => self.plan.standing.push(StandingClaim { stage, tasks, nodes: None }),
            }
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
        transactions[at].claims.extend(drafts.iter().map(claim));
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
