//! Turns an assignment into what `execve` takes: a program, arguments, an environment and a directory.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CString, OsStr};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ohm_cellstate::{AttemptId, NodeSpec, Program};
use rustix::fs::Access;

use super::output::OutputDir;
use crate::agent::accounts::Account;
use crate::agent::next_tasks::Assignment;
use crate::agent::wire::Machine;
use crate::home::TOKEN_VARIABLE;
use crate::protocol::is_passed_by_default;

const MARKER: &str = "OHM_ATTEMPT_KEY";
const PROGRESS: &str = "OHM_PROGRESS";
const OUTPUT_DIR: &str = "OHM_OUTPUT_DIR";
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// The task would not start on a healthy node either.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct TaskFault(pub String);

pub struct Command {
    /// `None` for the keeper's own.
    pub account: Option<Arc<Account>>,
    pub program: CString,
    pub arguments: Vec<CString>,
    pub environment: Vec<CString>,
    pub cwd: CString,
    pub output: Option<OutputDir>,
    /// For the top of its standard error.
    pub warning: Option<String>,
}

/// What a task gets where its job says nothing, as when it came through the API.
pub struct Defaults {
    environment: BTreeMap<String, String>,
    cwd: PathBuf,
    keeper: u32,
    cell: String,
}

impl Defaults {
    pub fn new(keeper_dir: &Path) -> Self {
        let variables = std::env::vars_os()
            .filter_map(|(key, value)| Some((key.into_string().ok()?, value.into_string().ok()?)));
        let mut environment: BTreeMap<_, _> =
            variables.filter(|(key, _)| is_passed_by_default(key)).collect();
        environment.entry("PATH".into()).or_insert_with(|| DEFAULT_PATH.into());
        Self {
            environment,
            cwd: dirs::home_dir().filter(|home| home.is_dir()).unwrap_or_else(|| "/".into()),
            keeper: crc32fast::hash(keeper_dir.as_os_str().as_encoded_bytes()),
            cell: keeper_dir.file_name().unwrap_or_default().to_string_lossy().into(),
        }
    }

    /// The entry of its environment by which an attempt's processes can be found if the keeper dies.
    pub fn marker(&self, attempt: AttemptId) -> String {
        format!("{MARKER}={:08x}-{attempt}", self.keeper)
    }
}

/// These look at files, so they are called as the task's account.
impl Command {
    pub fn new(
        assignment: &Assignment,
        account: Option<Arc<Account>>,
        machine: &Machine,
        defaults: &Defaults,
        ports: &[u16],
        progress: &Path,
    ) -> Result<Self> {
        let Assignment { stage, task } = assignment;
        let home = account.as_ref().map(|account| Path::new(&account.home));
        let start = home.map_or(&*defaults.cwd, |home| if home.is_dir() { home } else { Path::new("/") });
        let cwd = stage.cwd.as_ref().map_or_else(|| start.into(), |cwd| start.join(cwd));
        let output = OutputDir::of(assignment, account.clone(), &cwd, &defaults.cell);
        let gpus: Option<Vec<_>> =
            task.devices.iter().map(|device| machine.gpus.get(device).map(String::as_str)).collect();
        let ports: Vec<_> = ports.iter().map(u16::to_string).collect();
        let own = [
            ("OHM_JOB_ID", stage.id.job.to_string()),
            ("OHM_STAGE", stage.name.to_string()),
            ("OHM_TASK_INDEX", task.index.to_string()),
            ("OHM_TASK_COUNT", stage.count.to_string()),
            ("OHM_ATTEMPT", task.number.to_string()),
            ("OHM_NODE", machine.node.to_string()),
            ("OHM_PORTS", ports.join(",")),
            // Empty for a task with no GPU, which hides them all from it.
            ("CUDA_VISIBLE_DEVICES", gpus.context("its GPU is no longer on the node")?.join(",")),
            // CUDA otherwise numbers devices fastest first, and not as nvidia-smi does.
            ("CUDA_DEVICE_ORDER", "PCI_BUS_ID".into()),
        ];
        let home = home.map(|home| ("HOME".to_owned(), home.to_string_lossy().into_owned()));
        let inherited =
            defaults.environment.iter().chain(home.iter().map(|(key, value)| (key, value))).chain(&stage.env);
        let inherited = inherited.map(|(key, value)| (key.as_str(), value.as_str()));
        let mut environment: BTreeMap<_, _> =
            inherited.chain(own.iter().map(|(key, value)| (*key, value.as_str()))).collect();
        environment.retain(|key, _| ![TOKEN_VARIABLE, MARKER, PROGRESS, OUTPUT_DIR].contains(key));
        let entries = environment
            .iter()
            .map(|(key, value)| entry(key, value))
            .chain(output.iter().map(|dir| entry(OUTPUT_DIR, dir.path())))
            .chain([entry(PROGRESS, progress), defaults.marker(task.attempt).into()]);

        let fill = |argument: &String| {
            task.item
                .as_ref()
                .map_or_else(|| argument.clone(), |item| argument.replace(Program::PLACEHOLDER, item))
        };
        let arguments: Vec<_> = stage.command.iter().map(fill).collect();
        let program = find_program(
            arguments.first().context("there is no command")?,
            environment["PATH"],
            &cwd,
            account.is_some(),
        )?;
        Ok(Self {
            program: CString::new(program.into_os_string().into_vec())?,
            arguments: arguments.into_iter().map(CString::new).collect::<Result<_, _>>()?,
            environment: entries.map(CString::new).collect::<Result<_, _>>()?,
            cwd: CString::new(cwd.into_os_string().into_vec())?,
            account,
            output,
            warning: None,
        })
    }

    pub fn make_output_dir(&mut self) -> Result<(), TaskFault> {
        // A missing `cwd` is a failure, and must not be made along with it.
        let has_cwd = || rustix::fs::stat(&*self.cwd).is_ok();
        if let Some(dir) = self.output.as_ref().filter(|_| has_cwd()) {
            let fault =
                |error| TaskFault(format!("cannot make a directory in output {:?}: {error}", dir.parent));
            self.warning = dir.create().map_err(fault)?;
        }
        Ok(())
    }
}

fn entry(key: &str, value: impl AsRef<OsStr>) -> Vec<u8> {
    [key.as_bytes(), b"=", value.as_ref().as_bytes()].concat()
}

/// Looks on the task's own `PATH`, as a shell in its directory would.
fn find_program(name: &str, path: &str, cwd: &Path, is_for_another: bool) -> Result<PathBuf> {
    if name.contains('/') {
        return Ok(name.into());
    }
    let is_program = |file: &PathBuf| match is_for_another {
        // `access` would answer for root, whom a file server may refuse.
        true => file.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0),
        false => rustix::fs::access(file, Access::EXEC_OK).is_ok() && file.is_file(),
    };
    let found = path.split(':').map(|dir| cwd.join(dir).join(name)).find(is_program);
    let hint = if name.contains(' ') {
        "; no shell is involved, so give each word apart, or use `sh -c`"
    } else {
        ""
    };
    Ok(found.ok_or_else(|| TaskFault(format!("program {name:?} was not found on PATH{hint}")))?)
}

/// Hands ports out in turn, so that one is not used again while old connections to it linger.
pub struct Ports {
    next: u16,
    taken: BTreeSet<u16>,
}

impl Ports {
    pub fn new() -> Self {
        // At random, to keep apart from another agent on the same host.
        Self { next: rand::random_range(NodeSpec::PORTS), taken: BTreeSet::new() }
    }

    pub fn take(&mut self, count: u32) -> Result<Vec<u16>> {
        let is_free = |port: &u16| {
            !self.taken.contains(port) && TcpListener::bind((Ipv4Addr::UNSPECIFIED, *port)).is_ok()
        };
        let ports: Vec<_> = (self.next..NodeSpec::PORTS.end)
            .chain(NodeSpec::PORTS.start..self.next)
            .filter(is_free)
            .take(count as usize)
            .collect();
        ensure!(
            ports.len() == count as usize,
            "only {} ports from {} to {} are free",
            ports.len(),
            NodeSpec::PORTS.start,
            NodeSpec::PORTS.end - 1
        );
        self.next = ports.last().map_or(self.next, |last| last + 1);
        self.taken.extend(&ports);
        Ok(ports)
    }

    pub fn give_back(&mut self, ports: &[u16]) {
        ports.iter().for_each(|port| _ = self.taken.remove(port));
    }
}
