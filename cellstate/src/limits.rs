//! The bounds on what the cell accepts. Each is listed in `docs/limits.md`.

use crate::{Bytes, Milli, Span};

pub const MAX_CPU: Milli = Milli::whole(100_000);
pub const MAX_MEMORY: Bytes = Bytes(1 << 48);
pub const MAX_GPUS_PER_NODE: i64 = 32;
pub const MAX_NAMED_COUNT: i64 = 1 << 52;
/// Kinds of named resource in the whole cell; each costs a column.
pub const MAX_NAMED_KINDS: usize = 64;
/// The cell's total of any resource, low enough that sums and differences never overflow.
pub const MAX_CELL_TOTAL: i64 = 1 << 61;
pub const MAX_SPAN: Span = Span::from_secs(3650 * 86_400);

pub const MAX_NODES: usize = 1_000_000;
pub const MAX_QUEUES: usize = 100_000;
pub const MAX_QUEUE_DEPTH: usize = 16;
/// With the speculation scheduler they fill the bits of a word.
pub const MAX_SCHEDULERS: usize = 63;
pub const MAX_LABELS: usize = 256;
pub const MAX_NAME_BYTES: usize = 253;

pub const MAX_TASKS_PER_STAGE: u32 = 100_000_000;
pub const MAX_GANG_TASKS: u64 = 100_000;
pub const MAX_STAGES: usize = 1_000;
pub const MAX_JOBS_PER_SUBMISSION: usize = 100_000;
pub const MAX_RETRIES: u32 = 1_000;
/// The nodes of one input.
pub const MAX_COPIES: usize = 1_000;
pub const MAX_PORTS: u32 = 1_000;
/// Linux refuses a longer argument or variable (`MAX_ARG_STRLEN`, which counts the final NUL).
pub const MAX_ARGUMENT_BYTES: usize = 128 * 1024 - 1;
/// The command and environment of one stage together.
pub const MAX_PROGRAM_BYTES: usize = 2 * 1024 * 1024;
/// How often a task may be lost with its node before it fails.
pub const MAX_LOSSES: u32 = 5;

pub const MAX_FALLBACKS: usize = 16;
pub const MAX_HOLDS: usize = 64;
/// The tasks that one hold is for, unless they are a gang.
pub const MAX_HELD_TASKS: u32 = 256;
pub const MAX_STANDING_CLAIMS: usize = 256;
/// A hold that its scheduler does not renew lapses after this long.
pub const HOLD_LIFETIME: Span = Span::from_secs(60);
