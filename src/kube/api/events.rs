//! Events about pods, in `events.k8s.io/v1`.

use std::hash::BuildHasher;

use http::StatusCode;
use jiff::Timestamp;
use ohm_cellstate::Name;
use rustc_hash::{FxBuildHasher, FxHashMap};
use serde_json::json;

use super::ObjectRef;
use super::connection::{Call, Purpose};
use super::failure::Failure;
use super::term::Mandate;
use crate::kube::objects::Uid;

const MAX_NOTE_BYTES: usize = 1024;
const MAX_NAME_BYTES: usize = 253;
const MAX_INSTANCE_BYTES: usize = 128;
/// At least so many of the latest failures are remembered, and at most twice as many.
const REMEMBERED_FAILURES: usize = 8192;

#[derive(Hash)]
pub enum Note {
    Scheduled { node: Name },
    FailedScheduling(String),
    Preempted(String),
}

pub struct Event {
    pub pod: ObjectRef,
    pub note: Note,
    series: Series,
    latest: Timestamp,
}

#[derive(Clone, Copy)]
struct Series {
    /// Also names the object, so that one that is sent twice is stored once.
    first: Timestamp,
    count: u32,
}

impl Event {
    pub fn new(pod: ObjectRef, note: Note) -> Self {
        let now = Timestamp::now();
        Self { pod, note, series: Series { first: now, count: 1 }, latest: now }
    }

    fn name(&self) -> String {
        let suffix = format!(".{:x}", self.series.first.as_nanosecond());
        format!("{}{suffix}", cut(&self.pod.name, MAX_NAME_BYTES - suffix.len()).trim_end_matches(['-', '.']))
    }

    pub async fn write(&self, mandate: &Mandate) -> Result<(), Failure> {
        let ObjectRef { namespace, name: pod, uid } = &self.pod;
        let (name, events) = (self.name(), format!("/apis/events.k8s.io/v1/namespaces/{namespace}/events"));
        let series = (self.series.count > 1).then(
            || json!({ "count": self.series.count, "lastObservedTime": format!("{:.6}", self.latest) }),
        );
        if series.is_some() {
            let patch = Call::patch(Purpose::Event, format!("{events}/{name}"), &json!({ "series": series }));
            match mandate.write(patch).await {
                // It has expired, or the first of the series was never written.
                Err(failure) if failure.is_missing() => {}
                written => return written,
            }
        }
        let (kind, reason, action, note) = match &self.note {
            Note::Scheduled { node } => {
                ("Normal", "Scheduled", "Binding", &format!("Successfully assigned {} to {node}", self.pod))
            }
            Note::FailedScheduling(why) => ("Warning", "FailedScheduling", "Scheduling", why),
            Note::Preempted(why) => ("Normal", "Preempted", "Preempting", why),
        };
        let instance = format!("ohm-{}", rustix::system::uname().nodename().to_string_lossy());
        let event = json!({
            "apiVersion": "events.k8s.io/v1",
            "kind": "Event",
            "metadata": { "namespace": namespace, "name": name },
            "regarding":
                { "apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": pod, "uid": uid.to_string() },
            "type": kind,
            "reason": reason,
            "action": action,
            "note": cut(note, MAX_NOTE_BYTES),
            "eventTime": format!("{:.6}", self.series.first),
            "series": series,
            "reportingController": "ohm",
            "reportingInstance": cut(&instance, MAX_INSTANCE_BYTES),
        });
        match mandate.write(Call::post(Purpose::Event, events, &event)).await {
            Err(failure) if failure.is(StatusCode::CONFLICT) => Ok(()),
            written => written,
        }
    }
}

fn cut(text: &str, max_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(max_bytes)]
}

/// Recent failures by pod and hash of the note, in two generations.
#[derive(Default)]
pub struct Repeats {
    newer: FxHashMap<(Uid, u64), Series>,
    older: FxHashMap<(Uid, u64), Series>,
}

impl Repeats {
    /// Makes the event the next of a series, if its pod has lately failed in the same words.
    pub fn fold(&mut self, event: &mut Event) {
        if !matches!(event.note, Note::FailedScheduling(_)) {
            return;
        }
        let key = (event.pod.uid.clone(), FxBuildHasher.hash_one(&event.note));
        if let Some(earlier) = self.newer.get(&key).or_else(|| self.older.get(&key)) {
            event.series = Series { count: earlier.count.saturating_add(1), ..*earlier };
        }
        if self.newer.len() >= REMEMBERED_FAILURES {
            self.older = std::mem::take(&mut self.newer);
        }
        self.newer.insert(key, event.series);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failure(name: &str, number: usize, why: &str) -> Event {
        let pod = json!({ "name": name, "uid": format!("00000000-0000-4000-8000-{number:012}") });
        Event::new(serde_json::from_str(&pod.to_string()).unwrap(), Note::FailedScheduling(why.into()))
    }

    #[test]
    fn repeats_form_a_series_until_they_are_forgotten() {
        let mut repeats = Repeats::default();
        let mut count = |number, why| {
            let mut event = failure("web", number, why);
            repeats.fold(&mut event);
            event.series.count
        };
        assert_eq!([count(0, "cpu"), count(0, "memory"), count(1, "cpu"), count(0, "cpu")], [1, 1, 1, 2]);
        (2..2 * REMEMBERED_FAILURES + 2).for_each(|number| assert_eq!(count(number, "cpu"), 1));
        assert_eq!(count(0, "cpu"), 1);
    }

    #[test]
    fn names_and_notes_stay_valid_at_their_limits() {
        let name = failure(&format!("{}-{}", "a".repeat(235), "b".repeat(17)), 0, "").name();
        assert!(name.len() <= MAX_NAME_BYTES && name.contains("a."), "{name}");
        assert_eq!(cut(&"€".repeat(400), MAX_NOTE_BYTES).len(), 1023);
    }
}
