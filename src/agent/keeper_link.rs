//! The agent's side of the link to its keeper, which it starts if none is running.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use rustix::process::{Pid, Signal};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use super::logs;
use super::server_link::Runner;
use super::wire::{self, FromKeeper, Machine, ToKeeper};
use crate::home::{self, TOKEN_VARIABLE};
use crate::protocol::{self, CellId, Inventory, ToServer};
use ohm_cellstate::Terms;

const STUCK: &str = "the keeper does not answer";
/// An agent that was itself frozen has not been listening, so the keeper always gets this long.
const LAST_CHANCE: Duration = Duration::from_secs(1);
const LOG_SWEEP_EVERY: Duration = Duration::from_secs(60);

pub struct KeeperLink {
    agent_dir: PathBuf,
    machine: Machine,
    is_embedded: bool,
    attached: Option<Attached>,
    /// Since when the keeper has owed an answer.
    unanswered: Option<Instant>,
}

struct Attached {
    dir: PathBuf,
    terms: Terms,
    socket: Framed<UnixStream, LengthDelimitedCodec>,
    /// Ends when it is dropped.
    _log_sweeper: JoinSet<()>,
}

impl KeeperLink {
    pub fn new(agent_dir: PathBuf, machine: Machine, is_embedded: bool) -> Self {
        Self { agent_dir, machine, is_embedded, attached: None, unanswered: None }
    }

    async fn connect(&self, dir: &Path) -> Result<UnixStream> {
        let open_dir = File::open(dir)?;
        let mut started: Option<Child> = None;
        loop {
            if let Ok(socket) = UnixStream::connect(wire::socket_path(&open_dir)).await {
                return Ok(socket);
            }
            match started.as_mut().map(Child::try_wait).transpose()? {
                Some(None) => {}
                Some(Some(status)) if !status.success() => {
                    bail!("the keeper failed ({status}); see {}", dir.join("keeper.log").display())
                }
                // One that finds its predecessor still leaving exits quietly.
                _ => started = Some(self.start_keeper(dir).context("cannot start the keeper")?),
            }
            sleep(Duration::from_millis(1)).await;
        }
    }

    fn start_keeper(&self, dir: &Path) -> std::io::Result<Child> {
        // This very program, even if the file has since been replaced by another version.
        let mut command = std::process::Command::new("/proc/self/exe");
        command.arg0("ohm").arg("keeper").arg(dir).env_remove(TOKEN_VARIABLE).process_group(0);
        if self.is_embedded {
            command.arg("--owner").arg(std::process::id().to_string());
        }
        let log = File::options().create(true).append(true).open(dir.join("keeper.log"))?;
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
        Command::from(command).spawn()
    }

    async fn receive(&mut self) -> Result<Vec<FromKeeper>> {
        let frame =
            self.socket()?.next().await.context("the keeper has gone")?.context("the keeper has gone")?;
        self.unanswered = None;
        protocol::decode(&frame)
            .context("the keeper is of another version; it exits when its tasks have ended")
    }

    /// A keeper that is silent for longer takes the node out of the cell, as a silent agent would.
    fn patience(&self) -> Duration {
        self.attached.as_ref().map_or(Duration::ZERO, |attached| attached.terms.silence().into())
    }

    fn socket(&mut self) -> Result<&mut Framed<UnixStream, LengthDelimitedCodec>> {
        self.attached.as_mut().map(|attached| &mut attached.socket).context("there is no keeper")
    }
}

impl Runner for KeeperLink {
    async fn attach(&mut self, cell: CellId, terms: Terms) -> Result<(u64, Inventory)> {
        // An answer may have come after the last connection to the server ended, and was never read.
        _ = timeout(Duration::ZERO, self.receive()).await;
        let dir = self.agent_dir.join(cell.to_string());
        home::create_private_dir(&dir)?;
        let identity = identity(&dir.join("identity"))?;
        let socket = Framed::new(self.connect(&dir).await?, wire::codec());
        let keeper = socket.get_ref().peer_cred()?.pid().and_then(Pid::from_raw);
        let mut log_sweeper = JoinSet::new();
        log_sweeper.spawn(sweep_logs(self.agent_dir.clone()));
        for other in cell_dirs(&self.agent_dir).filter(|other| *other != dir) {
            // Usually no keeper is there.
            _ = dismiss_keeper(&other).await;
        }
        self.attached = Some(Attached { dir, terms, socket, _log_sweeper: log_sweeper });
        self.send(vec![ToKeeper::Attach { machine: self.machine.clone(), kill_grace: terms.kill_grace }])
            .await?;

        let owed_for = self.unanswered.map_or(Duration::ZERO, |since| since.elapsed());
        match timeout(Duration::from(terms.lease).saturating_sub(owed_for).max(LAST_CHANCE), self.receive())
            .await
        {
            Ok(items) => match items?.pop() {
                Some(FromKeeper::Inventory(inventory)) => Ok((identity, inventory)),
                _ => bail!("the keeper sent no inventory"),
            },
            // It cannot be enforcing the lease. Its tasks die with it, and the next keeper clears what they leave.
            Err(_) => {
                rustix::process::kill_process(keeper.context(STUCK)?, Signal::KILL)?;
                self.unanswered = None;
                bail!("the keeper was stuck for the whole lease, and has been killed")
            }
        }
    }

    async fn send(&mut self, items: Vec<ToKeeper>) -> Result<()> {
        if items.iter().any(|item| matches!(item, ToKeeper::Attach { .. } | ToKeeper::Renew(_))) {
            self.unanswered.get_or_insert_with(Instant::now);
        }
        if !items.is_empty() {
            timeout(self.patience(), self.socket()?.send(Bytes::from(protocol::encode_all(&items))))
                .await
                .context(STUCK)?
                .context("the keeper has gone")?;
        }
        Ok(())
    }

    async fn reports(&mut self) -> Result<Vec<ToServer>> {
        let patience =
            self.unanswered.map_or(Duration::MAX, |since| self.patience().saturating_sub(since.elapsed()));
        let report = |item| if let FromKeeper::Report(report) = item { Some(report) } else { None };
        Ok(timeout(patience, self.receive()).await.context(STUCK)??.into_iter().filter_map(report).collect())
    }

    fn log_dir(&self) -> Option<PathBuf> {
        self.attached.as_ref().map(|attached| logs::dir_in(&attached.dir))
    }
}

/// One for each cell that the node has been in.
fn cell_dirs(agent_dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(agent_dir)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .filter(|path| path.is_dir())
}

/// Services of a cell that the node has left would otherwise run for ever, in room that is shown as free.
async fn dismiss_keeper(dir: &Path) -> std::io::Result<()> {
    let socket = UnixStream::connect(wire::socket_path(&File::open(dir)?)).await?;
    Framed::new(socket, wire::codec()).send(Bytes::from(protocol::encode_all([ToKeeper::Leave]))).await
}

async fn sweep_logs(agent_dir: PathBuf) {
    loop {
        for dir in cell_dirs(&agent_dir) {
            if let Ok(Err(error)) =
                tokio::task::spawn_blocking(move || logs::sweep(&logs::dir_in(&dir), logs::KEPT)).await
            {
                tracing::warn!("cannot remove old logs: {error}");
            }
        }
        sleep(LOG_SWEEP_EVERY).await;
    }
}

/// It lives beside the journal: an agent that has one has the other, and so knows what the node has run.
fn identity(path: &Path) -> Result<u64> {
    if !path.exists() {
        home::replace_file(path, rand::random::<u64>().to_string().as_bytes())?;
    }
    fs::read_to_string(path)?.trim().parse().with_context(|| format!("{} is damaged", path.display()))
}
