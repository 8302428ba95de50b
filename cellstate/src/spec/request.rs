//! A job as people write it, in a file or a request.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;

use serde::de::{self, SeqAccess};
use serde::{Deserialize, Deserializer, Serialize};

use super::{OnDisconnect, Restart};
use crate::units::NumberOrText;
use crate::{Bytes, JobId, Milli, Name, Span};

/// A job, or one of its stages: a stage takes the per-task keys that it leaves out from its job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
pub struct JobRequest {
    pub name: Option<Text>,
    /// With none, a mapping chooses, or else it is `default`.
    pub queue: Option<String>,
    /// Higher goes first; 0 by default.
    pub priority: Option<i32>,
    /// Soft, and counted from the submission.
    pub deadline: Option<Span>,
    /// All its tasks start together, and stop together.
    pub gang: Option<bool>,
    /// What must succeed first.
    pub after: Option<Vec<After>>,
    #[schema(no_recursion)]
    pub stage: Option<Vec<JobRequest>>,

    /// A list of arguments; no shell is involved. It is required, here or in each stage.
    #[serde(default, deserialize_with = "texts")]
    #[schema(value_type = Option<Vec<Text>>)]
    pub command: Option<Vec<String>>,
    /// How many tasks; 1 by default.
    pub count: Option<u64>,
    /// In place of `count`: a task for each item, which replaces `{}` in the command.
    #[serde(default, deserialize_with = "texts")]
    #[schema(value_type = Option<Vec<Text>>)]
    pub each: Option<Vec<String>>,
    /// Amounts are for each task. 1 by default.
    pub cpu: Option<Milli>,
    pub memory: Option<Bytes>,
    pub gpu: Option<Milli>,
    /// Named counts, such as licences or `disk`.
    pub resources: Option<BTreeMap<String, Count>>,
    /// How many numbers a task gets in `OHM_PORTS`.
    pub ports: Option<u32>,
    /// After a failure; 0 by default.
    pub retries: Option<u32>,
    pub time_limit: Option<Span>,
    /// How long a task is expected to take.
    pub estimate: Option<Span>,
    pub restart: Option<Restart>,
    pub on_disconnect: Option<OnDisconnect>,
    /// A task is safe to run twice at once, so a straggler may get a backup.
    pub speculate: Option<bool>,
    /// Whether it may be evicted; true by default.
    pub preemptible: Option<bool>,
    /// The labels that a node must have.
    pub selector: Option<BTreeMap<String, OneOf>>,
    /// The taints that a node may have.
    pub tolerate: Option<Vec<String>>,
    pub max_per_node: Option<u32>,
    pub profile: Option<Profile>,
    /// One for all its tasks, or one each.
    pub inputs: Option<Vec<Input>>,
    pub cwd: Option<String>,
    /// Where each task's `OHM_OUTPUT_DIR` is put, as `DIR/INDEX`, once it has succeeded.
    pub output: Option<String>,
    pub env: Option<BTreeMap<String, Text>>,

    // Only in a scenario, which takes them out before the rest is validated.
    #[schema(ignore)]
    pub at: Option<Span>,
    #[schema(ignore)]
    pub user: Option<Text>,
    #[schema(ignore)]
    pub duration: Option<Span>,
    #[schema(ignore)]
    pub durations: Option<Vec<Span>>,
}

/// The resource that a task leans on most.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
    utoipa::ToSchema,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Profile {
    Cpu,
    Disk,
    Network,
}

impl Profile {
    pub const ALL: [Self; 3] = [Self::Cpu, Self::Disk, Self::Network];

    /// The parts of a task's time that go to CPU, disk and network. One with no profile only computes.
    #[inline]
    pub fn parts(profile: Option<Self>) -> [f64; 3] {
        let part = |heavy: Self, at: usize| if at == heavy as usize { 0.6 } else { 0.2 };
        profile.map_or([1.0, 0.0, 0.0], |heavy| std::array::from_fn(|at| part(heavy, at)))
    }
}

/// Data that a task reads, and the nodes that have a copy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Input {
    pub size: Bytes,
    /// With none, it lies where the tasks of the stage's parents ran.
    #[serde(default)]
    #[schema(value_type = Vec<String>)]
    pub nodes: Vec<Name>,
}

impl Input {
    /// How long it is taken to last to read so many bytes from the same rack, and so many from others.
    pub fn transfer_time(within_rack: Bytes, across_racks: Bytes) -> Span {
        Span::from_secs_f64(within_rack.0 as f64 / 100e6 + across_racks.0 as f64 / 25e6)
    }
}

impl JobRequest {
    /// Takes each per-task key that is not set here from `defaults`. Tables are merged key by key.
    pub fn inherit(&mut self, defaults: &Self) {
        if self.count.is_none() && self.each.is_none() {
            (self.count, self.each) = (defaults.count, defaults.each.clone());
        }
        macro_rules! inherit {
            (values $($value:ident)*; tables $($table:ident)*) => {
                $(if self.$value.is_none() { self.$value.clone_from(&defaults.$value) })*
                $(for (key, value) in defaults.$table.iter().flatten() {
                    self.$table.get_or_insert_default().entry(key.clone()).or_insert_with(|| value.clone());
                })*
            };
        }
        inherit! {
            values command cpu memory gpu ports retries time_limit estimate restart on_disconnect speculate
                preemptible tolerate max_per_node profile inputs cwd output;
            tables resources selector env
        }
    }
}

/// A job's id or, within one file, its name; in a stage, another stage's name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum After {
    Id(JobId),
    Name(String),
}

impl FromStr for After {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(text.parse().map_or_else(|_| Self::Name(text.into()), |id| Self::Id(JobId(id))))
    }
}

/// So many of a named resource. Sizes such as `"10Gi"` count too, for disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Count(pub i64);

impl FromStr for Count {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // `Bytes` would round a fraction down and read "500m" as megabytes.
        let is_fraction = text.parse::<Milli>().is_ok_and(|_| text.contains(['.', 'm']));
        match text.parse::<Bytes>() {
            Ok(bytes) if !is_fraction => Ok(Self(bytes.0)),
            _ => Err(format!(
                "{text:?} is not a count; write a whole number from 0, or a size such as \"10Gi\""
            )),
        }
    }
}

/// Text that people often leave unquoted: `THREADS = 4` means `"4"`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Text(pub String);

fn texts<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<String>>, D::Error> {
    Ok(Option::<Vec<Text>>::deserialize(deserializer)?
        .map(|texts| texts.into_iter().map(|text| text.0).collect()))
}

/// A value, or a list of values of which any will do.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct OneOf(pub Vec<Text>);

impl<'de> Deserialize<'de> for After {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NumberOrText("a job id or a name", PhantomData))
    }
}

impl<'de> Deserialize<'de> for Count {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NumberOrText("a whole number", PhantomData))
    }
}

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Asking for a string makes YAML hand over `no` and `010` as they were written.
        Ok(deserializer.deserialize_string(Texts { list: false })?.0.swap_remove(0))
    }
}

impl<'de> Deserialize<'de> for OneOf {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Texts { list: true })
    }
}

/// Takes no float: `1.10` would silently become `"1.1"`.
struct Texts {
    list: bool,
}

impl<'de> de::Visitor<'de> for Texts {
    type Value = OneOf;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.list { "a quoted text, or a list of them" } else { "a quoted text" })
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<OneOf, E> {
        Ok(OneOf(vec![Text(text.into())]))
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<OneOf, E> {
        self.visit_str(&value.to_string())
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<OneOf, E> {
        self.visit_str(&value.to_string())
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<OneOf, E> {
        self.visit_str(&value.to_string())
    }

    fn visit_seq<S: SeqAccess<'de>>(self, values: S) -> Result<OneOf, S::Error> {
        if !self.list {
            return Err(de::Error::invalid_type(de::Unexpected::Seq, &self));
        }
        Vec::deserialize(de::value::SeqAccessDeserializer::new(values)).map(OneOf)
    }
}
