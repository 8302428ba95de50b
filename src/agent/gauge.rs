//! How busy this machine is, whoever causes it. What Linux does not tell counts as idle.

use std::fs;
use std::path::Path;
use std::time::Instant;

use ohm_cellstate::Load;
use sysinfo::System;

use crate::protocol::Reading;

#[derive(Default)]
pub struct Gauge {
    /// At the last reading: for each wired link and direction, the seconds that its traffic so far would take at full speed.
    traffic: Option<(Instant, Vec<f64>)>,
}

impl Gauge {
    pub fn read(&mut self) -> Reading {
        let load_average = System::load_average().map_or(0.0, |load| load.one);
        let processors = fs::read_to_string("/proc/stat").unwrap_or_default();
        let processors = processors.lines().filter(|line| line.starts_with("cpu")).count().saturating_sub(1);
        let parts = [Some(load_average / processors.max(1) as f64), memory(), disk(), self.network()];
        Reading { load_average, load: Load(parts.map(|part| part.unwrap_or(0.0) as f32)) }
    }

    fn network(&mut self) -> Option<f64> {
        let number = |path: &Path| fs::read_to_string(path).ok()?.trim().parse::<f64>().ok();
        let mut links =
            Vec::from_iter(fs::read_dir("/sys/class/net").ok()?.flatten().map(|link| link.path()));
        // A container's link has no device, and a host may have thousands of those.
        links.retain(|link| link.join("device").exists());
        links.sort();
        let seconds = |link: &Path, counter| {
            let megabits_per_s = number(&link.join("speed")).filter(|speed| *speed > 0.0)?;
            Some(number(&link.join(counter))? * 8e-6 / megabits_per_s)
        };
        let counters = ["statistics/rx_bytes", "statistics/tx_bytes"];
        let now = Vec::from_iter(
            links.iter().flat_map(|link| counters.map(|counter| seconds(link, counter))).flatten(),
        );
        let (then, before) =
            self.traffic.replace((Instant::now(), now.clone())).filter(|old| old.1.len() == now.len())?;
        let busiest = now.iter().zip(before).map(|(now, before)| now - before).reduce(f64::max)?;
        Some((busiest / then.elapsed().as_secs_f64()).min(1.0))
    }
}

fn memory() -> Option<f64> {
    let mut system = System::new().ok()?;
    system.refresh_memory();
    Some(1.0 - system.available_memory() as f64 / system.total_memory() as f64)
}

/// The part of the last ten seconds in which some task was stalled on input or output.
fn disk() -> Option<f64> {
    let pressure = fs::read_to_string("/proc/pressure/io").ok()?;
    Some(pressure.strip_prefix("some avg10=")?.split(' ').next()?.parse::<f64>().ok()? / 100.0)
}
