//! A scenario's nodes, and what befalls them.

use std::collections::BTreeMap;

use ohm_cellstate::limits::MAX_NODES;
use ohm_cellstate::{
    Amounts, Bytes, Count, Invalid, Milli, Name, NodeSpec, Span, Speeds, Text, Time, require,
};
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use super::{check_share, each};

/// A `[[node]]` table, and a node of an export.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NodeGroup {
    name: Option<Text>,
    count: Option<u32>,
    cpu: Milli,
    memory: Option<Bytes>,
    gpu: Option<Milli>,
    resources: Option<BTreeMap<Name, Count>>,
    rack: Option<Text>,
    /// Its nodes are dealt to so many racks, which groups share.
    racks: Option<u32>,
    labels: Option<BTreeMap<Name, Text>>,
    taints: Option<Vec<Name>>,
    speed: Option<Milli>,
    disk_speed: Option<Milli>,
    net_speed: Option<Milli>,
}

impl NodeGroup {
    pub fn specs(self) -> Result<Vec<NodeSpec>, Invalid> {
        require!((1..=MAX_NODES).contains(&self.count()), "count", "must be from 1 to {MAX_NODES}");
        require!(self.racks != Some(0), "racks", "must be at least 1");
        require!(self.rack.is_none() || self.racks.is_none(), "rack", "cannot go with `racks`");
        let mut capacity =
            Amounts::new(self.cpu, self.memory.unwrap_or_default(), self.gpu.unwrap_or_default());
        self.resources.iter().flatten().for_each(|(name, count)| capacity.add_named(name, count.0));
        let [cpu, disk, network] =
            [self.speed, self.disk_speed, self.net_speed].map(|speed| speed.unwrap_or(Milli::ONE));
        let name = self.name.as_ref().map_or("n", |name| &name.0);
        let spec = |number: Option<u32>| {
            let name = number.map_or_else(|| name.into(), |number| format!("{name}-{number}"));
            let dealt = self.racks.map(|racks| format!("r-{}", number.unwrap_or(0) % racks));
            let spec = NodeSpec {
                rack: dealt.or_else(|| Some(self.rack.clone()?.0)).map(Name::from),
                labels: self
                    .labels
                    .iter()
                    .flatten()
                    .map(|(key, value)| (key.clone(), (*value.0).into()))
                    .collect(),
                taints: self.taints.clone().unwrap_or_default(),
                speeds: Speeds { cpu, disk, network },
                ..NodeSpec::new(&name, capacity.clone())
            };
            spec.validate().map(|()| spec)
        };
        match self.count {
            Some(count) => (0..count).map(Some).map(spec).collect(),
            None => Ok(vec![spec(None)?]),
        }
    }

    fn count(&self) -> usize {
        self.count.unwrap_or(1) as usize
    }
}

impl From<&NodeSpec> for NodeGroup {
    fn from(spec: &NodeSpec) -> Self {
        let text = |name: &Name| Text(name.to_string());
        let Amounts { cpu, memory, gpu, .. } = spec.capacity;
        Self {
            name: Some(text(&spec.name)),
            cpu,
            memory: Some(memory),
            gpu: Some(gpu),
            resources: Some(
                spec.capacity.named().iter().map(|(name, count)| (name.clone(), Count(*count))).collect(),
            ),
            rack: spec.rack.as_ref().map(text),
            labels: Some(spec.labels.iter().map(|(key, value)| (key.clone(), text(value))).collect()),
            taints: Some(spec.taints.clone()),
            speed: Some(spec.speeds.cpu),
            disk_speed: Some(spec.speeds.disk),
            net_speed: Some(spec.speeds.network),
            ..Self::default()
        }
    }
}

pub(super) fn expand(groups: Vec<NodeGroup>) -> Result<Vec<NodeSpec>, Invalid> {
    let count: usize = groups.iter().map(NodeGroup::count).sum();
    require!(count <= MAX_NODES, "node", "{count} is over the limit of {MAX_NODES} nodes");
    let mut names = FxHashSet::default();
    let distinct = |group: NodeGroup| {
        let specs = group.specs()?;
        for spec in &specs {
            require!(names.insert(spec.name.clone()), "name", "there is a node {:?} already", spec.name);
        }
        Ok(specs)
    };
    Ok(each("node", groups, distinct)?.into_iter().flatten().collect())
}

#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub at: Time,
    pub node: Name,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Down,
    Up,
    Cordon,
    Drain,
    Resume,
    /// Its true speed, which the cell is not told.
    Speed(Milli),
    /// It is new, has come back, or has changed.
    Join(Box<NodeSpec>),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct EventTable {
    at: Span,
    node: Text,
    action: ActionName,
    speed: Option<Milli>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum ActionName {
    Down,
    Up,
    Cordon,
    Drain,
    Resume,
    Speed,
}

impl EventTable {
    pub fn validate(self) -> Result<Event, Invalid> {
        let action = match (self.action, self.speed) {
            (ActionName::Speed, Some(speed @ Milli(1..))) => Action::Speed(speed),
            (ActionName::Speed, _) => return Err(Invalid::new("speed", "must be given, and more than 0")),
            (_, Some(_)) => return Err(Invalid::new("speed", "goes only with action = \"speed\"")),
            (ActionName::Down, _) => Action::Down,
            (ActionName::Up, _) => Action::Up,
            (ActionName::Cordon, _) => Action::Cordon,
            (ActionName::Drain, _) => Action::Drain,
            (ActionName::Resume, _) => Action::Resume,
        };
        Ok(Event { at: Time::default() + self.at, node: self.node.0.into(), action })
    }
}

/// At any time this share of the nodes, drawn at random, is slow or down.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Spell {
    pub share: f64,
    /// With none, they are down.
    pub speed: Option<Milli>,
    /// The mean length of a spell. With none, it is always the same nodes.
    pub lasts: Option<Span>,
}

impl Spell {
    const SHORTEST: Span = Span::from_secs(1);

    pub(super) fn validate(self) -> Result<Self, Invalid> {
        check_share(self.share)?;
        require!(
            self.speed != Some(Milli(0)),
            "speed",
            "must be more than 0; leave it out for nodes that are down"
        );
        require!(
            self.lasts.is_none_or(|lasts| lasts >= Self::SHORTEST),
            "lasts",
            "must be at least {}",
            Self::SHORTEST
        );
        Ok(self)
    }
}
