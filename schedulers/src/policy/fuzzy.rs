//! `fuzzy`: `fair`, with each task sent to the cluster of nodes whose hardware suits its profile (after Dong, 2014).

use super::fair::{self, Fair};
use crate::{Habits, Policy, SchedulerSpec};

pub(super) fn build(spec: &SchedulerSpec) -> Box<dyn Policy> {
    Box::new(Fair(Habits { suits_hardware: true, ..fair::habits(spec) }))
}
