//! Every node in a few numbers, for the page's map. All callers share one survey, so its cost is bounded however many ask.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ohm_cellstate::{Name, NodeSpec, NodeState, State};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use utoipa::{IntoParams, ToSchema};

use super::overview::{COST_RATIO, percents_used};
use super::recorder::RecorderHandle;
use crate::api::Problem;

pub const MOST_MAPPED: usize = 20_000;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct MapQuery {
    /// A part of the name, the rack, or a label as `key=value`.
    matching: Option<String>,
    state: Option<NodeState>,
    /// How many of the nodes that match are skipped.
    from: Option<usize>,
    pub limit: Option<usize>,
}

/// Each list but `racks` has an entry for each node. They are in the order of their racks, and then of their names.
#[derive(Default, Serialize, ToSchema)]
pub struct NodeMap {
    /// The nodes that match, on this page or another.
    total: usize,
    racks: Vec<RackRun>,
    #[schema(value_type = Vec<String>)]
    names: Vec<Name>,
    states: Vec<NodeState>,
    tasks: Vec<usize>,
    /// These three are what tasks have been given, in percent, or null if the node has none.
    cpu: Vec<Option<u16>>,
    memory: Vec<Option<u16>>,
    gpu: Vec<Option<u16>>,
}

#[derive(Serialize, ToSchema)]
struct RackRun {
    #[schema(value_type = Option<String>)]
    name: Option<Name>,
    nodes: usize,
}

struct Spot {
    spec: Arc<NodeSpec>,
    state: NodeState,
    tasks: usize,
    percents: [Option<u16>; 3],
}

pub struct Survey {
    spots: Vec<Spot>,
    good_until: Instant,
}

#[derive(Default)]
pub struct Surveyor(Mutex<Option<Arc<Survey>>>);

impl Surveyor {
    pub async fn survey(&self, recorder: &RecorderHandle) -> Result<Arc<Survey>, Problem> {
        let mut kept = self.0.lock().await;
        if let Some(survey) = kept.as_ref().filter(|survey| Instant::now() < survey.good_until) {
            return Ok(survey.clone());
        }
        let (mut spots, reading) = recorder.read(|durable| Ok(timed(|| spots(durable.state)))).await?;
        let sort = move || {
            let ((), sorting) = timed(|| spots.sort_by(|a, b| a.place().cmp(&b.place())));
            Survey { spots, good_until: Instant::now() + (reading + sorting) * COST_RATIO }
        };
        let survey = tokio::task::spawn_blocking(sort).await.map_err(anyhow::Error::from)?;
        Ok(kept.insert(Arc::new(survey)).clone())
    }
}

fn timed<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let began = Instant::now();
    (work(), began.elapsed())
}

fn spots(state: &State) -> Vec<Spot> {
    let spots = state.room().nodes().map(|(id, node)| Spot {
        spec: node.spec.clone(),
        state: node.status.state(),
        tasks: state.attempts_on(id).filter(|attempt| !attempt.is_queued).count(),
        // Rounded up, so that a node with any use does not look idle.
        percents: percents_used(&state.room().used(id), &node.spec.capacity)
            .map(|percent| percent.map(|percent| percent.ceil() as u16)),
    });
    spots.collect()
}

/// Puts `n-9` before `n-10`.
fn by_number(name: &str) -> (&str, usize, &str) {
    (name.trim_end_matches(|c: char| c.is_ascii_digit()), name.len(), name)
}

impl Spot {
    fn place(&self) -> impl Ord {
        (self.spec.rack.as_deref().map(by_number), by_number(&self.spec.name))
    }

    fn matches(&self, text: &str) -> bool {
        let has_label = |(key, value): (&Name, &Name)| match text.split_once('=') {
            Some((key_end, value_start)) => key.ends_with(key_end) && value.starts_with(value_start),
            None => key.contains(text) || value.contains(text),
        };
        self.spec.rack.iter().chain([&self.spec.name]).any(|name| name.contains(text))
            || self.spec.labels.iter().any(has_label)
    }
}

impl Survey {
    pub fn map(&self, query: &MapQuery) -> NodeMap {
        let is_wanted = |spot: &&Spot| {
            query.state.is_none_or(|state| spot.state == state)
                && query.matching.as_deref().is_none_or(|text| spot.matches(text.trim()))
        };
        let wanted = Vec::from_iter(self.spots.iter().filter(is_wanted));
        let mut map = NodeMap { total: wanted.len(), ..NodeMap::default() };
        for spot in wanted.into_iter().skip(query.from.unwrap_or(0)).take(query.limit.unwrap_or(MOST_MAPPED))
        {
            match map.racks.last_mut().filter(|rack| rack.name == spot.spec.rack) {
                Some(rack) => rack.nodes += 1,
                None => map.racks.push(RackRun { name: spot.spec.rack.clone(), nodes: 1 }),
            }
            let [cpu, memory, gpu] = spot.percents;
            map.names.push(spot.spec.name.clone());
            map.states.push(spot.state);
            map.tasks.push(spot.tasks);
            map.cpu.push(cpu);
            map.memory.push(memory);
            map.gpu.push(gpu);
        }
        map
    }
}
