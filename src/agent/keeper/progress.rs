//! What tasks say of their own progress, each in the file that its `OHM_PROGRESS` names.
//!
//! The task makes the file, so one that reports nothing costs none.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use ohm_cellstate::{AttemptId, Progress, Span};

use super::identity::act_as;
use crate::agent::accounts::Account;

/// Only so much of the end of a file is read.
const TAIL: u64 = 128;

pub struct ProgressDir {
    own: PathBuf,
    /// By uid. Other accounts cannot enter the keeper's directory.
    others: BTreeMap<u32, AccountDir>,
}

impl ProgressDir {
    /// What an earlier keeper left is removed.
    pub fn create(keeper_dir: &Path) -> io::Result<Self> {
        let own = keeper_dir.join("progress");
        _ = fs::remove_dir_all(&own);
        fs::create_dir_all(&own).map(|()| Self { own, others: BTreeMap::new() })
    }

    pub fn file(&self, attempt: AttemptId) -> ProgressFile {
        ProgressFile::new(&self.own, None, attempt)
    }

    pub fn file_of(&mut self, account: &Arc<Account>, attempt: AttemptId) -> io::Result<ProgressFile> {
        if !self.others.get(&account.uid).is_some_and(AccountDir::is_intact) {
            self.others.insert(account.uid, AccountDir::create(account)?);
        }
        Ok(ProgressFile::new(&self.others[&account.uid].path, Some(account.clone()), attempt))
    }
}

impl Drop for ProgressDir {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.own);
    }
}

struct AccountDir {
    path: PathBuf,
    account: Arc<Account>,
    /// systemd's cleaning of /tmp leaves a locked directory alone.
    _lock: File,
}

impl AccountDir {
    fn create(account: &Arc<Account>) -> io::Result<Self> {
        act_as(Some(account), || {
            let private = fs::Permissions::from_mode(0o700);
            // Not TMPDIR, which may be root's own.
            let path = tempfile::Builder::new()
                .prefix("ohm-progress-")
                .permissions(private)
                .tempdir_in("/tmp")?
                .keep();
            let lock = File::options().read(true).custom_flags(libc::O_DIRECTORY).open(&path)?;
            _ = lock.try_lock_shared();
            Ok(Self { path, account: account.clone(), _lock: lock })
        })?
    }

    fn is_intact(&self) -> bool {
        fs::symlink_metadata(&self.path).is_ok_and(|dir| dir.is_dir() && dir.uid() == self.account.uid)
    }
}

impl Drop for AccountDir {
    fn drop(&mut self) {
        _ = act_as(Some(&self.account), || fs::remove_dir_all(&self.path));
    }
}

/// The file is removed when this is dropped.
pub struct ProgressFile {
    pub path: PathBuf,
    account: Option<Arc<Account>>,
    /// Its time and length when it was last read.
    seen: Option<(SystemTime, u64)>,
    latest: Option<(Progress, Span)>,
}

impl ProgressFile {
    fn new(dir: &Path, account: Option<Arc<Account>>, attempt: AttemptId) -> Self {
        Self { path: dir.join(attempt.to_string()), account, seen: None, latest: None }
    }

    /// The last value that made sense, and how long the task had run when it wrote that.
    pub fn read(&mut self, run_time: Span) -> Option<(Progress, Span)> {
        if let Ok(Some((progress, written))) = act_as(self.account.clone().as_deref(), || self.read_news()) {
            // The wall clock may have been set meanwhile.
            let age = Span::from(written.elapsed().unwrap_or_default());
            let earliest = self.latest.map_or(Span::ZERO, |(_, at)| at);
            self.latest = Some((progress, (run_time - age).max(earliest)));
        }
        self.latest
    }

    fn read_news(&mut self) -> Option<(Progress, SystemTime)> {
        let metadata = fs::symlink_metadata(&self.path).ok().filter(fs::Metadata::is_file)?;
        let (written, length) = (metadata.modified().ok()?, metadata.len());
        // The flags are for whatever may have taken its place since.
        let flags = libc::O_NONBLOCK | libc::O_NOFOLLOW | libc::O_NOCTTY;
        let file = File::options().read(true).custom_flags(flags).open(&self.path).ok()?;
        let mut tail = [0; TAIL as usize];
        let count = file.read_at(&mut tail, length.saturating_sub(TAIL)).ok()?;
        let text = String::from_utf8_lossy(&tail[..count]);
        let is_cut = length > TAIL;
        let line =
            text.split(['\n', '\r']).skip(is_cut.into()).filter(|line| !line.trim().is_empty()).last()?;
        let progress = parse(line)?;
        // A file's time is coarse, so it can stay the same while the value does not.
        let is_rewritten = self.seen.replace((written, length)) != Some((written, length));
        (is_rewritten || self.latest.is_none_or(|(known, _)| known != progress))
            .then_some((progress, written))
    }
}

impl Drop for ProgressFile {
    fn drop(&mut self) {
        _ = act_as(self.account.as_deref(), || {
            if fs::remove_file(&self.path).is_err_and(|error| error.kind() == ErrorKind::IsADirectory) {
                _ = fs::remove_dir_all(&self.path);
            }
        });
    }
}

/// `0.4`, `40%` or `4/10`. A bare `40` is refused, or a count of percents would start with `1` for all done.
fn parse(line: &str) -> Option<Progress> {
    let number =
        |text: &str| text.trim().replace(',', ".").parse::<f64>().ok().filter(|number| number.is_finite());
    let line = line.trim_start_matches('\u{feff}').trim();
    let part = match (line.strip_suffix('%'), line.split_once('/')) {
        (Some(percent), _) => number(percent)? / 100.0,
        (_, Some((done, all))) => number(done)? / number(all)?,
        _ => number(line)?,
    };
    (part as f32).try_into().ok()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn part(file: &mut ProgressFile) -> Option<f32> {
        file.read(Span::from_secs(60)).map(|(progress, _)| progress.as_f64() as f32)
    }

    #[test]
    fn no_line_causes_a_panic() {
        crate::fuzz::fuzz(&["0.4", "40 %", "4/10"], 2000, |bytes| {
            parse(&String::from_utf8_lossy(bytes)).is_some()
        });
    }

    #[test]
    fn it_takes_what_people_write_and_keeps_it_through_garbage() {
        let dir = tempfile::tempdir().unwrap();
        let dir = ProgressDir::create(dir.path()).unwrap();
        let appended = "0.1\n".repeat(1000) + "0.4\n\n";
        for text in [
            "0.4",
            ".4\n",
            "40%\r\n",
            " 40 %",
            "4/10\n",
            "2 / 5",
            "\u{feff}0,4\n",
            "4e-1",
            "1%\r40%\r",
            &appended,
        ] {
            let mut file = dir.file(AttemptId(1));
            assert_eq!(part(&mut file), None);
            fs::write(&file.path, text).unwrap();
            assert_eq!(part(&mut file), Some(0.4), "{text:?}");
            let endless = "9".repeat(1000) + &"0".repeat(1000);
            for garbage in
                ["", "\n", "40", "-0.1", "101%", "1/0", "0/0", "nan", "half", "0.5 0.6", "\0", &endless]
            {
                fs::write(&file.path, garbage).unwrap();
                assert_eq!(part(&mut file), Some(0.4), "{garbage:?}");
            }
        }
    }

    #[test]
    fn a_value_is_dated_by_its_file() {
        let dir = tempfile::tempdir().unwrap();
        let dir = ProgressDir::create(dir.path()).unwrap();
        let mut file = dir.file(AttemptId(1));
        fs::write(&file.path, "0.5").unwrap();
        File::open(&file.path).unwrap().set_modified(SystemTime::now() - Duration::from_secs(600)).unwrap();
        let (_, at) = file.read(Span::from_secs(1000)).unwrap();
        assert!((Span::from_secs(390)..=Span::from_secs(400)).contains(&at), "{at}");
        assert_eq!(file.read(Span::from_secs(2000)).unwrap().1, at);
    }

    #[test]
    fn what_is_not_a_small_file_is_ignored_and_removed() {
        let dir = tempfile::tempdir().unwrap();
        let (other, progress) = (dir.path().join("other"), ProgressDir::create(dir.path()).unwrap());
        fs::write(&other, "0.5").unwrap();
        let makers: [&dyn Fn(&Path); 4] = [
            &|path| rustix::fs::mkfifoat(rustix::fs::CWD, path, rustix::fs::Mode::RWXU).unwrap(),
            &|path| std::os::unix::fs::symlink(&other, path).unwrap(),
            &|path| fs::create_dir_all(path.join("inner")).unwrap(),
            &|path| File::create(path).unwrap().set_len(1 << 36).unwrap(),
        ];
        for make in makers {
            let mut file = progress.file(AttemptId(1));
            make(&file.path);
            assert_eq!(part(&mut file), None);
            drop(file);
            assert_eq!(fs::read_dir(&progress.own).unwrap().count(), 0);
        }
        assert!(other.exists());
    }
}
