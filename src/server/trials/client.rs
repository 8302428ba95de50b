//! What users and operators ask of the server. A request that is not answered is not repeated.

use std::sync::Arc;

use ohm_cellstate::{Archive, Cell, JobId, Rejected, Target};
use parking_lot::Mutex;

use super::dice::Dice;
use super::witness::{Sight, Witness};
use super::work::{self, Order};
use crate::server::recorder::{Editor, RecorderHandle};

pub struct Client {
    witness: Witness,
    /// Those that have been acknowledged, and whether each is a service.
    jobs: Arc<Mutex<Vec<(JobId, bool)>>>,
}

impl Client {
    pub fn new(witness: &Witness) -> Self {
        Self { witness: witness.clone(), jobs: Arc::default() }
    }

    fn any_job(&self, dice: &mut Dice) -> Option<(JobId, bool)> {
        let jobs = self.jobs.lock();
        (!jobs.is_empty()).then(|| dice.pick(&jobs))
    }

    pub fn submit(&self, server: &RecorderHandle, dice: &mut Dice) {
        let parent = self.any_job(dice).filter(|(_, is_service)| !is_service).map(|(id, _)| id);
        let (Order { specs, is_service, may_fail }, user) =
            (work::job(dice, parent), dice.pick(&["ann", "bob"]));
        let (witness, jobs) = (self.witness.clone(), self.jobs.clone());
        let submit = move |editor: &mut Editor<'_>| {
            let archive = editor.store().archive_of(parent).unwrap();
            editor.cell(|cell| cell.submit(&user.into(), specs, &archive)).unwrap()[0]
        };
        server.tell(submit, move |id, _| {
            witness.note_acknowledged(id, may_fail);
            jobs.lock().push((id, is_service));
        });
    }

    /// Cancels, retries or scales some job. The cell may well refuse.
    pub fn meddle(&self, server: &RecorderHandle, dice: &mut Dice) {
        let Some((job, is_service)) = self.any_job(dice) else { return };
        let (count, witness) = (dice.roll(1..=3), self.witness.clone());
        match dice.roll(0..=2) {
            0 => self.cancel(server, job),
            1 if is_service => act(server, job, move |cell, target, _| cell.scale(target, count)),
            _ => act(server, job, move |cell, target, archive| {
                cell.retry(target, archive).map(|_| witness.saw(Sight::Retry))
            }),
        }
    }

    pub fn cancel(&self, server: &RecorderHandle, job: JobId) {
        self.witness.note_cancel(job);
        act(server, job, Cell::cancel);
    }
}

fn act(
    server: &RecorderHandle,
    job: JobId,
    action: impl FnOnce(&mut Cell, Target, &Archive) -> Result<(), Rejected> + Send + 'static,
) {
    let edit = move |editor: &mut Editor<'_>| {
        let archive = editor.store().archive_around(job, editor.state(), true).unwrap();
        _ = editor.cell(|cell| action(cell, job.into(), &archive));
    };
    server.tell(edit, |(), _| {});
}
