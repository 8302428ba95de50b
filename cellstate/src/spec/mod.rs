//! What users describe (jobs, nodes and queues), and its validation.

mod job;
mod node;
mod queue;
mod request;
mod sharing;
mod terms;
mod validate;

pub use job::{JobSpec, OnDisconnect, Parent, Program, Restart, Rules, Shape, StageSpec};
pub use node::{NodeSpec, Speeds};
pub use queue::{Ordering, QueueSpec, Quota};
pub use request::{After, Count, Input, JobRequest, OneOf, Profile, Text};
pub use sharing::{Mapping, Principal, Sharing, UserSpec};
pub use terms::Terms;
pub use validate::validate_jobs;

use crate::limits::{
    MAX_CPU, MAX_GPUS_PER_NODE, MAX_MEMORY, MAX_NAME_BYTES, MAX_NAMED_COUNT, MAX_NAMED_KINDS,
};
use crate::{Amounts, Milli, Resource};

/// A description that cannot be accepted: where the fault is, and what it is.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{place}: {cause}")]
pub struct Invalid {
    pub place: String,
    pub cause: String,
}

impl Invalid {
    pub fn new(place: impl ToString, cause: impl ToString) -> Self {
        Self { place: place.to_string(), cause: cause.to_string() }
    }

    /// The same fault, seen from the table that holds its place.
    pub fn within(self, outer: impl std::fmt::Display) -> Self {
        Self { place: format!("{outer}, {}", self.place), ..self }
    }
}

/// Fails with an [`Invalid`] at `place` unless the condition holds.
#[macro_export]
macro_rules! require {
    ($condition:expr, $place:expr, $($cause:tt)+) => {
        if !$condition {
            return Err($crate::Invalid::new($place, format_args!($($cause)+)).into());
        }
    };
}

/// `"; did you mean …?"` with the known word nearest to a mistaken one, or nothing if none is near.
pub fn did_you_mean<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    const NEAR_IN_LETTERS: f64 = 0.8;
    const NEAR_IN_EDITS: f64 = 0.5;
    let word: String = word.chars().take(MAX_NAME_BYTES).flat_map(char::to_lowercase).collect();
    // The first measure suits a shortened word, and the second a short one with two letters swapped.
    let likeness = |candidate: &'a str| {
        let lower = candidate.to_lowercase();
        let by_edits = strsim::normalized_damerau_levenshtein(&word, &lower);
        ((strsim::jaro_winkler(&word, &lower) / NEAR_IN_LETTERS).max(by_edits / NEAR_IN_EDITS), candidate)
    };
    match known.into_iter().map(likeness).max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((likeness, nearest)) if likeness >= 1.0 => format!("; did you mean `{nearest}`?"),
        _ => String::new(),
    }
}

/// Names appear in paths, addresses and metric labels, so they keep to a safe alphabet plus `extra`.
pub fn check_name(place: &str, name: &str, extra: &str) -> Result<(), Invalid> {
    require!(!name.is_empty(), place, "is empty");
    require!(name.len() <= MAX_NAME_BYTES, place, "is longer than {MAX_NAME_BYTES} bytes");
    require!(!name.starts_with('.'), place, "{name:?} starts with a dot");
    let allowed = |c: char| c.is_alphanumeric() || "-_".contains(c) || extra.contains(c);
    require!(
        name.chars().all(allowed),
        place,
        "{name:?} may hold only letters, digits and any of `-_{extra}`"
    );
    Ok(())
}

fn check_amounts(amounts: &Amounts) -> Result<(), Invalid> {
    require!(amounts.named().len() <= MAX_NAMED_KINDS, "resources", "more than {MAX_NAMED_KINDS} kinds");
    for (resource, amount) in amounts.iter() {
        let limit = match &resource {
            Resource::Cpu => MAX_CPU.0,
            Resource::Memory => MAX_MEMORY.0,
            Resource::Gpu => Milli::whole(MAX_GPUS_PER_NODE).0,
            Resource::Named(name) => {
                check_name("resources", name, "./")?;
                require!(Resource::from_name(name) == resource, "resources", "`{name}` has a key of its own");
                MAX_NAMED_COUNT
            }
        };
        require!(amount > 0, &resource, "{} is negative", resource.show(amount));
        require!(
            amount <= limit,
            &resource,
            "{} is over the limit of {}",
            resource.show(amount),
            resource.show(limit)
        );
    }
    Ok(())
}
