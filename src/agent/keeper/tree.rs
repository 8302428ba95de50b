//! Process trees, as `/proc` shows them. A process may vanish at any moment, so what cannot be read is skipped.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use ohm_cellstate::{Bytes, Span};
use rustix::process::{Pid, Signal};

fn pids(list: &str) -> impl Iterator<Item = Pid> {
    list.split_ascii_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?))
}

/// The keeper's own children: tasks, and what ended tasks have left behind.
pub struct OwnChildren(File);

impl OwnChildren {
    pub fn open() -> io::Result<Self> {
        File::open("/proc/thread-self/children").map(Self)
    }

    pub fn list(&mut self) -> io::Result<Vec<Pid>> {
        let mut list = String::new();
        self.0.rewind()?;
        self.0.by_ref().take(u64::MAX).read_to_string(&mut list)?;
        Ok(pids(&list).collect())
    }
}

/// The keeper's own count of bytes read and written. Linux adds a child's to it as the child is reaped, which is the
/// only way to learn its last: an ended process's own count can be read by root alone.
pub struct OwnIo {
    /// `None` on a kernel that keeps no count.
    file: Option<File>,
    total: i64,
}

impl OwnIo {
    pub fn open() -> Self {
        Self { file: File::open("/proc/self/io").ok(), total: 0 }
    }

    /// What has been added since the last call.
    pub fn take(&mut self) -> Bytes {
        let mut text = [0; 256];
        let length = self.file.as_ref().and_then(|file| file.read_at(&mut text, 0).ok()).unwrap_or(0);
        let total = characters(&text[..length]);
        // This very read is counted too, from the next one on.
        Bytes((total - std::mem::replace(&mut self.total, total + length as i64)).max(0))
    }
}

/// proc_pid_io(5) begins with `rchar` and `wchar`.
fn characters(io: &[u8]) -> i64 {
    let count = |line: &str| line.split_once(": ")?.1.parse::<i64>().ok();
    str::from_utf8(io).unwrap_or_default().lines().take(2).filter_map(count).sum()
}

/// Read and written by the processes, and by the children that they have reaped. With parents first, a child that is
/// reaped meanwhile is missed, and never counted twice.
pub fn io(tree: &[Pid]) -> Bytes {
    Bytes(tree.iter().map(|pid| characters(&fs::read(format!("/proc/{pid}/io")).unwrap_or_default())).sum())
}

fn threads(pid: Pid) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten()
}

/// The roots and all their descendants, parents first.
pub fn descendants(roots: impl IntoIterator<Item = Pid>) -> Vec<Pid> {
    let mut tree = Vec::from_iter(roots);
    let mut next = 0;
    while let Some(pid) = tree.get(next) {
        next += 1;
        for thread in threads(*pid) {
            tree.extend(pids(&fs::read_to_string(thread.path().join("children")).unwrap_or_default()));
        }
    }
    tree
}

/// Kills the processes that have one of these entries in their environment, with their descendants.
pub fn kill_marked(markers: &BTreeSet<String>) {
    let is_marked = |pid: &Pid| {
        let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        environment
            .split(|byte| *byte == 0)
            .any(|entry| str::from_utf8(entry).is_ok_and(|entry| markers.contains(entry)))
    };
    // Until a pass finds none, since they may be forking. One that the kernel cannot end must not block the node.
    for _ in 0..if markers.is_empty() { 0 } else { 100 } {
        let all = fs::read_dir("/proc")
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| pids(entry.file_name().to_str()?).next());
        let survivors = descendants(all.filter(is_marked));
        if survivors.is_empty() {
            return;
        }
        survivors.into_iter().for_each(|pid| _ = rustix::process::kill_process(pid, Signal::KILL));
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[derive(Default)]
pub struct TreeUsage {
    pub cpu_time: Span,
    /// Quick to read, but counts shared pages once for each process, and mapped files too.
    pub resident: Bytes,
}

pub fn usage(tree: &[Pid]) -> TreeUsage {
    let (mut ticks, mut pages) = (0, 0);
    for pid in tree {
        let stat = fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
        // The name, in parentheses, may hold anything. proc_pid_stat(5) numbers the fields after it from 3.
        let after_name =
            String::from_utf8_lossy(stat.rsplit(|byte| *byte == b')').next().unwrap_or_default());
        let fields: Vec<_> = after_name.split_ascii_whitespace().collect();
        let field =
            |number: usize| fields.get(number - 3).and_then(|field| field.parse::<i64>().ok()).unwrap_or(0);
        ticks += (14..=17).map(field).sum::<i64>();
        pages += field(24);
    }
    TreeUsage {
        cpu_time: Span(ticks * 1_000_000 / rustix::param::clock_ticks_per_second() as i64),
        resident: Bytes(pages * rustix::param::page_size() as i64),
    }
}

/// Of the threads that are still there. Unlike [`usage`], it is not rounded to clock ticks.
pub fn time_on_cpu(tree: &[Pid]) -> Span {
    let nanoseconds = |thread: fs::DirEntry| {
        fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').next()?.parse::<i64>().ok()
    };
    Span(tree.iter().copied().flat_map(threads).filter_map(nanoseconds).sum::<i64>() / 1000)
}

/// The memory that the kernel could not reclaim from the tree, with shared pages counted once. Slow to read.
pub fn held_memory(tree: &[Pid]) -> Bytes {
    let sum = |pid: &Pid, file: &str, keys: [&str; 3]| {
        let text = String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).ok()?).into_owned();
        let kibibytes = |line: &str| {
            keys.iter()
                .find_map(|key| line.strip_prefix(key))?
                .trim_end_matches("kB")
                .trim()
                .parse::<i64>()
                .ok()
        };
        Some(text.lines().filter_map(kibibytes).sum::<i64>() * 1024)
    };
    // A process that is not dumpable hides its map from an unprivileged keeper, but not its status.
    let held = |pid| {
        sum(pid, "smaps_rollup", ["Pss_Anon:", "Pss_Shmem:", "SwapPss:"])
            .or_else(|| sum(pid, "status", ["RssAnon:", "RssShmem:", "VmSwap:"]))
    };
    Bytes(tree.iter().filter_map(held).sum())
}
