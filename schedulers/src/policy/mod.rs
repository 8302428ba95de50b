//! The policies. A new one is a module here and a line in [`POLICIES`].

mod fair;
mod fifo;

use std::fmt;
use std::str::FromStr;

use ohm_cellstate::did_you_mean;
use serde::{Deserialize, Deserializer, de};

use crate::{Ranking, Round, SchedulerSpec};

/// Decides whose turn it is. Choosing nodes, retrying, parking and explaining are done for it.
pub trait Policy: Send {
    /// How jobs are ordered within each line.
    fn ranking(&self) -> Ranking;

    /// Places tasks from the users' [front lines](Round::front) until the round is spent or none is left.
    ///
    /// It is called a second time, as a rehearsal, to learn which blocked tasks it would place next.
    fn decide(&mut self, round: &mut Round<'_>);
}

type Build = fn(&SchedulerSpec) -> Box<dyn Policy>;

const POLICIES: &[(&str, Build)] = &[("fifo", fifo::build), ("fair", fair::build)];

/// The name of a policy that exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PolicyName(usize);

impl PolicyName {
    pub fn all() -> impl Iterator<Item = Self> {
        (0..POLICIES.len()).map(Self)
    }

    pub fn as_str(self) -> &'static str {
        POLICIES[self.0].0
    }

    pub(crate) fn build(self, spec: &SchedulerSpec) -> Box<dyn Policy> {
        POLICIES[self.0].1(spec)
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
        Self::all().find(|policy| policy.as_str() == name).ok_or_else(|| {
            let names: Vec<_> = Self::all().map(Self::as_str).collect();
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
