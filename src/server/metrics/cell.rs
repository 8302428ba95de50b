//! The series of the cell as a whole.

use std::path::Path;

use anyhow::Result;
use ohm_cellstate::NodeState;
use prometheus::Registry;
use strum::VariantArray;

use super::series::Open;
use crate::server::overview::Overview;

/// Made anew for each scrape, so that whatever has left the cell takes its series with it.
pub fn gauges(overview: &Overview, state_dir: Option<&Path>) -> Result<Registry> {
    let registry = Registry::new();
    let nodes = registry.gauges("ohm_nodes", "Nodes, by state.", &["state"])?;
    for state in NodeState::VARIANTS.iter().filter(|state| **state != NodeState::Removed) {
        nodes
            .with_label_values(&[state.to_string()])
            .set(overview.nodes.get(state).copied().unwrap_or(0) as f64);
    }
    let amounts = |name, help| registry.gauges(name, help, &["resource"]);
    let capacity = amounts("ohm_cell_capacity", "What the cell has: CPUs, bytes, GPUs or a count.")?;
    let used = amounts("ohm_cell_used", "What tasks have been given: CPUs, bytes, GPUs or a count.")?;
    for (resource, total) in overview.capacity.iter() {
        capacity.with_label_values(&[resource.to_string()]).set(resource.in_base_units(total));
        used.with_label_values(&[resource.to_string()])
            .set(resource.in_base_units(overview.used.get(&resource)));
    }
    for (name, help, value) in [
        ("ohm_holds", "Waiting jobs for which room is held.", overview.holds as u64),
        (
            "ohm_recovery_bytes",
            "The snapshot and the log, which a restart would read.",
            overview.stored.recovery_bytes,
        ),
        ("ohm_history_jobs", "Finished jobs that are kept.", overview.stored.jobs),
        ("ohm_history_attempts", "Ended attempts that are kept.", overview.stored.attempts),
    ] {
        registry.gauge(name, help)?.set(value as f64);
    }
    if let Some(free) = state_dir.and_then(|dir| crate::store::free_bytes(dir).ok()) {
        registry
            .gauge("ohm_disk_free_bytes", "What is free on the disk of the server's state.")?
            .set(free as f64);
    }
    Ok(registry)
}
