//! What an agent's messages do to the cell, and how each is answered once that is on disk.

use std::sync::Arc;

use ohm_cellstate::{AttemptId, Time};

use super::links::{self, Link};
use super::recorder::{Editor, RecorderHandle};
use crate::protocol::{Ended, Hello, Order, Reading, ToAgent};

pub fn hello(recorder: &RecorderHandle, link: &Arc<Link>, hello: Hello) {
    let (joining, welcomed) = (link.clone(), link.clone());
    recorder.tell(
        move |editor| links::join(editor, &joining, hello),
        move |joined, durable| match joined {
            Ok(joined) => links::welcome(durable, &welcomed, joined),
            Err(refusal) => welcomed.send([refusal]),
        },
    );
}

/// By way of the recorder, so that its answer follows the welcome or the refusal.
pub fn heartbeat(recorder: &RecorderHandle, link: &Arc<Link>, sent: Time, reading: Reading) {
    link.telemetry.lock().load = Some(reading.load_average);
    let (reporting, answered) = (link.clone(), link.clone());
    recorder.tell(
        move |editor| links::report_load(editor, &reporting, reading.load),
        move |(), _| answered.send([ToAgent::Heard { sent }]),
    );
}

/// The agent may forget those that the cell has taken. One that came on a replaced link was not, and comes again.
pub fn results(recorder: &RecorderHandle, link: &Arc<Link>, results: Vec<Ended>) {
    let mut attempts = Vec::from_iter(results.iter().map(|ended| ended.attempt));
    let (reporting, answered) = (link.clone(), link.clone());
    recorder.tell(
        move |editor| {
            editor.cell_and_links(|cell, links| links::apply_results(cell, links, &reporting, results))
        },
        move |(), durable| {
            attempts.retain(|attempt| durable.state.attempt(*attempt).is_none());
            answered.send([ToAgent::Order(Order::Forget(attempts))]);
        },
    );
}

/// These attempts ask to put their output in place.
pub fn candidates(recorder: &RecorderHandle, link: &Arc<Link>, candidates: Vec<AttemptId>) {
    let (asking, answered) = (link.clone(), link.clone());
    let choose = move |editor: &mut Editor<'_>| {
        editor.cell_and_links(|cell, links| {
            for id in &candidates {
                if links.speaks_for(&asking, cell, *id) {
                    cell.declare_winner(*id);
                }
            }
        });
        candidates
    };
    recorder.tell(choose, move |candidates, durable| {
        let verdict = |id| match durable.state.attempt(id).filter(|attempt| attempt.counts()) {
            None => Some(Order::Discard(id)),
            // If not, it came on a replaced link, and comes again.
            Some(attempt) => attempt.has_won.then_some(Order::Publish(id)),
        };
        answered.send(candidates.into_iter().filter_map(verdict).map(ToAgent::Order));
    });
}

pub fn hang_up(recorder: &RecorderHandle, link: Arc<Link>, last_contact: Time) {
    recorder.tell(move |editor| links::leave(editor, &link, last_contact), |(), _| {});
}
