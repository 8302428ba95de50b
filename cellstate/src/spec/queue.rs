//! The description of a queue.

use std::fmt;

use serde::de::{self, MapAccess};
use serde::{Deserialize, Deserializer, Serialize};

use super::Count;
use crate::layout::WHOLE;
use crate::units::scaled_decimal;
use crate::{Bytes, Milli, Name, Principal, Resource, Span};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct QueueSpec {
    /// A path such as `prod.etl`; its parents are implied.
    pub name: Name,
    pub weight: Option<Milli>,
    pub guarantee: Option<Quota>,
    pub limit: Option<Quota>,
    pub user_limit: Option<Quota>,
    pub user_limit_factor: Option<Milli>,
    pub min_user_share: Option<Quota>,
    pub ordering: Option<Ordering>,
    pub preempt: Option<bool>,
    pub min_run_time: Option<Span>,
    /// False forbids jobs that refuse to be evicted.
    pub allow_unpreemptible: Option<bool>,
    pub max_jobs: Option<u32>,
    pub user_max_jobs: Option<u32>,
    pub max_running_jobs: Option<u32>,
    pub max_priority: Option<i32>,
    pub max_time: Option<Span>,
    pub default_memory: Option<Bytes>,
    #[serde(default)]
    pub stopped: bool,
    pub submit: Option<Vec<Principal>>,
    #[serde(default)]
    pub admin: Vec<Principal>,
}

/// Whose turn it is within a leaf, under the policies that leave a choice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Ordering {
    /// Priority, then age.
    Fifo,
    /// The user with the lowest share, and then their job of the highest priority and the lowest share.
    Fair,
}

impl QueueSpec {
    pub fn named(name: &str) -> Self {
        Self { name: name.into(), ..Self::default() }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Quota {
    /// Billionths of the parent's.
    Relative(i64),
    Absolute(Vec<(Resource, i64)>),
}

impl Quota {
    pub fn percent(percent: u8) -> Self {
        Self::Relative(WHOLE / 100 * i64::from(percent))
    }
}

impl<'de> Deserialize<'de> for Quota {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(QuotaVisitor)
    }
}

struct QuotaVisitor;

impl<'de> de::Visitor<'de> for QuotaVisitor {
    type Value = Quota;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            "a percentage from \"0%\" to \"100%\", or amounts such as { cpu = 100, memory = \"1Ti\" }",
        )
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Quota, E> {
        match text.trim().strip_suffix('%').and_then(|digits| scaled_decimal(digits.trim(), 7)) {
            Some(Ok(billionths)) if billionths <= WHOLE => Ok(Quota::Relative(billionths)),
            _ => Err(E::invalid_value(de::Unexpected::Str(text), &self)),
        }
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Quota, M::Error> {
        let mut amounts = Vec::new();
        while let Some(name) = map.next_key::<String>()? {
            let resource = Resource::from_name(&name);
            let amount = match resource {
                Resource::Cpu | Resource::Gpu => map.next_value::<Milli>()?.0,
                Resource::Memory => map.next_value::<Bytes>()?.0,
                // Any other name is a named resource, so a slip here would silently limit nothing.
                Resource::Named(_)
                    if matches!(
                        &*name.to_lowercase(),
                        "cpu" | "cpus" | "mem" | "memory" | "gpu" | "gpus"
                    ) =>
                {
                    return Err(de::Error::unknown_field(&name, &["cpu", "memory", "gpu"]));
                }
                Resource::Named(_) => map.next_value::<Count>()?.0,
            };
            amounts.push((resource, amount));
        }
        Ok(Quota::Absolute(amounts))
    }
}
