//! Tasks' output on the node's disk.
//!
//! Each stream of each attempt gets a file when it first writes, so a silent task costs none. The file holds the
//! number of bytes written so far, the beginning of the output, and then a ring with the most recent part.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use ohm_cellstate::{AttemptId, JobId};

use crate::protocol::{FULL_MESSAGE_BYTES, LogChunk, LogRead, LogReply, Stream};

const HEADER: u64 = 8;
const HEAD: u64 = 16 << 20;
const RING: u64 = 48 << 20;
/// Covers what is on its way to a reader and would be asked for again after a restart of the server.
const IN_FLIGHT: u64 = 16 << 20;
/// The most that is written at once, and so how far ahead of the header the ring may have been overwritten.
pub const LARGEST_WRITE: usize = 64 << 10;

/// What a node keeps of the logs of ended attempts.
pub const KEPT: Kept = Kept { age: Duration::from_secs(30 * 86_400), bytes: 10 << 30 };

#[derive(Clone, Copy)]
pub struct Kept {
    age: Duration,
    bytes: u64,
}

pub fn dir_in(keeper_dir: &Path) -> PathBuf {
    keeper_dir.join("logs")
}

fn path(dir: &Path, job: JobId, attempt: AttemptId, stream: Stream) -> PathBuf {
    dir.join(format!("{job}/{attempt}.{stream}"))
}

/// Where the byte at `offset` lies in the file, and how many more follow it there without a break.
fn locate(offset: u64) -> (u64, u64) {
    let position = offset.checked_sub(HEAD).map_or(offset, |in_ring| HEAD + in_ring % RING);
    (HEADER + position, if offset < HEAD { HEAD } else { HEAD + RING } - position)
}

/// The first offset from `offset` on that has not been overwritten, once `written` bytes have been.
fn first_kept(offset: u64, written: u64) -> u64 {
    if offset < HEAD { offset } else { offset.max((written + LARGEST_WRITE as u64).saturating_sub(RING)) }
}

pub struct Writer {
    file: File,
    written: u64,
}

impl Writer {
    pub fn create(dir: &Path, job: JobId, attempt: AttemptId, stream: Stream) -> io::Result<Self> {
        let path = path(dir, job, attempt, stream);
        let create = || File::create(&path);
        let file =
            create().or_else(|_| fs::create_dir_all(dir.join(job.to_string())).and_then(|()| create()))?;
        // Tells the sweep that the attempt is live.
        file.lock_shared()?;
        Ok(Self { file, written: 0 })
    }

    /// Whether it is about to overwrite what a reader that has come as far as `consumed` needs.
    pub fn is_far_ahead_of(&self, consumed: u64) -> bool {
        self.written + IN_FLIGHT > consumed.max(HEAD) + RING
    }

    pub fn append(&mut self, mut data: &[u8]) -> io::Result<()> {
        while !data.is_empty() {
            let (position, unbroken) = locate(self.written);
            let (now, later) = data.split_at(data.len().min(unbroken as usize).min(LARGEST_WRITE));
            self.file.write_all_at(now, position)?;
            self.written += now.len() as u64;
            self.file.write_all_at(&self.written.to_le_bytes(), 0)?;
            data = later;
        }
        Ok(())
    }
}

/// The answer of a node that keeps no logs.
pub fn nothing(reads: &[LogRead]) -> LogReply {
    LogReply { chunks: Vec::new(), drained: reads.len() }
}

/// Serves the reads in order, until a message is full.
pub fn read(dir: &Path, reads: &[LogRead]) -> LogReply {
    let (mut reply, mut room) = (LogReply::default(), FULL_MESSAGE_BYTES as u64);
    for (position, read) in reads.iter().enumerate() {
        for (stream, offset) in Stream::BOTH.into_iter().zip(read.offsets) {
            let found = |offset, data| reply.chunks.push(LogChunk { read: position, stream, offset, data });
            // A file that is missing or damaged has no more to give. The server knows how much that leaves out.
            if read_stream(&path(dir, read.job, read.attempt, stream), offset, read.tail, &mut room, found)
                .is_ok_and(|has_more| has_more)
            {
                return reply;
            }
        }
        reply.drained += 1;
    }
    reply
}

/// Says whether `room` ran out before the end.
fn read_stream(
    path: &Path,
    mut offset: u64,
    tail: Option<u64>,
    room: &mut u64,
    mut found: impl FnMut(u64, Bytes),
) -> io::Result<bool> {
    let file = File::open(path)?;
    let end = written(&file)?;
    offset = offset.max(tail.map_or(0, |tail| end.saturating_sub(tail)));
    while offset < end && *room > 0 {
        offset = first_kept(offset, end);
        let (at, unbroken) = locate(offset);
        let mut data = vec![0; (end - offset).min(unbroken).min(*room) as usize];
        file.read_exact_at(&mut data, at)?;
        // The task may have come round the ring while this was being read.
        let length = data.len() as u64;
        let spoilt = (first_kept(offset, written(&file)?) - offset).min(length);
        found(offset + spoilt, Bytes::from(data).slice(spoilt as usize..));
        (offset, *room) = (offset + length, *room - length);
    }
    Ok(offset < end)
}

fn written(file: &File) -> io::Result<u64> {
    let mut header = [0; HEADER as usize];
    // A file that has only just been created is shorter, and reads as zero.
    file.read_at(&mut header, 0)?;
    Ok(u64::from_le_bytes(header))
}

/// Removes the logs that are too old, then the oldest until the rest are small enough.
pub fn sweep(dir: &Path, kept: Kept) -> io::Result<()> {
    let mut files = Vec::new();
    for job in fs::read_dir(dir).into_iter().flatten() {
        for file in fs::read_dir(job?.path())? {
            let (path, metadata) = file.and_then(|file| Ok((file.path(), file.metadata()?)))?;
            // A small file still takes a whole block.
            files.push((metadata.modified()?, metadata.len().next_multiple_of(4096), path));
        }
    }
    files.sort_unstable();
    let mut total: u64 = files.iter().map(|(_, bytes, _)| bytes).sum();
    for (modified, bytes, path) in files {
        if total <= kept.bytes && modified + kept.age > SystemTime::now() {
            break;
        }
        if File::open(&path)?.try_lock().is_ok() {
            fs::remove_file(&path)?;
            total -= bytes;
            // It fails, as it should, while the job has other logs.
            _ = path.parent().map(fs::remove_dir);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn writer(dir: &Path, attempt: u64) -> Writer {
        Writer::create(dir, JobId(1), AttemptId(attempt), Stream::Stdout).unwrap()
    }

    #[test]
    fn a_flood_keeps_its_beginning_and_its_end() {
        let dir = tempfile::tempdir().unwrap();
        let byte_at = |offset: u64| (offset % 251) as u8;
        let total = HEAD + 2 * RING + 12_345;
        let pattern: Vec<_> = (0..251 * 4001).map(byte_at).collect();
        let mut log = writer(dir.path(), 1);
        while log.written < total {
            log.append(&pattern[..pattern.len().min((total - log.written) as usize)]).unwrap();
        }
        assert_eq!(log.file.metadata().unwrap().len(), HEADER + HEAD + RING);

        let (mut offset, mut gaps) = (0, Vec::new());
        while offset < total {
            let request = LogRead { job: JobId(1), attempt: AttemptId(1), offsets: [offset, 0], tail: None };
            for chunk in read(dir.path(), &[request]).chunks {
                gaps.extend((chunk.offset != offset).then_some(offset..chunk.offset));
                assert!(
                    chunk.data.iter().zip(chunk.offset..).step_by(97).all(|(byte, at)| *byte == byte_at(at))
                );
                offset = chunk.offset + chunk.data.len() as u64;
            }
        }
        assert_eq!(gaps, std::slice::from_ref(&(HEAD..total + LARGEST_WRITE as u64 - RING)));
    }

    #[test]
    fn the_sweep_takes_the_oldest_and_spares_the_live() {
        let dir = tempfile::tempdir().unwrap();
        let mut logs: Vec<_> = (1..=4).map(|attempt| writer(dir.path(), attempt)).collect();
        for (age, log) in (1..=4).rev().zip(&mut logs) {
            log.append(b"text").unwrap();
            log.file.set_modified(SystemTime::now() - Duration::from_secs(age)).unwrap();
        }
        logs.truncate(1);
        sweep(dir.path(), Kept { bytes: 2 * 4096, ..KEPT }).unwrap();
        let exists = |attempt| path(dir.path(), JobId(1), AttemptId(attempt), Stream::Stdout).exists();
        assert_eq!([1, 2, 3, 4].map(exists), [true, false, false, true]);
    }
}
