//! What a scheduler proposes, and what it hears back.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::limits::MAX_FALLBACKS;
use crate::{
    AttemptId, Grounds, JobId, NodeId, Refusal, SchedulerId, StageId, StageIndex, TaskIndex, ThreadId,
    Version,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Detection {
    /// A claim is lost only if it no longer fits.
    #[default]
    Fine,
    /// A claim is also lost if its node's version has moved.
    Coarse,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum CommitMode {
    #[default]
    Incremental,
    AllOrNothing,
}

/// Everything that one scheduler thread decided from one version of the cell.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Proposal {
    pub by: ThreadId,
    pub seen: Version,
    pub detection: Detection,
    pub mode: CommitMode,
    /// Holds that the thread gives up, before its transactions are tried.
    pub released: Vec<StageId>,
    pub transactions: Vec<Transaction>,
    /// Replaces the thread's standing claims; empty says that it waits for no room.
    pub standing: Vec<StandingClaim>,
}

pub type Fallbacks = SmallVec<[NodeId; MAX_FALLBACKS]>;

/// One job's part of a proposal. One for a gang is all-or-nothing whatever the mode.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Transaction {
    pub job: JobId,
    pub claims: SmallVec<[Claim; 1]>,
    /// Tried for lost claims, after all first choices.
    pub fallbacks: Fallbacks,
    pub hold: Option<Box<HoldRequest>>,
    /// Recorded with the backups that it claims.
    pub grounds: Option<Box<Grounds>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    pub stage: StageIndex,
    pub task: Pick,
    pub node: NodeId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pick {
    /// Whichever task of the stage waits with the lowest index.
    Next,
    /// This task, if it still waits for the attempt of this number.
    Task { index: TaskIndex, attempt: u32 },
    /// A second attempt beside this running one. Any scheduler may claim it.
    BackupOf(AttemptId),
}

/// Asks for room for a stage's next task, or for all its tasks in a gang. The cell works out the start.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HoldRequest {
    pub stage: StageIndex,
    /// Where it may be. The cost of planning grows with their number.
    pub nodes: Vec<NodeId>,
    /// If not 0, it is for so many tasks, beside those that start where its user's run already.
    pub extra: u32,
    /// Stopped only if the hold is granted, and can start as soon as they have.
    pub evictions: Evictions,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Evictions {
    #[default]
    None,
    Named(Vec<AttemptId>),
    /// The cell, which alone has the attempts, chooses the victims and the nodes, for as many tasks as the shares allow.
    Fewest,
}

/// Tasks that the cell may place on the scheduler's behalf, in room that comes free.
#[derive(Clone, Debug, PartialEq)]
pub struct StandingClaim {
    pub stage: StageId,
    pub tasks: u32,
    /// Sorted; none means any node that admits them.
    pub nodes: Option<Arc<[NodeId]>>,
    /// A task goes only to a node that has its input.
    pub is_local: bool,
    /// A task goes only to a node that is [within its offer](crate::Room::is_within_offer).
    pub heeds_load: bool,
}

impl StandingClaim {
    pub fn anywhere(stage: StageId, tasks: u32) -> Self {
        Self { stage, tasks, nodes: None, is_local: false, heeds_load: false }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Receipt {
    /// One for each transaction, in order.
    pub verdicts: Vec<Verdict>,
    /// Several threads wait for room, so standing claims are being served.
    pub is_contended: bool,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::IntoStaticStr, strum::VariantArray, utoipa::ToSchema,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum TransactionResult {
    /// Every claim got its first choice.
    Committed,
    /// Every claim was placed, some on a fallback.
    Fallback,
    /// A claim was lost to a change since the version that was seen.
    Conflict,
    Refused,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub result: TransactionResult,
    pub placed: u32,
    pub losses: Vec<Loss>,
    /// Why the hold, with its evictions, was not granted.
    pub hold_refusal: Option<Refusal>,
}

impl Verdict {
    /// The claims that another scheduler's commit took their first choice from.
    pub fn lost_races(&self) -> impl Iterator<Item = &Loss> {
        self.losses.iter().filter(|loss| self.result != TransactionResult::Refused && loss.refusal.is_race())
    }
}

/// A claim that did not get its first choice.
#[derive(Clone, Debug, PartialEq)]
pub struct Loss {
    pub claim: Claim,
    pub refusal: Refusal,
    /// Who last placed on the node, if that was after the version that was seen.
    pub rival: Option<SchedulerId>,
    pub used_fallback: bool,
}

impl Loss {
    /// None if the race was lost to no one placement, as with a queue's limit.
    pub fn winner(&self) -> Option<SchedulerId> {
        self.rival.filter(|_| self.refusal.is_about_node())
    }
}
