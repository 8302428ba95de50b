//! A backup of the state as a file, and the way back from one.
//!
//! It is a `.tar.gz` of the server's directory, so common tools can read it, and gzip's checksum covers all of it.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flate2::Compression;
use flate2::bufread::MultiGzDecoder;
use flate2::write::GzEncoder;
use ohm_cellstate::{Invalid, State};
use ohm_schedulers::pool::Clock;

use super::{CREATED, DATABASE, Durability, LOCK, Store};
use crate::home::{self, Home};

/// `database` is a copy. The directory's other files, such as the certificate, are replaced only as a whole.
pub fn pack(mut database: File, dir: &Path, output: impl Write) -> io::Result<()> {
    let mut archive = tar::Builder::new(GzEncoder::new(output, Compression::fast()));
    for entry in fs::read_dir(dir)? {
        let (name, path) = entry.map(|entry| (entry.file_name(), entry.path()))?;
        if name.to_str().is_some_and(is_carried) && path.is_file() {
            archive.append_path_with_name(path, name)?;
        }
    }
    // Last, since a builder that fails still ends its archive: one that lacks anything then lacks this.
    archive.append_file(DATABASE, &mut database)?;
    archive.into_inner()?.finish()?.flush()
}

/// Beside the database. Temporary files start with a dot.
fn is_carried(name: &str) -> bool {
    !name.starts_with('.')
        && !name.contains('/')
        && !name.starts_with(DATABASE)
        && ![LOCK, CREATED].contains(&name)
}

/// Reads a whole backup, and passes on each of its files.
pub fn read(backup: File, mut take: impl FnMut(&str, &mut dyn Read) -> io::Result<()>) -> io::Result<()> {
    let foreign = |cause: String| io::Error::new(io::ErrorKind::InvalidData, cause);
    let (mut archive, mut has_database) =
        (tar::Archive::new(MultiGzDecoder::new(BufReader::new(backup))), false);
    for entry in archive.entries()? {
        let mut entry = entry?;
        let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        if !entry.header().entry_type().is_file() || name != DATABASE && !is_carried(&name) {
            return Err(foreign(format!("it holds {name:?}")));
        }
        has_database |= name == DATABASE && entry.size() > 0;
        take(&name, &mut entry)?;
    }
    // The checksum is at the very end.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    has_database.then_some(()).ok_or_else(|| foreign(format!("it has no {DATABASE}")))
}

pub struct Restored {
    pub state: State,
    /// Where the state that was there before now is.
    pub replaced: Option<PathBuf>,
}

/// Nothing that is in `home` changes until the backup has been unpacked and the cell recovered from it.
pub fn restore(backup: &Path, home: &Home, may_replace: bool) -> Result<Restored> {
    let file = File::open(backup).map_err(|error| Invalid::new(backup.display(), error))?;
    home::create_private_dir(home.dir())?;
    ensure!(
        fs::metadata(home.dir())?.uid() == rustix::process::geteuid().as_raw(),
        "{} belongs to another account, whose server could not read the files; restore as that one",
        home.dir().display()
    );
    let dir = home.server_dir();
    let old_lock = dir.exists().then(|| Store::lock(&dir)).transpose()?;
    if old_lock.is_some() && !may_replace {
        bail!("{} already holds a cell; --replace moves it aside", dir.display());
    }

    let scratch = tempfile::Builder::new().prefix(".restoring-").tempdir_in(home.dir())?;
    let unpacked = scratch.path().join("server");
    home::create_private_dir(&unpacked)?;
    let state = unpack(file, &unpacked, backup)?;
    let now = jiff::Timestamp::now();
    let replaced = old_lock.as_ref().map(|_| dir.with_file_name(format!("server-until-{}", file_time(now))));
    if let Some(aside) = &replaced {
        fs::rename(&dir, aside).with_context(|| format!("cannot move {} aside", dir.display()))?;
    }
    fs::rename(&unpacked, &dir).with_context(|| format!("cannot create {}", dir.display()))?;
    File::open(home.dir())?.sync_all()?;
    Ok(Restored { state, replaced })
}

/// Sorts by time, and has no colon, which `tar` and `scp` would take for the end of a host's name.
pub fn file_time(time: jiff::Timestamp) -> String {
    time.strftime("%Y%m%dT%H%M%S%.3fZ").to_string()
}

fn unpack(file: File, dir: &Path, backup: &Path) -> Result<State> {
    let write = |name: &str, contents: &mut dyn Read| {
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(dir.join(name))?;
        io::copy(contents, &mut file)?;
        file.sync_all()
    };
    let is_bad = |cause: &dyn std::fmt::Display| {
        Invalid::new(backup.display(), format_args!("is damaged, or was not made by `ohm backup`: {cause}"))
    };
    match read(file, write) {
        // Faults of the contents have no such number.
        Err(error) if error.raw_os_error().is_none() => bail!(is_bad(&error)),
        other => other.with_context(|| format!("cannot unpack {}", backup.display()))?,
    }
    // With the marker, a database that is not ohm's is refused and not set up.
    home::replace_file(&dir.join(CREATED), b"")?;
    let (mut store, mut state) = Store::open(dir, Durability::Synced)
        .map_err(|error| Invalid::new(backup.display(), error.root_cause()))?;
    state.skip_lost_ids(Clock::start(state.time()).now() - state.time());
    store.fold_log(&state)?;
    store.commit(&state)?;
    Ok(state)
}
