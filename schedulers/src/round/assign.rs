//! For a policy that plans many tasks together: a survey of who is due the free room, and drafts at chosen sites.

use ohm_cellstate::{StageId, TaskIndex};
use rustc_hash::FxHashMap;

use super::Walk;
use crate::Round;
use crate::chooser::Gate;
use crate::locality::{Site, Spot};

/// A stage's part of the room that is free.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Quota {
    pub stage: StageId,
    /// By the fair shares.
    pub tasks: u32,
    /// Those of them that are within a guarantee.
    pub guaranteed: u32,
}

impl Round<'_> {
    /// Takes the turns for up to `most` tasks with no regard to their input, says who got how many, in the order of
    /// their first turns, and undoes it all. Nothing may have been drafted yet. A stage with a cap takes no more.
    pub(crate) fn survey(&mut self, most: usize, mut caps: FxHashMap<StageId, u32>) -> Vec<Quota> {
        let limits = (self.budget, self.most_jobs);
        (self.budget, self.most_jobs, self.walk.is_survey) = (most, usize::MAX, true);
        while let Some(user) = self.next_user() {
            match self.front(user).and_then(|(head, _)| caps.get_mut(&head.stage)) {
                None => self.serve(user),
                Some(0) => self.pass(user),
                Some(left) => {
                    *left -= 1;
                    self.serve_one(user);
                }
            }
        }
        self.close_shortlist();
        (self.budget, self.most_jobs) = limits;
        self.plan.passed.clear();
        self.walk = Walk::default();
        let quotas = self.take_back_drafts();
        for at in 0..self.backlog.walked.len() {
            self.backlog.turns.note_change(self.backlog.walked[at]);
        }
        self.backlog.refresh(self.replica.state(), self.now);
        self.backlog.update_turns(self.replica.state());
        quotas
    }

    fn take_back_drafts(&mut self) -> Vec<Quota> {
        let (mut quotas, mut places) = (Vec::<Quota>::new(), FxHashMap::default());
        for (ask, _) in self.replica.drafted() {
            let at = *places.entry(ask.stage).or_insert_with(|| {
                quotas.push(Quota { stage: ask.stage, tasks: 0, guaranteed: 0 });
                quotas.len() - 1
            });
            quotas[at].tasks += 1;
        }
        self.chooser
            .note_freed(self.replica.drafted().iter().filter_map(|(_, charge)| Some(charge.as_ref()?.node)));
        while let Some(&(ask, _)) = self.replica.drafted().last() {
            self.replica.undo_draft(self.replica.drafted().len() - 1);
            quotas[places[&ask.stage]].guaranteed += u32::from(self.is_under_guarantee(ask.stage));
        }
        self.chooser.refresh(self.replica.state().room());
        quotas
    }

    /// Whether the proposal has space for another task of the stage.
    pub(crate) fn can_take(&self, stage: StageId) -> bool {
        !self.is_spent() && (self.plan.transactions.len() < self.most_jobs || self.backlog.has_drafted(stage))
    }

    /// Ends the round here. Another follows at once if it has drafted anything.
    pub(crate) fn adjourn(&mut self) {
        self.budget = 0;
    }

    /// [`Round::place`] for a stage that need not be first in its line. The turns must be updated afterwards.
    pub(crate) fn place_out_of_turn(&mut self, stage: StageId, most: u32) -> u32 {
        let Some(job) = self.state().job(stage.job) else { return 0 };
        let (user, line) = (job.account, self.backlog.line_of(stage, job.gang));
        let Some(line) = line.filter(|_| self.backlog.undrafted(stage) > 0) else { return 0 };
        self.backlog.turns.note_change(user);
        self.place_stage(line, stage, most)
    }

    /// Drafts a task at a site, out of turn, unless it has stopped waiting or the room has gone.
    /// A claim so made has no fallback, which would be far from its input.
    pub(crate) fn assign(&mut self, stage: StageId, task: Option<TaskIndex>, site: Site) {
        let Some(line) = self.backlog.line_of(stage, false).filter(|_| self.backlog.undrafted(stage) > 0)
        else {
            return;
        };
        let ((avoid, _), state) = (self.avoided(stage), self.replica.state());
        let job = state.job(stage.job).expect("a waiting job is in the replica");
        let (own, room, ask) = (job.stage(stage.stage), state.room(), job.ask(stage.stage, self.now));
        if room.within_limits(&ask).is_err()
            || task
                .is_some_and(|task| !own.waiting.contains(task) || self.locality.is_taken(stage.task(task)))
        {
            return;
        }
        let gate = Gate { room, ask: &ask, avoid: &avoid, heeds_load: self.chooser.heeds_load() };
        let charge = match site {
            Site::Anywhere => self.chooser.choose(&gate, own.profile()),
            _ => self.locality.admit_at(room, job, stage.stage, site, |node| gate.admit(node)),
        };
        let Some(charge) = charge else { return };
        self.plan.picks.extend(self.locality.take(
            job,
            stage.stage,
            &Spot { charge, task, distance: site.distance() },
        ));
        self.plan.pinned.extend((site != Site::Anywhere).then_some(stage.job));
        self.backlog.turns.note_change(ask.account);
        self.replica.draft(ask, charge);
        self.budget -= 1;
        self.claim_drafts(line, stage, self.replica.drafted().len() - 1, 1);
    }
}
