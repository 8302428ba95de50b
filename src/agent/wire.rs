//! What an agent and its keeper say to each other over their Unix socket, and how it is framed.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use ohm_cellstate::{Name, Span, Time};
use serde::{Deserialize, Serialize};
use tokio_util::codec::LengthDelimitedCodec;

use super::accounts::Accounts;
use crate::protocol::{Inventory, MAX_MESSAGE_BYTES, Order, ToServer};

#[derive(Debug, Serialize, Deserialize)]
pub enum ToKeeper {
    /// The first item on a connection. The answer is the inventory.
    Attach {
        machine: Machine,
        kill_grace: Span,
    },
    /// The lease now lasts until this time on the boot clock.
    Renew(Time),
    Order(Order),
    /// The node has joined another cell: stop every task and exit.
    Leave,
    /// All that tasks may run as from now on.
    Accounts(Accounts),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromKeeper {
    Inventory(Inventory),
    Report(ToServer),
    /// Answers a renewal, which shows that the keeper is not stuck.
    Renewed,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Machine {
    pub node: Name,
    /// What `CUDA_VISIBLE_DEVICES` calls each device.
    pub gpus: Vec<String>,
}

pub fn codec() -> LengthDelimitedCodec {
    LengthDelimitedCodec::builder().max_frame_length(2 * MAX_MESSAGE_BYTES).new_codec()
}

/// A socket's path may be only 107 bytes long, so it is reached through the open directory.
pub fn socket_path(dir: &File) -> PathBuf {
    format!("/proc/self/fd/{}/keeper.sock", dir.as_raw_fd()).into()
}

/// Unlike the monotonic clock, it runs on while the machine is suspended, as time at the server does.
pub fn boot_clock() -> Time {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
    Time(now.tv_sec * 1_000_000 + now.tv_nsec / 1000)
}
