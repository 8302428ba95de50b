//! The agent's side of the link to its keeper, which it starts if none is running.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use super::logs;
use super::server_link::Runner;
use super::wire::{self, FromKeeper, Machine, ToKeeper};
use crate::home::{self, TOKEN_VARIABLE};
use crate::protocol::{self, CellId, Inventory, Terms, ToServer};

const LOG_SWEEP_EVERY: Duration = Duration::from_secs(60);

pub struct KeeperLink {
    agent_dir: PathBuf,
    machine: Machine,
    is_embedded: bool,
    attached: Option<Attached>,
}

struct Attached {
    dir: PathBuf,
    socket: Framed<UnixStream, LengthDelimitedCodec>,
    /// Ends when it is dropped.
    _log_sweeper: JoinSet<()>,
}

impl KeeperLink {
    pub fn new(agent_dir: PathBuf, machine: Machine, is_embedded: bool) -> Self {
        Self { agent_dir, machine, is_embedded, attached: None }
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
        protocol::decode(&frame)
            .context("the keeper is of another version; it exits when its tasks have ended")
    }

    fn socket(&mut self) -> Result<&mut Framed<UnixStream, LengthDelimitedCodec>> {
        self.attached.as_mut().map(|attached| &mut attached.socket).context("there is no keeper")
    }
}

impl Runner for KeeperLink {
    async fn attach(&mut self, cell: CellId, terms: Terms) -> Result<(u64, Inventory)> {
        let dir = self.agent_dir.join(cell.to_string());
        home::create_private_dir(&dir)?;
        let identity = identity(&dir.join("identity"))?;
        let socket = Framed::new(self.connect(&dir).await?, wire::codec());
        let (mut log_sweeper, log_dir) = (JoinSet::new(), logs::dir_in(&dir));
        log_sweeper.spawn(async move {
            loop {
                let dir = log_dir.clone();
                if let Ok(Err(error)) =
                    tokio::task::spawn_blocking(move || logs::sweep(&dir, logs::KEPT)).await
                {
                    tracing::warn!("cannot remove old logs: {error}");
                }
                sleep(LOG_SWEEP_EVERY).await;
            }
        });
        self.attached = Some(Attached { dir, socket, _log_sweeper: log_sweeper });
        self.send(vec![ToKeeper::Attach { machine: self.machine.clone(), kill_grace: terms.kill_grace }])
            .await?;
        match self.receive().await?.pop() {
            Some(FromKeeper::Inventory(inventory)) => Ok((identity, inventory)),
            _ => bail!("the keeper sent no inventory"),
        }
    }

    async fn send(&mut self, items: Vec<ToKeeper>) -> Result<()> {
        let mut frame = Vec::new();
        items.iter().for_each(|item| protocol::encode(item, &mut frame));
        if !frame.is_empty() {
            self.socket()?.send(Bytes::from(frame)).await.context("the keeper has gone")?;
        }
        Ok(())
    }

    async fn reports(&mut self) -> Result<Vec<ToServer>> {
        let report = |item| if let FromKeeper::Report(report) = item { Some(report) } else { None };
        Ok(self.receive().await?.into_iter().filter_map(report).collect())
    }

    fn log_dir(&self) -> Option<PathBuf> {
        self.attached.as_ref().map(|attached| logs::dir_in(&attached.dir))
    }
}

/// It lives beside the journal: an agent that has one has the other, and so knows what the node has run.
fn identity(path: &Path) -> Result<u64> {
    if !path.exists() {
        home::replace_file(path, rand::random::<u64>().to_string().as_bytes())?;
    }
    fs::read_to_string(path)?.trim().parse().with_context(|| format!("{} is damaged", path.display()))
}
