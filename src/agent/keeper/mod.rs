//! The keeper: the process that starts a node's tasks, watches them, and stops them when the lease lapses.
//!
//! It is one thread around one `epoll`, and never waits for the agent, so a dead or frozen agent holds nothing up.

mod cgroup;
mod command;
mod identity;
mod journal;
mod output;
mod process;
mod progress;
mod supervisor;
mod sys;
mod traffic;
mod tree;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::{Buf, Bytes, BytesMut};
use ohm_cellstate::{Span, Time};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::process::{Pid, PidfdFlags};
use tokio_util::codec::{Decoder, Encoder, LengthDelimitedCodec};

pub use self::cgroup::lowest_memory_limit;
use self::supervisor::Supervisor;
use super::wire::{self, FromKeeper, ToKeeper, boot_clock};
use crate::{home, protocol};

/// How long a new keeper waits for the agent that started it.
const FIRST_ATTACH: Span = Span::from_secs(30);

/// What an `epoll` event is about. Higher numbers are tasks' pipes.
#[derive(Clone, Copy, PartialEq, strum::FromRepr)]
#[repr(u64)]
enum Source {
    Signals,
    Listener,
    Agent,
    Outputs,
    Owner,
}

const FIRST_PIPE: u64 = Source::Owner as u64 + 1;

/// Returns once it has no tasks and no agent. With an `owner`, it stops all tasks when that process ends.
pub fn run(dir: &Path, owner: Option<i32>) -> Result<()> {
    sys::close_inherited_files()?;
    let Some(_lock) = home::try_lock(&dir.join("keeper.lock"))? else { return Ok(()) };
    let signals = sys::Signals::take_over().context("cannot take over signals")?;
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    // The allocator has turned huge pages off for this process, and tasks would inherit that.
    rustix::thread::disable_transparent_huge_pages(false)?;
    let poller = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    let watch = |source: &dyn AsFd, name: Source| {
        epoll::add(&poller, source, EventData::new_u64(name as u64), EventFlags::IN)
    };
    let mut supervisor = Supervisor::open(dir, poller.try_clone()?)?;

    let open_dir = File::open(dir)?;
    _ = fs::remove_file(wire::socket_path(&open_dir));
    let listener = UnixListener::bind(wire::socket_path(&open_dir)).context("cannot listen for the agent")?;
    let mut owner: Option<OwnedFd> = owner
        .and_then(Pid::from_raw)
        .map(|pid| rustix::process::pidfd_open(pid, PidfdFlags::empty()))
        .transpose()?;
    watch(&signals, Source::Signals)?;
    watch(&listener, Source::Listener)?;
    watch(&supervisor.outputs(), Source::Outputs)?;
    owner.iter().try_for_each(|owner| watch(owner, Source::Owner))?;

    let mut agent: Option<Agent> = None;
    let (mut stay_until, mut is_leaving) = (boot_clock() + FIRST_ATTACH, false);
    let mut events = Vec::with_capacity(256);
    while !supervisor.is_idle() || !is_leaving && (agent.is_some() || boot_clock() < stay_until) {
        let now = boot_clock();
        let deadline =
            supervisor.next_deadline().min(if now < stay_until { stay_until } else { Time::NEVER });
        let timeout =
            (deadline != Time::NEVER).then(|| Duration::from(deadline - now).try_into()).transpose()?;
        match epoll::wait(&poller, rustix::buffer::spare_capacity(&mut events), timeout.as_ref()) {
            Err(rustix::io::Errno::INTR) => continue,
            other => other?,
        };
        // Ended tasks first: one that has finished by itself must not be taken for one that an order stopped.
        events.sort_unstable_by_key(|event| event.data.u64());
        for token in events.drain(..).map(|event| event.data.u64()) {
            match Source::from_repr(token) {
                Some(Source::Signals) => {
                    is_leaving |= signals.read_asks_to_leave()?;
                    supervisor.reap()?;
                }
                Some(Source::Listener) => {
                    let (socket, _) = listener.accept()?;
                    socket.set_nonblocking(true)?;
                    // Edge-triggered, so that it also says when a full socket has room again.
                    let flags = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
                    epoll::add(&poller, &socket, EventData::new_u64(Source::Agent as u64), flags)?;
                    (agent, stay_until) = (Some(Agent::new(socket)), Time::default());
                }
                Some(Source::Agent) => match agent.as_mut().map(Agent::receive) {
                    Some(Ok(items)) => {
                        items.into_iter().try_for_each(|item| obey(&mut supervisor, &mut agent, item))?
                    }
                    _ => agent = None,
                },
                Some(Source::Outputs) => supervisor.finish_settled(),
                Some(Source::Owner) => is_leaving |= owner.take().is_some(),
                None => supervisor.drain_pipe(token)?,
            }
        }
        if is_leaving {
            supervisor.stop_everything();
        }
        let reports = supervisor.attend()?;
        agent.take_if(|agent| {
            agent.has_gone || agent.send(reports.into_iter().map(FromKeeper::Report)).is_err()
        });
    }
    supervisor.close()
}

fn obey(supervisor: &mut Supervisor, agent: &mut Option<Agent>, item: ToKeeper) -> Result<()> {
    match item {
        ToKeeper::Attach { machine, kill_grace } => {
            let inventory = supervisor.attach(machine, kill_grace);
            agent.take_if(|agent| agent.attach(inventory).is_err());
        }
        ToKeeper::Renew(until) => {
            supervisor.renew(until);
            agent.take_if(|agent| agent.send([FromKeeper::Renewed]).is_err());
        }
        ToKeeper::Accounts(accounts) => supervisor.set_accounts(accounts),
        ToKeeper::Leave => supervisor.stop_everything(),
        ToKeeper::Order(order) => supervisor.obey(order)?,
    }
    Ok(())
}

/// The connection to the agent. What it has not read yet waits here.
struct Agent {
    socket: UnixStream,
    codec: LengthDelimitedCodec,
    incoming: BytesMut,
    outgoing: BytesMut,
    /// Nothing is sent before the inventory, which covers it.
    is_attached: bool,
    has_gone: bool,
}

impl Agent {
    fn new(socket: UnixStream) -> Self {
        Self {
            socket,
            codec: wire::codec(),
            incoming: BytesMut::new(),
            outgoing: BytesMut::new(),
            is_attached: false,
            has_gone: false,
        }
    }

    fn receive(&mut self) -> Result<Vec<ToKeeper>> {
        let mut buffer = [0; 16 << 10];
        loop {
            match self.socket.read(&mut buffer) {
                // What it sent before it went still counts.
                Ok(0) => {
                    self.has_gone = true;
                    break;
                }
                Ok(count) => self.incoming.extend_from_slice(&buffer[..count]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error.into()),
            }
        }
        let mut items = Vec::new();
        while let Some(frame) = self.codec.decode(&mut self.incoming)? {
            items.extend(protocol::decode(&frame)?);
        }
        Ok(items)
    }

    fn attach(&mut self, inventory: protocol::Inventory) -> io::Result<()> {
        self.is_attached = true;
        self.send([FromKeeper::Inventory(inventory)])
    }

    fn send(&mut self, items: impl IntoIterator<Item = FromKeeper>) -> io::Result<()> {
        use protocol::ToServer::{Candidates, Samples};
        // A frozen agent is owed every result, but only the latest of what is repeated.
        let is_wanted = |item: &FromKeeper| {
            self.outgoing.is_empty() || !matches!(item, FromKeeper::Report(Samples(_) | Candidates(_)))
        };
        let frame = protocol::encode_all(items.into_iter().filter(is_wanted));
        if self.is_attached && !frame.is_empty() {
            self.codec.encode(Bytes::from(frame), &mut self.outgoing)?;
        }
        while !self.outgoing.is_empty() {
            match self.socket.write(&self.outgoing) {
                Ok(count) => self.outgoing.advance(count),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
