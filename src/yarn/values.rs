//! YARN's ways of writing numbers, resources and access lists.

use std::collections::BTreeMap;

use ohm_cellstate::{Bytes, Resource};
use toml::Value;

/// In CPUs, bytes, GPUs or plain counts, by ohm's names.
pub type Resources = BTreeMap<String, i64>;

#[derive(Clone, Debug, PartialEq)]
pub enum Quantity {
    Percent(f64),
    Fixed(Resources),
}

impl From<&Quantity> for Value {
    fn from(quantity: &Quantity) -> Self {
        let amount = |(name, amount): (&String, &i64)| match Resource::from_name(name) {
            Resource::Memory if amount % (1 << 30) == 0 => {
                (name.clone(), format!("{}Gi", amount >> 30).into())
            }
            Resource::Memory if amount % (1 << 20) == 0 => {
                (name.clone(), format!("{}Mi", amount >> 20).into())
            }
            _ => (name.clone(), Value::from(*amount)),
        };
        match quantity {
            // Upwards, so that a third of three CPUs is a whole one.
            Quantity::Percent(percent) => format!("{}%", (percent * 1e7 - 1e-3).ceil().abs() / 1e7).into(),
            Quantity::Fixed(resources) => Value::Table(resources.iter().map(amount).collect()),
        }
    }
}

pub fn number(text: &str) -> Result<f64, String> {
    let number = text.trim().parse().ok().filter(|number: &f64| number.is_finite());
    number.ok_or_else(|| format!("{:?} is not a number", text.trim()))
}

/// As a configuration takes it: to three places, and without a needless point.
pub fn decimal(number: f64) -> Value {
    if number.fract() == 0.0 {
        (number as i64).into()
    } else {
        ((number * 1e3).round().max(1.0) / 1e3).into()
    }
}

pub fn count(text: &str) -> Result<i64, String> {
    text.trim()
        .parse::<u32>()
        .map(i64::from)
        .map_err(|_| format!("{:?} is not a whole number from 0", text.trim()))
}

pub fn percent(text: &str) -> Result<f64, String> {
    let percent = number(text.trim().trim_end_matches('%'))?;
    (0.0..=100.0)
        .contains(&percent)
        .then_some(percent)
        .ok_or_else(|| format!("{percent} is not from 0 to 100"))
}

/// `memory=10Gi,vcores=4`, or `10240 mb, 4 vcores`. Memory with no unit is in mebibytes.
pub fn resources(text: &str) -> Result<Resources, String> {
    let text = text.trim().trim_start_matches('[').trim_end_matches(']').replace('=', " = ");
    let is_keyed = text.contains('=');
    // The older form may have a space where the comma belongs.
    let text =
        if is_keyed { text } else { text.to_lowercase().replace("mb", "mb,").replace("vcores", "vcores,") };
    let mut resources = Resources::new();
    for part in text.split(',').map(str::trim).filter(|part| !part.is_empty()) {
        let (name, amount) = part.split_once('=').unwrap_or_else(|| {
            let (amount, name) = part.split_at(part.find(char::is_alphabetic).unwrap_or(0));
            (name, amount)
        });
        let (name, amount) = (name.trim(), amount.trim());
        let (name, amount) = match &*name.to_lowercase() {
            "memory" | "memory-mb" | "mb" => match number(amount) {
                Ok(mebibytes) if mebibytes >= 0.0 => ("memory", (mebibytes * f64::from(1 << 20)) as i64),
                _ => ("memory", amount.parse::<Bytes>()?.0),
            },
            "vcores" => ("cpu", count(amount)?),
            "gpu" | "yarn.io/gpu" => ("gpu", count(amount)?),
            _ if is_keyed && part.contains('=') => (name, count(amount)?),
            _ => return Err(format!("{part:?} is not an amount such as \"4096 mb\" or \"vcores=4\"")),
        };
        resources.insert(name.into(), amount);
    }
    if resources.is_empty() { Err("names no resource".into()) } else { Ok(resources) }
}

/// Users, one space, and groups; so the text must not be trimmed. `*` on either side is anyone.
pub fn access_list(text: &str) -> Result<Vec<String>, String> {
    if text.contains("${") {
        return Err("has a variable, whose value is not in this file; write that in".into());
    }
    let (users, groups) = text.split_once(' ').unwrap_or((text, ""));
    let names = |list: &'_ str, mark: &str| {
        let names = list.split(',').map(str::trim).filter(|name| !name.is_empty());
        Vec::from_iter(names.map(|name| format!("{mark}{name}")))
    };
    let is_open = [users, groups].iter().any(|part| part.trim() == "*");
    let list = if is_open { vec![ANYONE.into()] } else { [names(users, ""), names(groups, "@")].concat() };
    match list.iter().find(|name| name.contains(char::is_whitespace)) {
        Some(name) => Err(format!("{name:?} has a space in it; write users, one space, and then groups")),
        None => Ok(list),
    }
}

pub const ANYONE: &str = "*";
