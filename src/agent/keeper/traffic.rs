//! What tasks move over the network. Linux counts that only for each interface, so the machine's traffic is
//! divided among the tasks that have an internet socket open.

use std::fs;

use ohm_cellstate::{Bytes, Span, Time};
use rustix::process::Pid;

const READ_EVERY: Span = Span::from_millis(500);
/// After a longer gap the keeper has been idle, and the traffic was not that of its tasks.
const LONGEST_GAP: Span = Span::from_secs(2);
/// Less makes no task lean on the network, and is not worth a search for sockets.
const LEAST: i64 = 1 << 20;
const FILES_SEARCHED: usize = 256;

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

pub fn has_internet_socket(tree: &[Pid]) -> bool {
    let files =
        |pid| fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten().take(FILES_SEARCHED);
    // The link is read first, since following one to a file could block on its file system.
    let is_socket = |file: &fs::DirEntry| {
        fs::read_link(file.path()).is_ok_and(|target| target.to_string_lossy().starts_with("socket:"))
    };
    tree.iter().flat_map(files).filter(is_socket).any(|socket| {
        let mut protocol = [0; 32];
        rustix::fs::getxattr(socket.path(), "system.sockprotoname", &mut protocol).is_ok()
            && (protocol.starts_with(b"TCP") || protocol.starts_with(b"UDP"))
    })
}
