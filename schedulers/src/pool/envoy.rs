//! The link to the cell of a scheduler that decides in another process.

use std::sync::Arc;

use crossbeam::channel::Receiver;
use ohm_cellstate::{
    Cell, Change, NodeId, NodeState, Proposal, Receipt, Refusal, Replica, Span, State, Time,
};

use super::{Guarded, Post, RoundReport, RoundTiming, SharedCell};
use crate::{Incidents, Seating, Update};

/// Whatever is derived from an [`Envoy`]'s replica.
pub trait Follower {
    /// Sees each run of like changes, with the state from before it.
    fn observe(&mut self, run: &[Change], before: &State);

    /// The replica is a new copy, so some changes have gone unseen.
    fn restart(&mut self);
}

/// Keeps a replica for an outside process, and commits for it. Its owner gives it a thread.
pub struct Envoy {
    seating: Seating,
    replica: Replica,
    post: Post,
    incidents: Incidents,
}

impl Envoy {
    /// Stands in a claim for a node that the cell does not have.
    pub const NO_NODE: NodeId = NodeId(u32::MAX);

    pub fn new(shared: &Arc<SharedCell>, seating: Seating) -> Self {
        let build = |cell: &Cell| (cell.replica(seating.scope()), seating.id.scheduler);
        let ((replica, _), post) = Post::take(shared, build, |(_, id)| *id);
        Self { seating, replica, post, incidents: Incidents::default() }
    }

    pub fn seating(&self) -> &Seating {
        &self.seating
    }

    pub fn state(&self) -> &State {
        self.replica.state()
    }

    pub fn now(&self) -> Time {
        self.post.shared.clock.now()
    }

    /// Has a message when it should [catch up](Envoy::catch_up).
    pub fn wakes(&self) -> &Receiver<impl Sized + use<>> {
        &self.post.calls
    }

    /// Says whether something has happened since the last call that would wake a scheduler's thread.
    /// Unless someone `is_waiting` to hear of that, freed room does not wake this one.
    pub fn catch_up(&mut self, follower: &mut impl Follower, is_waiting: bool) -> bool {
        let wants_room = self.state().has_ready_tasks();
        let (news, update) = self.post.shared.locked(|guarded| {
            let mailbox = guarded.mailbox(self.post.mailbox);
            mailbox.sleeps = Some(wants_room && is_waiting);
            (std::mem::take(&mut mailbox.news), self.fetch(guarded))
        });
        self.apply(update, follower);
        news.concerns(self.seating.id.scheduler, wants_room)
    }

    /// Commits what `draft` makes, and reports that as a round in which the process has `thought` for so long.
    /// `draft` runs with the cell locked, so the ids that it looks up still mean the same in the commit.
    pub fn commit(
        &mut self,
        follower: &mut impl Follower,
        thought: Span,
        draft: impl FnOnce(&Cell) -> Proposal,
    ) -> (Proposal, Receipt) {
        let shared = self.post.shared.clone();
        shared.observer.pace();
        let began = shared.clock.now();
        let (proposal, mut receipt, lag, update) = shared.locked(|guarded| {
            guarded.cell.advance(shared.clock.now());
            let proposal = draft(&guarded.cell);
            let lag = guarded.cell.state().version().since(proposal.seen);
            let receipt = guarded.cell.commit(&proposal);
            shared.publish(guarded);
            (proposal, receipt, lag, self.fetch(guarded))
        });
        let timing = RoundTiming { deciding: thought, committing: shared.clock.now() - began, lag };
        self.apply(update, follower);
        // The commit tests limits first, and whoever hears of a lost race looks up its node.
        let losses = receipt.verdicts.iter_mut().flat_map(|verdict| &mut verdict.losses);
        for loss in losses.filter(|loss| loss.claim.node == Self::NO_NODE && loss.refusal.is_race()) {
            loss.refusal = Refusal::NodeClosed(NodeState::Removed);
        }
        shared.observer.round_ended(&RoundReport {
            seating: &self.seating,
            state: self.replica.state(),
            proposal: &proposal,
            receipt: &receipt,
            incidents: std::mem::take(&mut self.incidents),
            busy: thought + (shared.clock.now() - began),
            timing,
        });
        (proposal, receipt)
    }

    /// Takes down its standing claims.
    pub fn stand_down(&self) {
        self.post.shared.edit(|cell| cell.commit(&Proposal { by: self.seating.id, ..Proposal::default() }));
    }

    fn fetch(&self, guarded: &mut Guarded) -> Update {
        guarded.fetch(self.post.mailbox, |cell| match cell.changes_since(self.state().version()) {
            Some(batches) => Update::Batches(batches.cloned().collect()),
            None => Update::Copy(Box::new(cell.replica(self.seating.scope())), Vec::new()),
        })
    }

    fn apply(&mut self, update: Update, follower: &mut impl Follower) {
        match update {
            Update::Batches(batches) => {
                for batch in batches {
                    self.replica.catch_up(&batch, |run, before| follower.observe(run, before));
                }
            }
            Update::Copy(replica, _) => {
                self.incidents.resyncs += 1;
                self.replica = *replica;
                follower.restart();
            }
        }
    }
}
