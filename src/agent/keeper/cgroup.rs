//! Memory limits by cgroup v2, where the agent's cgroup has been delegated to it.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ohm_cellstate::{AttemptId, Bytes};

const MOUNT: &str = "/sys/fs/cgroup";
/// A cgroup that hands controllers down may hold no process itself, so ohm's own move to this child.
const OWN_LEAF: &str = "ohm";

fn own_cgroup() -> Option<PathBuf> {
    let membership = fs::read_to_string("/proc/self/cgroup").ok()?;
    Some(Path::new(MOUNT).join(membership.lines().find_map(|line| line.strip_prefix("0::/"))?))
}

/// Among this process's cgroup and those above it.
pub fn lowest_memory_limit() -> Option<u64> {
    let limit = |cgroup: &Path| fs::read_to_string(cgroup.join("memory.max")).ok()?.trim().parse().ok();
    own_cgroup()?.ancestors().take_while(|cgroup| cgroup.starts_with(MOUNT)).filter_map(limit).min()
}

pub struct Cgroups {
    base: PathBuf,
}

impl Cgroups {
    /// `None` unless the cgroup is ours to manage and has the memory controller.
    pub fn take_delegated() -> io::Result<Option<Self>> {
        let Some(own) = own_cgroup() else { return Ok(None) };
        let base = own
            .parent()
            .filter(|_| own.ends_with(OWN_LEAF) && !is_delegated(&own))
            .unwrap_or(&own)
            .to_owned();
        let controllers = fs::read_to_string(base.join("cgroup.controllers")).unwrap_or_default();
        if !is_delegated(&base) || !controllers.split_whitespace().any(|controller| controller == "memory") {
            return Ok(None);
        }
        fs::create_dir_all(base.join(OWN_LEAF))?;
        for pid in fs::read_to_string(base.join("cgroup.procs"))?.lines() {
            // It may have exited. If it is still there, the next write fails and says so.
            _ = fs::write(base.join(OWN_LEAF).join("cgroup.procs"), pid);
        }
        fs::write(base.join("cgroup.subtree_control"), "+memory")?;
        for entry in fs::read_dir(&base)? {
            let cgroup = entry?.path();
            if is_abandoned(&cgroup) {
                Cgroup(cgroup).kill();
            }
        }
        Ok(Some(Self { base }))
    }

    pub fn create(&self, attempt: AttemptId, memory: Bytes) -> io::Result<Cgroup> {
        // Several keepers may share one base, each with a cell of its own.
        let cgroup = Cgroup(self.base.join(format!("task-{}-{attempt}", std::process::id())));
        fs::create_dir(&cgroup.0)?;
        fs::write(cgroup.0.join("memory.max"), memory.0.to_string())?;
        fs::write(cgroup.0.join("memory.oom.group"), "1")?;
        // A kernel without swap has no such file.
        _ = fs::write(cgroup.0.join("memory.swap.max"), "0");
        Ok(cgroup)
    }
}

/// Whether it is the cgroup of a task whose keeper has died.
fn is_abandoned(cgroup: &Path) -> bool {
    let keeper = cgroup
        .file_name()
        .and_then(|name| name.to_str()?.strip_prefix("task-")?.split('-').next()?.parse::<u32>().ok());
    // A dead keeper that has not been reaped still has its folder in /proc, but no program.
    keeper.is_some_and(|pid| pid == std::process::id() || fs::read_link(format!("/proc/{pid}/exe")).is_err())
}

/// systemd marks what it delegates. Being able to write is no proof, since root can write anywhere.
fn is_delegated(cgroup: &Path) -> bool {
    let is_set = |name| {
        let mut value = [0];
        rustix::fs::getxattr(cgroup, name, &mut value).is_ok() && value == *b"1"
    };
    is_set("user.delegate") || is_set("trusted.delegate")
}

/// One task's cgroup, removed when this is dropped.
pub struct Cgroup(PathBuf);

impl Cgroup {
    pub fn procs_file(&self) -> io::Result<File> {
        File::options().write(true).open(self.0.join("cgroup.procs"))
    }

    /// `oom_kill` alone also counts kills for a limit further up, which are no fault of the task.
    pub fn ran_out_of_memory(&self) -> bool {
        ["oom", "oom_kill"].iter().all(|event| self.is_nonzero("memory.events", event))
    }

    fn kill(self) {
        // Linux has this file from 5.14.
        if fs::write(self.0.join("cgroup.kill"), "1").is_ok() {
            for _ in (0..100).take_while(|_| self.is_nonzero("cgroup.events", "populated")) {
                std::thread::sleep(Duration::from_millis(10));
            }
        }
    }

    fn is_nonzero(&self, file: &str, key: &str) -> bool {
        let counts = fs::read_to_string(self.0.join(file)).unwrap_or_default();
        counts.lines().filter_map(|line| line.split_once(' ')).any(|(own, count)| own == key && count != "0")
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_dir(&self.0) {
            tracing::warn!("cannot remove {}: {error}", self.0.display());
        }
    }
}
