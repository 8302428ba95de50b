//! The policies. A new one is a module here and a line in [`POLICIES`].

mod capacity;
mod fair;
mod fifo;
mod flow;
mod fuzzy;
mod weighted;

use std::fmt;
use std::str::FromStr;

use ohm_cellstate::{Change, Lending, Ordering, Queue, State, did_you_mean};
use serde::{Deserialize, Deserializer, de};

use crate::{Patience, Placement, Ranking, Round, SchedulerSpec};

/// Decides what goes next within a queue. Sharing among queues, choosing nodes, retrying, parking, evicting and
/// explaining are done for it.
pub trait Policy: Send {
    fn habits(&self) -> Habits {
        Habits::default()
    }

    /// Places tasks from the [front line](Round::front) of each [user in turn](Round::next_user).
    ///
    /// It is called a second time, as a rehearsal, to learn which blocked tasks it would place next.
    fn decide(&mut self, round: &mut Round<'_>);

    /// Sees each run of like changes, with the state from before it.
    fn observe(&mut self, _run: &[Change], _state: &State) {}

    /// Its replica is new, so whatever it has observed must be worked out from this state.
    fn restart(&mut self, _state: &State) {}
}

/// What a policy wants of the round.
#[derive(Clone, Copy, Debug)]
pub struct Habits {
    pub ranking: Ranking,
    /// Whether the users of a leaf take turns by their first job's rank or by their share.
    pub ordering: fn(&Queue) -> Ordering,
    /// Delay scheduling: a task passes up room for a while, in the hope of some near its input.
    pub waits_for_input: bool,
    pub patience: Patience,
    /// The queues' shares play no part in whose turn it is.
    pub ignores_queues: bool,
    /// Tasks go to the nodes whose speeds suit their profile, may wait for those, and pay more for them.
    pub suits_hardware: bool,
}

impl Default for Habits {
    fn default() -> Self {
        Self {
            ranking: |own| own.in_order(Ordering::Fifo),
            ordering: |_| Ordering::Fifo,
            waits_for_input: false,
            patience: Patience::default(),
            ignores_queues: false,
            suits_hardware: false,
        }
    }
}

impl Habits {
    /// For a policy that follows each queue's `ordering`.
    fn as_queues_say<const FAIR_BY_DEFAULT: bool>(waits_for_input: bool) -> Self {
        fn ordering<const FAIR: bool>(queue: &Queue) -> Ordering {
            queue.ordering.unwrap_or(if FAIR { Ordering::Fair } else { Ordering::Fifo })
        }
        Self {
            ranking: |own| own.in_order(ordering::<FAIR_BY_DEFAULT>(own.state.layout().queue(own.job.queue))),
            ordering: ordering::<FAIR_BY_DEFAULT>,
            waits_for_input,
            ..Self::default()
        }
    }
}

type Build = fn(&SchedulerSpec) -> Box<dyn Policy>;
/// With its default placement.
type Entry = (&'static str, Build, Placement, Lending);

/// A process of the user's own decides. Simulations and forecasts cannot run that, so they build a stand-in.
const OUTSIDE: Entry = ("outside", fair::build, Placement::Pack, Lending::ByWeight);

const POLICIES: &[Entry] = &[
    ("fifo", fifo::build, Placement::Pack, Lending::ByWeight),
    ("fair", fair::build, Placement::Pack, Lending::ByWeight),
    ("capacity", capacity::build, Placement::Pack, Lending::ByGuarantee),
    ("weighted", weighted::build, Placement::Score, Lending::ByWeight),
    ("fuzzy", fuzzy::build, Placement::Pack, Lending::ByWeight),
    ("flow", flow::build, Placement::Pack, Lending::ByWeight),
];

/// The name of a policy that exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PolicyName(usize);

impl PolicyName {
    pub const OUTSIDE: Self = Self(POLICIES.len());

    /// Those that are built in.
    pub fn all() -> impl Iterator<Item = Self> {
        (0..POLICIES.len()).map(Self)
    }

    fn entry(self) -> &'static Entry {
        POLICIES.get(self.0).unwrap_or(&OUTSIDE)
    }

    pub fn as_str(self) -> &'static str {
        self.entry().0
    }

    pub fn build(self, spec: &SchedulerSpec) -> Box<dyn Policy> {
        self.entry().1(spec)
    }

    pub(crate) fn placement(self) -> Placement {
        self.entry().2
    }

    pub(crate) fn lending(self) -> Lending {
        self.entry().3
    }
}

impl Default for PolicyName {
    fn default() -> Self {
        "fair".parse().expect("it is registered")
    }
}

impl fmt::Display for PolicyName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl FromStr for PolicyName {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let known = || Self::all().chain([Self::OUTSIDE]);
        known().find(|policy| policy.as_str() == name).ok_or_else(|| {
            let names: Vec<_> = known().map(Self::as_str).collect();
            format!(
                "there is no policy {name:?} (policies: {}){}",
                names.join(", "),
                did_you_mean(name, names.clone())
            )
        })
    }
}

impl<'de> Deserialize<'de> for PolicyName {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}
