//! One running attempt: its process tree, its output, and how it is brought to an end.

use std::cell::LazyCell;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use ohm_cellstate::{Bytes, Exit, Report, Span, Time, Usage};
use rustix::fs::OFlags;
use rustix::pipe::PipeFlags;
use rustix::process::{Pid, Signal};

use super::cgroup::Cgroup;
use super::command::{Command, TaskFault};
use super::identity::Ids;
use super::output::OutputDir;
use super::progress::ProgressFile;
use super::sys::{Exec, Reaped, Spawner, Step};
use super::traffic::{Connections, Effort};
use super::tree;
use crate::agent::logs::{self, LARGEST_WRITE};
use crate::agent::next_tasks::Assignment;
use crate::protocol::{Sample, Stream};

/// A tree that is still there after a forced signal gets another, in case it forked meanwhile.
const KILL_AGAIN: Span = Span::from_millis(50);

/// A new task could fill its log before the keeper hears that it has a reader, so it is paced for this long anyway.
const FIRST_PACE: Span = Span::from_secs(2);
/// Long enough for a restart of the server. A reader that has gone holds a task up for no longer.
const PACE: Span = Span::from_secs(30);

pub struct Process {
    pub assignment: Assignment,
    pub root: Pid,
    pub ports: Vec<u16>,
    pub output: Option<OutputDir>,
    /// What its root left behind, which the keeper has inherited.
    pub strays: Vec<Pid>,
    started: Time,
    has_root: bool,
    /// The first thing that decided how it ends.
    exit: Option<Exit>,
    kill_at: Option<Time>,
    pipes: [Pipe; 2],
    cgroup: Option<Cgroup>,
    usage: Usage,
    sampled_cpu_time: Span,
    sampled_io: Bytes,
    progress: ProgressFile,
    effort: Effort,
    paced_until: Time,
}

struct Pipe {
    reader: OwnedFd,
    /// Kept open, so that a task's exit does not wake the keeper once more for each pipe.
    writer: OwnedFd,
    log: Option<logs::Writer>,
    /// After a write to the log has failed the rest is dropped, rather than leave a gap or block the task.
    has_failed: bool,
    consumed: u64,
}

impl Pipe {
    fn new() -> std::io::Result<Self> {
        let (reader, writer) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
        rustix::fs::fcntl_setfl(&reader, OFlags::NONBLOCK)?;
        Ok(Self { reader, writer, log: None, has_failed: false, consumed: 0 })
    }
}

impl Process {
    pub fn start(
        spawner: &mut Spawner,
        assignment: &Assignment,
        command: &Command,
        cgroup: Option<Cgroup>,
        ports: Vec<u16>,
        progress: ProgressFile,
        now: Time,
    ) -> Result<Self> {
        let pipes = [Pipe::new()?, Pipe::new()?];
        let ids = command.account.as_deref().map(Ids::from);
        if let Some(ids) = &ids {
            // Or the task could not open /dev/stdout.
            pipes.iter().try_for_each(|pipe| rustix::fs::fchown(&pipe.writer, Some(ids.uid), None))?;
        }
        if let Some(warning) = &command.warning {
            rustix::io::write(&pipes[Stream::Stderr as usize].writer, warning.as_bytes())?;
        }
        let procs = cgroup.as_ref().map(Cgroup::procs_file).transpose().context("cannot enter its cgroup")?;
        let exec = Exec {
            program: &command.program,
            arguments: &command.arguments,
            environment: &command.environment,
            cwd: &command.cwd,
            stdout: pipes[0].writer.as_fd(),
            stderr: pipes[1].writer.as_fd(),
            cgroup: procs.as_ref().map(AsFd::as_fd),
            ids: ids.as_ref(),
        };
        let root = spawner.spawn(&exec).map_err(|(step, error)| match step {
            Step::Prepare => anyhow!("cannot make a process: {error}"),
            Step::EnterDirectory => TaskFault(format!("cannot enter cwd {:?}: {error}", command.cwd)).into(),
            Step::Execute => TaskFault(format!("cannot run program {:?}: {error}", command.program)).into(),
        })?;
        Ok(Self {
            assignment: assignment.clone(),
            root,
            ports,
            output: command.output.clone(),
            strays: Vec::new(),
            started: now,
            has_root: true,
            exit: None,
            kill_at: None,
            pipes,
            cgroup,
            usage: Usage::default(),
            sampled_cpu_time: Span::ZERO,
            sampled_io: Bytes(0),
            progress,
            effort: Effort::default(),
            paced_until: now + FIRST_PACE,
        })
    }

    pub fn reader(&self, stream: Stream) -> &OwnedFd {
        &self.pipes[stream as usize].reader
    }

    pub fn pace(&mut self, now: Time) {
        self.paced_until = now + PACE;
    }

    pub fn note_consumed(&mut self, offsets: [u64; 2]) {
        self.pipes
            .iter_mut()
            .zip(offsets)
            .for_each(|(pipe, offset)| pipe.consumed = pipe.consumed.max(offset));
    }

    /// Whether the pipe should be left to fill, which makes the task wait for its reader as a local command would.
    pub fn must_pause(&self, stream: Stream, now: Time) -> bool {
        let pipe = &self.pipes[stream as usize];
        // No one reads an attempt that may have a twin until it has won.
        now < self.paced_until
            && !self.assignment.stage.rules.speculate
            && self.exit.is_none()
            && pipe.log.as_ref().is_some_and(|log| log.is_far_ahead_of(pipe.consumed))
    }

    /// Moves one buffer of output to the log, and says whether there was any.
    pub fn drain(&mut self, stream: Stream, buffer: &mut [u8; LARGEST_WRITE], log_dir: &Path) -> bool {
        let (pipe, Assignment { stage, task }) = (&mut self.pipes[stream as usize], &self.assignment);
        let Ok(count @ 1..) = rustix::io::read(&pipe.reader, &mut *buffer) else { return false };
        self.usage.output.0 += count as i64;
        if !pipe.has_failed {
            let log = pipe
                .log
                .take()
                .map_or_else(|| logs::Writer::create(log_dir, stage.id.job, task.attempt, stream), Ok);
            if let Err(error) = log.and_then(|log| pipe.log.insert(log).append(&buffer[..count])) {
                tracing::error!("cannot keep the output of job {}: {error}", stage.id.job);
                pipe.has_failed = true;
            }
        }
        true
    }

    /// Sends the whole tree the polite signal, and the forced one after `grace`. `exit` stands if none does yet.
    pub fn stop(&mut self, exit: Exit, now: Time, grace: Span) {
        if self.exit.is_none() {
            self.exit = Some(exit);
            self.terminate(&self.tree(), now, grace);
        }
    }

    fn terminate(&mut self, tree: &[Pid], now: Time, grace: Span) {
        self.kill_at.get_or_insert(now + grace);
        for pid in tree.iter().filter(|_| grace > Span::ZERO) {
            _ = rustix::process::kill_process(*pid, Signal::TERM);
            // A suspended process would not see it otherwise.
            _ = rustix::process::kill_process(*pid, Signal::CONT);
        }
    }

    pub fn adopt(&mut self, stray: Pid, now: Time, grace: Span) {
        self.strays.push(stray);
        // If the tree has been signalled already, a second SIGTERM would cut short its cleaning up.
        if self.kill_at.is_none()
            || self.exit.as_ref().is_some_and(|exit| matches!(exit, Exit::Code(_) | Exit::Signal(_)))
        {
            self.terminate(&tree::descendants([stray]), now, grace);
        }
    }

    /// Acts on the time limit and the end of the grace period, and returns when to be called again.
    pub fn attend(&mut self, now: Time, grace: Span) -> Time {
        let limit = self.assignment.stage.rules.time_limit.map_or(Time::NEVER, |limit| self.started + limit);
        if limit <= now {
            self.stop(Exit::TimedOut, now, grace);
        }
        if self.kill_at.is_some_and(|kill_at| kill_at <= now) {
            let tree = self.tree();
            // The group first: that also reaches what is being forked at this moment.
            _ = self.has_root.then(|| rustix::process::kill_process_group(self.root, Signal::KILL));
            tree.into_iter().for_each(|pid| _ = rustix::process::kill_process(pid, Signal::KILL));
            self.kill_at = Some(now + KILL_AGAIN);
        }
        self.kill_at.unwrap_or(if self.exit.is_none() { limit } else { Time::NEVER })
    }

    /// Whether its memory is limited, and not by the kernel.
    pub fn needs_watching(&self) -> bool {
        self.assignment.stage.memory.0 > 0 && self.cgroup.is_none()
    }

    /// Measures the tree, and kills it if it holds more memory than it asked for.
    pub fn measure(&mut self, now: Time) {
        self.measure_tree(&self.tree(), now);
    }

    fn measure_tree(&mut self, tree: &[Pid], now: Time) {
        let limit = self.assignment.stage.memory;
        let tree::TreeUsage { cpu_time, resident } = tree::usage(tree);
        let is_over = self.needs_watching() && resident > limit;
        // The quick figure is too high for a tree that shares pages, so the slow one is taken where it matters.
        let may_be_peak = tree.len() > 1 && resident > self.usage.peak_memory && !self.needs_watching();
        let memory = if is_over || may_be_peak { tree::held_memory(tree) } else { resident };
        self.usage.peak_memory = self.usage.peak_memory.max(memory);
        self.sampled_cpu_time = self.sampled_cpu_time.max(cpu_time);
        if is_over && memory > limit {
            self.stop(Exit::OutOfMemory, now, Span::ZERO);
            self.kill_at = Some(now);
        }
    }

    /// Over the network, since this was last asked.
    pub fn most_moved(&mut self, connections: &LazyCell<Connections>) -> Bytes {
        self.effort.most_moved(&self.tree(), connections)
    }

    pub fn note_traffic(&mut self, moved: Bytes) {
        self.usage.network.0 += moved.0;
    }

    /// Measures it, and everything else that the server is told.
    pub fn sample(&mut self, now: Time) -> Sample {
        let (tree, run_time) = (self.tree(), now - self.started);
        self.measure_tree(&tree, now);
        self.sampled_io = self.sampled_io.max(Bytes(self.usage.io.0 + tree::io(&tree).0));
        let signal = ohm_cellstate::Signal {
            attempt: self.assignment.task.attempt,
            run_time,
            cpu_time: self.sampled_cpu_time,
            io: self.sampled_io,
            progress: self.progress.read(run_time),
        };
        Sample { signal, peak_memory: self.usage.peak_memory, ports: self.ports.clone() }
    }

    /// Its root or one of its strays has ended. `inherited` is the peak that every child starts with: the keeper's.
    pub fn note_reaped(&mut self, reaped: &Reaped, io: Bytes, inherited: Bytes) {
        self.usage.cpu_time = self.usage.cpu_time + reaped.cpu_time;
        self.usage.disk.0 += reaped.disk.0;
        self.usage.io.0 += io.0;
        if reaped.peak_memory > inherited {
            self.usage.peak_memory = self.usage.peak_memory.max(reaped.peak_memory);
        }
        self.strays.retain(|stray| *stray != reaped.pid);
        if self.has_root && reaped.pid == self.root {
            self.has_root = false;
            self.exit.get_or_insert_with(|| match reaped.status.signal() {
                _ if self.cgroup.as_ref().is_some_and(Cgroup::ran_out_of_memory) => Exit::OutOfMemory,
                Some(signal) => Exit::Signal(signal),
                None => Exit::Code(reaped.status.code().unwrap_or(-1)),
            });
        }
    }

    /// Call it once nothing of the tree is left.
    pub fn report(&mut self, now: Time, buffer: &mut [u8; LARGEST_WRITE], log_dir: &Path) -> Report {
        for stream in Stream::BOTH {
            // Bounded, in case the task has passed its pipe to a process outside its tree. 1 MiB is the most that one holds.
            _ = (0..=(1 << 20) / LARGEST_WRITE).all(|_| self.drain(stream, buffer, log_dir));
        }
        let usage = Usage {
            io: self.usage.io.max(self.sampled_io),
            run_time: now - self.started,
            cpu_time: self.usage.cpu_time.max(self.sampled_cpu_time),
            ..self.usage
        };
        Report { exit: self.exit.take().unwrap_or(Exit::Lost), usage }
    }

    fn tree(&self) -> Vec<Pid> {
        tree::descendants(self.has_root.then_some(self.root).into_iter().chain(self.strays.iter().copied()))
    }
}
