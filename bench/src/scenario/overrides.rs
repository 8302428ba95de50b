//! Settings that replace what a scenario says, such as `scheduler.service.think_job=5s`.

use std::fmt;
use std::str::FromStr;

use ohm_cellstate::{Invalid, did_you_mean};
use ohm_schedulers::{Lineup, SchedulerSpec};
use serde::Serialize;
use toml::{Table, Value};

use super::ScenarioFile;

/// The keys whose value is a list of tables.
const LISTS: [&str; 9] =
    ["scheduler", "queue", "user", "mapping", "node", "job", "workload", "event", "spell"];

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Setting {
    pub key: String,
    pub value: String,
}

/// A key, and the values that it takes in turn.
#[derive(Clone, Debug, PartialEq)]
pub struct Sweep(pub Vec<Setting>);

impl Setting {
    pub fn new(key: &str, value: impl ToString) -> Self {
        Self { key: key.into(), value: value.to_string() }
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.key, self.value)
    }
}

impl FromStr for Setting {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once('=').map(|(key, value)| (key.trim(), value.trim())) {
            Some((key, value)) if !key.is_empty() && !value.is_empty() => Ok(Self::new(key, value)),
            _ => Err("write KEY=VALUE, as in scheduler.service.think_job=5s".into()),
        }
    }
}

impl FromStr for Sweep {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Setting { key, value } = text.parse()?;
        let mut depth = 0;
        let is_between_values = |c| {
            depth += i32::from(matches!(c, '[' | '{')) - i32::from(matches!(c, ']' | '}'));
            c == ',' && depth == 0
        };
        let values = value.split(is_between_values).map(str::trim).filter(|value| !value.is_empty());
        let settings: Vec<_> = values.map(|value| Setting::new(&key, value)).collect();
        if settings.is_empty() { Err("lists no value".into()) } else { Ok(Self(settings)) }
    }
}

/// The scenario that `document` is with these settings. A fault is laid to the setting that brought it in.
pub fn with_settings(mut document: Table, settings: &[Setting]) -> Result<ScenarioFile, Invalid> {
    let keys = || settings.iter().map(|setting| &*setting.key);
    let has_default_schedulers = !document.contains_key("scheduler")
        && keys().any(|key| key.starts_with("scheduler."))
        && keys().all(|key| key != "scheduler.name");
    if has_default_schedulers {
        let table = |spec: &SchedulerSpec| {
            let (name, policy, queues) =
                (&*spec.name, spec.policy.as_str(), Vec::from_iter(spec.queues.iter().map(|queue| &**queue)));
            toml::toml! { name = name
            policy = policy
            queues = queues }
        };
        document.insert(
            "scheduler".into(),
            Vec::from_iter(Lineup::default().schedulers().iter().map(table)).into(),
        );
    }
    let mut first_fault = None;
    let mut file = document.clone().try_into().map_err(|error| Invalid::new("scenario", error.message()));
    for setting in settings {
        let value = setting.value.parse().unwrap_or_else(|_| Value::String(setting.value.clone()));
        set(&mut document, &setting.key, &value).map_err(|cause| Invalid::new(setting, cause))?;
        // A table that several settings build up lacks keys until the last of them.
        file = document.clone().try_into().map_err(|error| {
            let hint = if error.message().starts_with("missing") {
                "; this makes a new table, so set that too"
            } else {
                ""
            };
            let fault = Invalid::new(setting, format_args!("{}{hint}", error.message()));
            first_fault.take_if(|first: &mut Invalid| first.cause != fault.cause);
            first_fault.get_or_insert(fault).clone()
        });
    }
    file.map(|file| ScenarioFile { has_default_schedulers, ..file })
}

/// `LIST.KEY` sets it in every table of the list, and `LIST.WHICH.KEY` in those of that name, queue or position.
fn set(document: &mut Table, path: &str, value: &Value) -> Result<(), String> {
    let Some((list, rest)) = path.split_once('.').filter(|(list, _)| LISTS.contains(list)) else {
        return set_within(document, path, value);
    };
    let tables = document.entry(list).or_insert_with(|| Value::Array(vec![Table::new().into()]));
    let mut tables: Vec<_> =
        tables.as_array_mut().into_iter().flatten().filter_map(Value::as_table_mut).collect();
    let name = |at: usize, table: &Table| {
        let name = table.get("name").or(table.get("queue")).and_then(Value::as_str);
        [name.map(String::from), Some(at.to_string())].into_iter().flatten()
    };
    let Some((first, _)) = rest.split_once('.') else {
        return tables.into_iter().try_for_each(|table| set_within(table, rest, value));
    };
    // A name may have dots of its own, so the longest that fits is meant.
    let names: Vec<_> = tables.iter().enumerate().flat_map(|(at, table)| name(at, table)).collect();
    let key_after = |name: &str| rest.strip_prefix(name)?.strip_prefix('.');
    let Some(which) = names.iter().filter(|name| key_after(name).is_some()).max_by_key(|name| name.len())
    else {
        let hint = did_you_mean(first, names.iter().map(String::as_str));
        return Err(format!("no [[{list}]] has the name, queue or position {first:?}{hint}"));
    };
    let chosen =
        tables.iter_mut().enumerate().filter(|(at, table)| name(*at, table).any(|name| name == *which));
    chosen.into_iter().try_for_each(|(_, table)| set_within(table, &rest[which.len() + 1..], value))
}

fn set_within(table: &mut Table, path: &str, value: &Value) -> Result<(), String> {
    let Some((key, rest)) = path.split_once('.') else {
        table.insert(path.into(), value.clone());
        return Ok(());
    };
    let inner = table.entry(key).or_insert_with(|| Table::new().into());
    set_within(inner.as_table_mut().ok_or_else(|| format!("`{key}` is not a table"))?, rest, value)
}
