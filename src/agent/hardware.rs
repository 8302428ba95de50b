//! What a node offers: detected, unless it is given.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use ohm_cellstate::{Amounts, Bytes, Count, Milli, Name, NodeSpec, Resource, Speeds, check_name};

use super::keeper::lowest_memory_limit;
use crate::flags::key_value;

const SIMULATED_CPU: Milli = Milli::whole(4);
const SIMULATED_MEMORY: Bytes = Bytes(32 << 30);

#[derive(Clone, Debug, Default, clap::Args)]
pub struct NodeArgs {
    /// The node's name [default: the host's]
    #[arg(long)]
    pub name: Option<String>,
    /// CPUs to offer, such as 8 or 1500m
    #[arg(long)]
    cpu: Option<Milli>,
    /// Memory to offer, such as 64Gi
    #[arg(long)]
    memory: Option<Bytes>,
    /// How many GPUs to offer
    #[arg(long)]
    gpu: Option<u8>,
    /// A named count to offer, such as licence=4 or disk=500Gi; repeatable
    #[arg(long = "resource", value_name = "NAME=COUNT", value_parser = key_value::<Count>)]
    resources: Vec<(String, Count)>,
    /// A label for selectors; repeatable
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = key_value::<String>)]
    labels: Vec<(String, String)>,
    /// Take only jobs that tolerate this; repeatable
    #[arg(long = "taint", value_name = "NAME")]
    taints: Vec<String>,
    /// The machine that the node is on; a backup never runs on its original's [default: the host's name]
    #[arg(long, value_name = "NAME")]
    pub host: Option<String>,
    /// The rack that the node stands in
    #[arg(long)]
    rack: Option<String>,
    /// Where its tasks can be reached [default: the host's name]
    #[arg(long)]
    address: Option<String>,
    /// CPU speed, where a standard node has 1
    #[arg(long)]
    pub speed: Option<Milli>,
    /// Disk speed, where a standard node has 1
    #[arg(long)]
    disk_speed: Option<Milli>,
    /// Network speed, where a standard node has 1
    #[arg(long)]
    net_speed: Option<Milli>,
}

pub fn host_name() -> String {
    name_or_localhost(&rustix::system::uname().nodename().to_string_lossy()).into()
}

/// Linux takes any text for a host's name, and calls a host that was given none `(none)`.
fn name_or_localhost(host: &str) -> &str {
    if check_name("host", host, ".").is_ok() { host } else { "localhost" }
}

/// The machine's, or the lowest limit on the cgroups that this process is in.
fn usable_memory() -> Result<u64> {
    let mut system = sysinfo::System::new()?;
    system.refresh_memory();
    // The library knows the limit at the root of a container, but not one on a service within it.
    let total = system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory);
    Ok(total.min(lowest_memory_limit().unwrap_or(u64::MAX)))
}

impl NodeArgs {
    /// This machine, and what `CUDA_VISIBLE_DEVICES` calls each of its GPUs. Disk is what is free under `dir`.
    pub fn detect(&self, name: &str, dir: &Path) -> Result<(NodeSpec, Vec<String>)> {
        // It honours the CPU affinity and a cgroup's quota.
        let cpus = std::thread::available_parallelism().context("cannot count the CPUs")?.get();
        let memory = usable_memory().context("cannot measure the memory")?;
        let disk = rustix::fs::statvfs(dir).context("cannot measure the disk")?;

        let visible = std::env::var("CUDA_VISIBLE_DEVICES").ok();
        let mut gpus =
            if self.gpu == Some(0) { Vec::new() } else { parse_gpus(&list_gpus(), visible.as_deref()) };
        if let Some(count) = self.gpu {
            let unlisted =
                (0..).map(|index: u32| index.to_string()).filter(|id| gpus.iter().all(|gpu| gpu.id != *id));
            let unlisted: Vec<_> = unlisted.take(count.into()).map(|id| Gpu { id, model: None }).collect();
            gpus.extend(unlisted);
            gpus.truncate(count.into());
        }

        let mut detected =
            Amounts::new(Milli::whole(cpus as i64), Bytes(memory as i64), Milli::whole(gpus.len() as i64));
        detected.add_named(&Resource::DISK.into(), (disk.f_bavail * disk.f_frsize) as i64);
        let mut spec = self.describe(name, &host_name(), detected);
        // A selector on the model must be true of whichever GPU the task gets.
        if let Some(model) = gpus.first().and_then(|gpu| gpu.model.as_deref())
            && gpus.iter().all(|gpu| gpu.model.as_deref() == Some(model))
        {
            spec.labels.entry(NodeSpec::GPU_MODEL.into()).or_insert_with(|| model.into());
        }
        Ok((spec, gpus.into_iter().map(|gpu| gpu.id).collect()))
    }

    pub fn simulated(&self, name: &str) -> NodeSpec {
        self.describe(
            name,
            name,
            Amounts::new(SIMULATED_CPU, SIMULATED_MEMORY, Milli::whole(self.gpu.unwrap_or(0).into())),
        )
    }

    fn describe(&self, name: &str, host: &str, mut capacity: Amounts) -> NodeSpec {
        capacity.cpu = self.cpu.unwrap_or(capacity.cpu);
        capacity.memory = self.memory.unwrap_or(capacity.memory);
        capacity.add_named(&Resource::PORTS.into(), NodeSpec::PORTS.len() as i64);
        for (name, count) in &self.resources {
            capacity.add_named(&name.as_str().into(), count.0 - capacity.count_of(name));
        }
        let [cpu, disk, network] =
            [self.speed, self.disk_speed, self.net_speed].map(|speed| speed.unwrap_or(Milli::ONE));
        NodeSpec {
            host: self.host.as_deref().unwrap_or(host).into(),
            address: self.address.as_deref().unwrap_or(host).into(),
            rack: self.rack.as_deref().map(Name::from),
            labels: self
                .labels
                .iter()
                .map(|(key, value)| (key.as_str().into(), value.as_str().into()))
                .collect(),
            taints: self.taints.iter().map(|taint| taint.as_str().into()).collect(),
            speeds: Speeds { cpu, disk, network },
            ..NodeSpec::new(name, capacity)
        }
    }
}

#[derive(Debug, PartialEq)]
struct Gpu {
    id: String,
    model: Option<String>,
}

/// Empty on a machine with no NVIDIA driver.
fn list_gpus() -> String {
    match Command::new("nvidia-smi").args(["--query-gpu=index,uuid,name", "--format=csv,noheader"]).output() {
        Ok(output) if output.status.success() => String::from_utf8_lossy(&output.stdout).into_owned(),
        Ok(output) => {
            tracing::warn!("nvidia-smi failed ({}), so no GPU was detected", output.status);
            String::new()
        }
        Err(_) => String::new(),
    }
}

/// An agent that is itself confined by `CUDA_VISIBLE_DEVICES` offers only those devices.
fn parse_gpus(listing: &str, visible: Option<&str>) -> Vec<Gpu> {
    let parse = |line: &str| {
        let [index, uuid, model] = line.splitn(3, ',').map(str::trim).collect::<Vec<_>>()[..] else {
            return None;
        };
        let names_it = |entry: &str| entry == index || entry.starts_with("GPU-") && uuid.starts_with(entry);
        let is_visible = visible.is_none_or(|visible| visible.split(',').map(str::trim).any(names_it));
        is_visible.then(|| Gpu { id: index.into(), model: Some(model.into()) })
    };
    listing.lines().filter_map(parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_without_a_usable_name_is_localhost() {
        assert_eq!(["(none)", "", "my laptop"].map(name_or_localhost), ["localhost"; 3]);
        assert_eq!(name_or_localhost("gpu-7.lab"), "gpu-7.lab");
    }

    #[test]
    fn no_listing_of_gpus_causes_a_panic() {
        let has_gpus =
            |bytes: &[u8]| !parse_gpus(&String::from_utf8_lossy(bytes), Some("0,GPU-aa")).is_empty();
        crate::fuzz::fuzz(&["0, GPU-aa11, NVIDIA H100\n"], 2000, has_gpus);
    }

    #[test]
    fn only_visible_gpus_are_offered() {
        let listing =
            "0, GPU-aa11, NVIDIA H100 80GB HBM3\n1, GPU-bb22, NVIDIA H100 80GB HBM3\n2, GPU-cc33, Tesla T4\n";
        let ids = |visible| parse_gpus(listing, visible).into_iter().map(|gpu| gpu.id).collect::<Vec<_>>();
        assert_eq!(ids(None), ["0", "1", "2"]);
        assert_eq!(ids(Some("2, GPU-bb")), ["1", "2"]);
        assert_eq!(ids(Some("")), [""; 0]);
        assert_eq!(parse_gpus(listing, Some("2"))[0].model.as_deref(), Some("Tesla T4"));
    }
}
