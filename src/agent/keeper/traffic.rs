//! What tasks move over the network. Linux counts that only for each interface, so the machine's traffic is
//! divided among the tasks that could have moved it: those that have a connection, and have run.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::fs;

use ohm_cellstate::{Bytes, Span, Time};
use rustix::process::Pid;

use super::tree;

const READ_EVERY: Span = Span::from_millis(500);
/// After a longer gap the keeper has been idle, and the traffic was not that of its tasks.
const LONGEST_GAP: Span = Span::from_secs(2);
/// Less makes no task lean on the network, and is not worth a search for sockets.
const LEAST: i64 = 1 << 20;
const FILES_SEARCHED: usize = 256;
/// No CPU moves more bytes through a socket in a microsecond.
const MOST_PER_MICROSECOND: i64 = 20_000;
/// The state of a connected socket, TCP or UDP, in the kernel's tables.
const ESTABLISHED: &str = "01";

#[derive(Default)]
pub struct Traffic {
    last: Option<(Time, i64)>,
}

impl Traffic {
    /// What has moved since the last reading, if another is due and that is much.
    pub fn take(&mut self, now: Time) -> Option<Bytes> {
        if self.last.is_some_and(|(then, _)| now < then + READ_EVERY) {
            return None;
        }
        let total = moved(&fs::read_to_string("/proc/net/dev").unwrap_or_default());
        let (then, before) = self.last.replace((now, total))?;
        (now - then <= LONGEST_GAP && total - before >= LEAST).then_some(Bytes(total - before))
    }
}

/// By all interfaces, in the busier direction. proc_net(5) gives each a line: 8 counters in, then 8 out, bytes first.
fn moved(interfaces: &str) -> i64 {
    let total = |field| {
        let bytes =
            |line: &str| line.rsplit_once(':')?.1.split_ascii_whitespace().nth(field)?.parse::<i64>().ok();
        interfaces.lines().filter_map(bytes).sum::<i64>()
    };
    total(0).max(total(8))
}

/// The inodes of the machine's connected internet sockets.
pub struct Connections(BTreeSet<u64>);

impl Connections {
    pub fn read() -> Self {
        let tables = ["tcp", "tcp6", "udp", "udp6"]
            .map(|table| fs::read_to_string(format!("/proc/net/{table}")).unwrap_or_default());
        let connected = |line: &str| {
            let mut fields = line.split_ascii_whitespace();
            let (state, inode) = (fields.nth(3)?, fields.nth(5)?);
            inode.parse::<u64>().ok().filter(|_| state == ESTABLISHED)
        };
        Self(tables.iter().flat_map(|table| table.lines()).filter_map(connected).collect())
    }

    fn has_one_of(&self, tree: &[Pid]) -> bool {
        let files = |pid| {
            fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten().take(FILES_SEARCHED)
        };
        let socket = |file: fs::DirEntry| {
            fs::read_link(file.path())
                .ok()?
                .to_str()?
                .strip_prefix("socket:[")?
                .strip_suffix(']')?
                .parse()
                .ok()
        };
        tree.iter().flat_map(files).filter_map(socket).any(|inode: u64| self.0.contains(&inode))
    }
}

/// A task's CPU time when traffic was last divided, by two clocks: one is exact, and the other includes processes that
/// have ended.
#[derive(Default)]
pub struct Effort(Option<[Span; 2]>);

impl Effort {
    /// The most that it could have moved since. The first time that is nothing, since starting up takes CPU time too.
    pub fn most_moved(&mut self, tree: &[Pid], connections: &LazyCell<Connections>) -> Bytes {
        let clocks = [tree::time_on_cpu(tree), tree::usage(tree).cpu_time];
        let before = self.0.replace(clocks).unwrap_or(clocks);
        let ran = (clocks[0] - before[0]).max(clocks[1] - before[1]);
        Bytes(if ran > Span::ZERO && connections.has_one_of(tree) { ran.0 * MOST_PER_MICROSECOND } else { 0 })
    }
}

/// In equal parts, as far as each could have moved so much.
pub fn divide<T>(mut moved: Bytes, mut most: Vec<(Bytes, T)>) -> impl Iterator<Item = (Bytes, T)> {
    most.sort_by_key(|(most, _)| *most);
    (1..=most.len() as i64).rev().zip(most).map(move |(left, (most, task))| {
        let part = most.0.min(moved.0 / left);
        moved.0 -= part;
        (Bytes(part), task)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_one_task_could_not_have_moved_goes_to_the_others() {
        let most = vec![(Bytes(900), 'a'), (Bytes(0), 'b'), (Bytes(10), 'c'), (Bytes(500), 'd')];
        let parts = Vec::from_iter(divide(Bytes(100), most).map(|(part, task)| (task, part.0)));
        assert_eq!(parts, [('b', 0), ('c', 10), ('d', 45), ('a', 45)]);
    }
}
