//! `$OHM_DIR`: where state lives, and the files in it that say how to reach the server.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use crate::files;

pub const SERVER_VARIABLE: &str = "OHM_SERVER";
pub const TOKEN_VARIABLE: &str = "OHM_TOKEN";

#[derive(Clone, Debug)]
pub struct Home(PathBuf);

impl Home {
    pub fn from_environment() -> Result<Self> {
        let dir = std::env::var_os("OHM_DIR").filter(|dir| !dir.is_empty()).map(PathBuf::from);
        let dir = dir
            .or_else(|| Some(dirs::state_dir()?.join("ohm")))
            .context("there is no home directory; set OHM_DIR")?;
        Ok(Self(std::path::absolute(dir)?))
    }

    pub fn at(dir: &Path) -> Self {
        Self(dir.into())
    }

    pub fn dir(&self) -> &Path {
        &self.0
    }

    pub fn server_dir(&self) -> PathBuf {
        self.0.join("server")
    }

    pub fn agent_dir(&self, name: &str) -> PathBuf {
        self.0.join("agents").join(name)
    }

    /// For clients.
    pub fn access_file(&self) -> PathBuf {
        self.0.join("access.json")
    }

    /// For agents. Its token can do only an agent's work.
    pub fn join_file(&self) -> PathBuf {
        self.0.join("join.json")
    }

    /// How a client reaches the server; `None` if none was ever set up.
    pub fn client_access(&self) -> Result<Option<Access>> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        Ok(match (variable(SERVER_VARIABLE), variable(TOKEN_VARIABLE)) {
            (Some(url), Some(token)) => Some(Access { url, token }),
            (url, token) => match Access::read(&self.access_file())? {
                Some(stored) => {
                    Some(Access { url: url.unwrap_or(stored.url), token: token.unwrap_or(stored.token) })
                }
                None if url.is_some() => bail!("{SERVER_VARIABLE} is set, but {TOKEN_VARIABLE} is not"),
                None if self.server_dir().exists() => {
                    bail!(
                        "the server on {} is not ready: there is no access.json; start it with `ohm serve`",
                        self.0.display()
                    )
                }
                None => None,
            },
        })
    }
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access {
    pub url: String,
    pub token: String,
}

impl Access {
    pub fn read(path: &Path) -> Result<Option<Self>> {
        let bytes = match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            other => other.with_context(|| format!("cannot read {}", path.display()))?,
        };
        Ok(Some(files::Document::new(path.display(), files::Format::Json, &bytes)?.parse()?))
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        replace_file(path, &serde_json::to_vec(self)?)
    }
}

/// Only its owner can enter it: it holds tokens, environments and logs.
pub fn create_private_dir(dir: &Path) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(dir)
        .with_context(|| format!("cannot create {}", dir.display()))
}

/// Writes a file with mode 0600, so that a crash leaves the old contents or the new.
pub fn replace_file(path: &Path, contents: &[u8]) -> Result<()> {
    let write = || -> std::io::Result<()> {
        let dir = path.parent().unwrap_or(Path::new("."));
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        file.write_all(contents)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        File::open(dir)?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// A lock that the kernel releases when its holder dies, or `None` if another process has it.
pub fn try_lock(path: &Path) -> Result<Option<File>> {
    let file = File::create(path).with_context(|| format!("cannot open {}", path.display()))?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => {
            Err(error).with_context(|| format!("cannot lock {}", path.display()))
        }
    }
}
