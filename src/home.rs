//! `$OHM_DIR`: where state lives, and the files in it that say how to reach the server.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::net::IpAddr;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use ohm_cellstate::{Invalid, require};
use reqwest::Url;
use serde::{Deserialize, Serialize};

use crate::{files, tls};

pub const SERVER_VARIABLE: &str = "OHM_SERVER";
pub const TOKEN_VARIABLE: &str = "OHM_TOKEN";
const CERTIFICATE_VARIABLE: &str = "OHM_CERTIFICATE";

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
        if let Some(access) = Access::from_environment()? {
            return Ok(Some(access));
        }
        let (url, token) = (variable(SERVER_VARIABLE), variable(TOKEN_VARIABLE));
        Ok(match Access::read(&self.access_file())? {
            Some(stored) => Some(Access {
                url: url.unwrap_or(stored.url),
                token: token.unwrap_or(stored.token),
                certificate: given_certificate()?.or(stored.certificate),
            }),
            None if url.is_some() => bail!("{SERVER_VARIABLE} is set, but {TOKEN_VARIABLE} is not"),
            None if self.server_dir().exists() => {
                bail!(
                    "the server on {} is not ready: there is no access.json; start it with `ohm serve`",
                    self.0.display()
                )
            }
            None => None,
        })
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn given_certificate() -> Result<Option<String>> {
    let read =
        |file: String| read_certificate(file.as_ref()).map_err(|fault| fault.within(CERTIFICATE_VARIABLE));
    Ok(variable(CERTIFICATE_VARIABLE).map(read).transpose()?)
}

/// The certificates in a PEM file, and nothing else of it.
pub fn read_certificate(file: &Path) -> Result<String, Invalid> {
    Ok(tls::to_pem(&tls::certificates(file.display(), &files::read_text(file)?)?))
}

/// For a host as an address writes it.
pub fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host.eq_ignore_ascii_case("localhost")
        || address.is_ok_and(|address| address.to_canonical().is_loopback())
}

/// Where a server is, and how to know it.
#[derive(Clone)]
pub struct Endpoint {
    pub url: String,
    pub certificate: Option<String>,
}

impl Endpoint {
    pub fn with(&self, token: String) -> Access {
        Access { url: self.url.clone(), token, certificate: self.certificate.clone() }
    }
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access {
    pub url: String,
    pub token: String,
    /// In PEM: the server's own, or its authority's. With none, the system's authorities are trusted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub certificate: Option<String>,
}

impl Access {
    /// If the environment gives both the address and the token.
    pub fn from_environment() -> Result<Option<Self>> {
        let Some((url, token)) = variable(SERVER_VARIABLE).zip(variable(TOKEN_VARIABLE)) else {
            return Ok(None);
        };
        Ok(Some(Self { url, token, certificate: given_certificate()? }))
    }

    pub fn endpoint(&self) -> Endpoint {
        Endpoint { url: self.url.clone(), certificate: self.certificate.clone() }
    }

    /// An address to which it is safe to send the token.
    pub fn address(&self) -> Result<Url, Invalid> {
        let place = format!("server {:?}", self.url);
        let address =
            Url::parse(&self.url).ok().filter(|address| matches!(address.scheme(), "http" | "https"));
        let address =
            address.ok_or_else(|| Invalid::new(&place, "is not an address such as http://127.0.0.1:7460"))?;
        require!(
            address.scheme() == "https" || address.host_str().is_some_and(is_loopback),
            place,
            "plain HTTP is only for loopback, since others could read the token; use https://"
        );
        Ok(address)
    }

    /// `None` for plain HTTP.
    pub fn tls(&self) -> Result<Option<rustls::ClientConfig>> {
        (self.address()?.scheme() == "https")
            .then(|| tls::client_config(self.certificate.as_deref()))
            .transpose()
    }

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

/// A file with mode 0600 that did not exist, and is removed again unless it is kept.
pub struct NewFile(tempfile::NamedTempFile);

impl NewFile {
    pub fn create(path: &Path) -> Result<Self> {
        let file = File::options().write(true).create_new(true).mode(0o600).open(path);
        let file =
            file.map_err(|error| Invalid::new(path.display(), format_args!("cannot be created: {error}")))?;
        Ok(Self(tempfile::NamedTempFile::from_parts(file, tempfile::TempPath::try_from_path(path)?)))
    }

    pub fn keep(mut self, contents: &[u8]) -> Result<()> {
        self.0.write_all(contents)?;
        Ok(self.0.keep()?.0.sync_all()?)
    }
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
