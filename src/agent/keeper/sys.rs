//! The system calls that no safe library offers: starting a task, reaping with usage, and `signalfd`.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::fs::File;
use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use ohm_cellstate::{Bytes, Span};
use rustix::process::{Pid, Resource, Rlimit, WaitOptions};

use super::identity::Ids;

const CHILD_STACK_BYTES: usize = 64 << 10;

fn check(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

fn signal_set(signals: &[c_int]) -> libc::sigset_t {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initialises the set, and neither call can fail for a valid signal.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        signals.iter().for_each(|signal| _ = libc::sigaddset(set.as_mut_ptr(), *signal));
        set.assume_init()
    }
}

/// Whoever started the agent may have left it locks and pipes, which the keeper and its tasks would hold for long.
/// Call it before the keeper opens anything itself.
pub fn close_inherited_files() -> io::Result<()> {
    let entries = std::fs::read_dir("/proc/self/fd")?.flatten();
    let files: Vec<c_int> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    // SAFETY: nothing in this process owns them. The listing's own is closed already, which is harmless.
    files
        .into_iter()
        .filter(|file| *file > libc::STDERR_FILENO)
        .for_each(|file| _ = unsafe { libc::close(file) });
    Ok(())
}

/// The keeper's signals, as a file. With no handlers, none can run on the stack that a starting task borrows.
pub struct Signals(File);

impl Signals {
    /// Call it before any thread is started, so that they all inherit the mask.
    pub fn take_over() -> io::Result<Self> {
        let set = signal_set(&[libc::SIGCHLD, libc::SIGTERM, libc::SIGINT, libc::SIGHUP]);
        // SAFETY: the set is initialised, and the new descriptor has no other owner.
        unsafe {
            check(libc::sigprocmask(libc::SIG_BLOCK, &set, std::ptr::null_mut()))?;
            // Tasks would inherit what `nohup` or a shell's `&` made the agent ignore, and then not obey SIGTERM.
            for signal in [libc::SIGCHLD, libc::SIGTERM, libc::SIGINT, libc::SIGHUP, libc::SIGQUIT] {
                libc::signal(signal, libc::SIG_DFL);
            }
            Ok(Self(File::from_raw_fd(check(libc::signalfd(-1, &set, libc::SFD_CLOEXEC))?)))
        }
    }

    /// Takes the pending signals, and says whether one of them asks the keeper to leave.
    pub fn read_asks_to_leave(&self) -> io::Result<bool> {
        const RECORD: usize = size_of::<libc::signalfd_siginfo>();
        let mut records = [0; 4 * RECORD];
        let length = (&self.0).read(&mut records)?;
        let is = |record: &[u8], signal: c_int| record.starts_with(&signal.to_ne_bytes());
        Ok(records[..length]
            .chunks(RECORD)
            .any(|record| is(record, libc::SIGTERM) || is(record, libc::SIGINT)))
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub struct Reaped {
    pub pid: Pid,
    pub status: ExitStatus,
    /// Of the process and the descendants that it waited for.
    pub cpu_time: Span,
    pub peak_memory: Bytes,
    pub disk: Bytes,
}

/// A child that has ended, if there is one.
pub fn reap_any() -> Option<Reaped> {
    let (mut status, mut usage) = (0, MaybeUninit::<libc::rusage>::zeroed());
    // SAFETY: both pointers are valid for writes, and all zeroes is a valid `rusage`.
    let (pid, usage) =
        unsafe { (libc::wait4(-1, &mut status, libc::WNOHANG, usage.as_mut_ptr()), usage.assume_init()) };
    let span = |time: libc::timeval| Span(time.tv_sec * 1_000_000 + time.tv_usec);
    Some(Reaped {
        pid: Pid::from_raw(pid.max(0))?,
        status: ExitStatus::from_raw(status),
        cpu_time: span(usage.ru_utime) + span(usage.ru_stime),
        peak_memory: Bytes(usage.ru_maxrss * 1024),
        // Linux counts bytes, and gives them in blocks of 512 whatever the device.
        disk: Bytes((usage.ru_inblock + usage.ru_oublock) * 512),
    })
}

/// A child's peak starts from this, since it began in the keeper's memory.
pub fn own_peak_memory() -> Bytes {
    let mut usage = MaybeUninit::<libc::rusage>::zeroed();
    // SAFETY: the pointer is valid for writes, and all zeroes is a valid `rusage`.
    let usage = unsafe {
        libc::getrusage(libc::RUSAGE_SELF, usage.as_mut_ptr());
        usage.assume_init()
    };
    Bytes(usage.ru_maxrss * 1024)
}

pub struct Exec<'a> {
    pub program: &'a CStr,
    pub arguments: &'a [CString],
    pub environment: &'a [CString],
    pub cwd: &'a CStr,
    pub stdout: BorrowedFd<'a>,
    pub stderr: BorrowedFd<'a>,
    /// The `cgroup.procs` file of the cgroup to run in.
    pub cgroup: Option<BorrowedFd<'a>>,
    /// `None` keeps the keeper's.
    pub ids: Option<&'a Ids>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Prepare,
    EnterDirectory,
    Execute,
}

/// Starts tasks as `posix_spawn` would, without copying the keeper's memory, but with steps that it lacks.
pub struct Spawner {
    stack: Vec<u128>,
    /// The limit on open files from before the keeper raised its own.
    open_files: Rlimit,
}

struct Child<'a> {
    exec: &'a Exec<'a>,
    arguments: Vec<*const c_char>,
    environment: Vec<*const c_char>,
    open_files: Rlimit,
    unblocked: libc::sigset_t,
    failure: Option<(Step, io::Error)>,
}

impl Spawner {
    pub fn new() -> io::Result<Self> {
        let open_files = rustix::process::getrlimit(Resource::Nofile);
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: open_files.maximum, ..open_files })?;
        Ok(Self { stack: vec![0; CHILD_STACK_BYTES / size_of::<u128>()], open_files })
    }

    pub fn spawn(&mut self, exec: &Exec<'_>) -> Result<Pid, (Step, io::Error)> {
        let pointers = |strings: &[CString]| {
            strings.iter().map(|text| text.as_ptr()).chain([std::ptr::null()]).collect()
        };
        let (arguments, environment) = (pointers(exec.arguments), pointers(exec.environment));
        let mut child = Child {
            exec,
            arguments,
            environment,
            open_files: self.open_files,
            unblocked: signal_set(&[]),
            failure: None,
        };
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
        // SAFETY: with CLONE_VFORK this thread sleeps until the child has called `execve` or exited, so the child is
        // the only user of `child` and of the stack, which is aligned and grows down from the end given here.
        let pid = unsafe {
            libc::clone(run_child, self.stack.as_mut_ptr_range().end.cast(), flags, (&raw mut child).cast())
        };
        let pid = Pid::from_raw(check(pid).map_err(|error| (Step::Prepare, error))?)
            .expect("a child's id is positive");
        let Some(failure) = child.failure else { return Ok(pid) };
        // It lets this thread go on a moment before it has left its cgroup, which could not be removed yet.
        _ = rustix::process::waitpid(Some(pid), WaitOptions::empty());
        Err(failure)
    }
}

/// Runs in the keeper's memory, so it makes system calls and nothing else: no allocation, no lock, no panic.
extern "C" fn run_child(child: *mut c_void) -> c_int {
    // SAFETY: `spawn` passed its `Child`, and does not touch it until this function is done.
    let child = unsafe { &mut *child.cast::<Child<'_>>() };
    child.failure = Some(match prepare(child) {
        Err(error) => (Step::Prepare, error),
        Ok(()) => match rustix::process::chdir(child.exec.cwd) {
            Err(error) => (Step::EnterDirectory, error.into()),
            Ok(()) => {
                // SAFETY: both lists end in a null pointer, and the strings outlive the call.
                unsafe {
                    libc::execve(
                        child.exec.program.as_ptr(),
                        child.arguments.as_ptr(),
                        child.environment.as_ptr(),
                    )
                };
                (Step::Execute, io::Error::last_os_error())
            }
        },
    });
    127
}

fn prepare(child: &Child<'_>) -> io::Result<()> {
    let own_pid = rustix::process::setsid()?;
    // What its descendants orphan then stays in its tree, where it is counted and can be found.
    rustix::process::set_child_subreaper(Some(own_pid))?;
    rustix::process::setrlimit(Resource::Nofile, child.open_files)?;
    if let Some(procs) = child.exec.cgroup {
        rustix::io::write(procs, b"0")?;
    }
    // Linux then marks the memory, which is still the keeper's, so that the account cannot trace it.
    child.exec.ids.map_or(Ok(()), Ids::adopt)?;
    // Only now, since a change of account clears it.
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    // SAFETY: plain system calls on open descriptors and an initialised set.
    unsafe {
        check(libc::dup2(child.exec.stdout.as_raw_fd(), libc::STDOUT_FILENO))?;
        check(libc::dup2(child.exec.stderr.as_raw_fd(), libc::STDERR_FILENO))?;
        // Rust programs ignore SIGPIPE, and an ignored signal stays so across `execve`.
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        check(libc::sigprocmask(libc::SIG_SETMASK, &child.unblocked, std::ptr::null_mut()))?;
    }
    Ok(())
}
