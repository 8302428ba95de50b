//! Turns what an outside scheduler posts into a proposal for the commit, and the commit's receipt into its answer.
//!
//! What is malformed is refused whole. What may only be out of date, such as a job that has finished or a node that
//! has been removed, is given an id that nothing has, so that the commit refuses just that claim.

use ohm_cellstate::limits::{MAX_FALLBACKS, MAX_GANG_TASKS, MAX_STANDING_CLAIMS};
use ohm_cellstate::{
    Cell, Claim, Evictions, HoldRequest, Invalid, JobId, NodeId, Pick, Proposal, Receipt, StageId,
    StageIndex, StandingClaim, Start, State, TaskIndex, Transaction, did_you_mean, require,
};
use ohm_schedulers::Seating;
use ohm_schedulers::pool::Envoy;

use super::contract;
use super::holds::MOST_HOLDS;

const NO_STAGE: StageIndex = StageIndex(u16::MAX);
/// These bound how long one proposal keeps the cell locked. The largest gang must fit.
const MOST_TRANSACTIONS: usize = 10_000;
const MOST_CLAIMS: usize = MAX_GANG_TASKS as usize;
const MOST_LISTED_NODES: usize = 100_000;
/// A hold is planned again, over all its nodes, as tasks end there.
const MOST_HELD_NODES: usize = 1024;

/// A proposal that has been checked, and lacks only the ids of its nodes.
pub struct Draft<'a> {
    posted: &'a contract::Proposal,
    transactions: Vec<Transaction>,
    standing: Vec<StageId>,
    /// The stage of each posted hold.
    pub holds: Vec<StageId>,
}

impl<'a> Draft<'a> {
    /// `state` is the scheduler's replica.
    pub fn new(posted: &'a contract::Proposal, state: &State) -> Result<Self, Invalid> {
        check_size(posted)?;
        let standing = |own: &contract::StandingClaim| find_stage(state, own.job, own.stage.as_deref());
        let draft = Self {
            posted,
            transactions: each("transactions", &posted.transactions, |own| transaction(state, own))?,
            standing: each("standing", &posted.standing, standing)?,
            holds: each("holds", &posted.holds, |own| hold(state, own))?,
        };
        for (at, stage) in draft.holds.iter().enumerate().filter(|(_, id)| id.stage != NO_STAGE) {
            require!(!draft.holds[..at].contains(stage), format!("holds[{at}]"), "is listed twice");
        }
        Ok(draft)
    }

    /// Runs with the cell locked. The holds at the positions `asked` follow the posted transactions.
    pub fn finish(self, cell: &Cell, seating: &Seating, asked: &[usize]) -> Proposal {
        let Self { posted, mut transactions, standing, holds } = self;
        let (spec, known) = (&seating.spec, |names: &[String]| known_nodes(cell, names));
        for (transaction, posted) in transactions.iter_mut().zip(&posted.transactions) {
            for (claim, posted) in transaction.claims.iter_mut().zip(&posted.claims) {
                claim.node = cell.find_node(&posted.node).unwrap_or(Envoy::NO_NODE);
            }
            let fallbacks = posted.fallbacks.iter().filter(|_| spec.avoid_conflicts);
            transaction.fallbacks = fallbacks.filter_map(|name| cell.find_node(name)).collect();
        }
        transactions.extend(asked.iter().map(|at| {
            let (StageId { job, stage }, posted) = (holds[*at], &posted.holds[*at]);
            let evictions = if posted.evict { Evictions::Fewest } else { Evictions::None };
            let request = HoldRequest { stage, nodes: known(&posted.nodes), extra: 0, evictions };
            Transaction { job, hold: Some(Box::new(request)), ..Transaction::default() }
        }));
        let standing = standing.into_iter().zip(&posted.standing).filter(|_| spec.avoid_conflicts);
        let standing = standing.map(|(stage, posted)| StandingClaim {
            nodes: posted.nodes.as_deref().map(|names| known(names).into()),
            ..StandingClaim::anywhere(stage, posted.tasks)
        });
        Proposal {
            by: seating.id,
            detection: spec.detection,
            mode: spec.commit,
            transactions,
            standing: standing.collect(),
            ..Proposal::default()
        }
    }
}

fn check_size(posted: &contract::Proposal) -> Result<(), Invalid> {
    let contract::Proposal { transactions, standing, holds, .. } = posted;
    let claims = transactions.iter().map(|transaction| transaction.claims.len()).sum();
    let lists = standing.iter().flat_map(|claim| &claim.nodes).chain(holds.iter().map(|hold| &hold.nodes));
    for (place, count, most) in [
        ("transactions", transactions.len(), MOST_TRANSACTIONS),
        ("claims", claims, MOST_CLAIMS),
        ("standing", standing.len(), MAX_STANDING_CLAIMS),
        ("holds", holds.len(), MOST_HOLDS),
        ("nodes of standing claims and holds", lists.map(Vec::len).sum(), MOST_LISTED_NODES),
    ] {
        require!(count <= most, place, "{count} in one proposal is over the limit of {most}");
    }
    Ok(())
}

/// Converts a list, and says where in it a fault is.
fn each<T, U, All: FromIterator<U>>(
    key: &str,
    items: &[T],
    convert: impl Fn(&T) -> Result<U, Invalid>,
) -> Result<All, Invalid> {
    let one = |(at, item)| convert(item).map_err(|fault| fault.within(format_args!("{key}[{at}]")));
    items.iter().enumerate().map(one).collect()
}

fn transaction(state: &State, posted: &contract::Transaction) -> Result<Transaction, Invalid> {
    require!(posted.fallbacks.len() <= MAX_FALLBACKS, "fallbacks", "more than {MAX_FALLBACKS}");
    let claim = |claim: &contract::Claim| {
        let id = find_stage(state, posted.job, claim.stage.as_deref())?;
        let task = claim.task.map(TaskIndex).zip(state.stage(id)).map_or(Pick::Next, |(index, stage)| {
            Pick::Task { index, attempt: stage.next_attempt_number(index, Start::Now) }
        });
        Ok(Claim { stage: id.stage, task, node: Envoy::NO_NODE })
    };
    Ok(Transaction {
        job: posted.job,
        claims: each("claims", &posted.claims, claim)?,
        ..Transaction::default()
    })
}

fn hold(state: &State, posted: &contract::Hold) -> Result<StageId, Invalid> {
    let id = find_stage(state, posted.job, posted.stage.as_deref())?;
    require!(posted.nodes.is_empty() == posted.evict, "nodes", "list some, or else set `evict`");
    if let Some(job) = state.job(posted.job) {
        let most = MOST_HELD_NODES.max(if job.gang { job.stage(id.stage).spec.count as usize } else { 0 });
        require!(posted.nodes.len() <= most, "nodes", "more than {most}");
    }
    Ok(id)
}

fn find_stage(state: &State, id: JobId, name: Option<&str>) -> Result<StageId, Invalid> {
    let Some(job) = state.job(id) else { return Ok(StageId { job: id, stage: NO_STAGE }) };
    let names = || job.stages.iter().map(|stage| &*stage.spec.name);
    let position = match name {
        Some(name) => names().position(|own| own == name).ok_or_else(|| {
            Invalid::new(
                "stage",
                format_args!("job {id} has no stage {name:?}{}", did_you_mean(name, names())),
            )
        })?,
        None => {
            require!(job.stages.len() == 1, "stage", "job {id} has several, so name one");
            0
        }
    };
    Ok(StageId { job: id, stage: StageIndex::from_index(position) })
}

/// Sorted, as the cell needs them.
fn known_nodes(cell: &Cell, names: &[String]) -> Vec<NodeId> {
    let mut nodes = Vec::from_iter(names.iter().filter_map(|name| cell.find_node(name)));
    nodes.sort_unstable();
    nodes
}

/// Those of the posted transactions.
pub fn verdicts(
    posted: &contract::Proposal,
    proposal: &Proposal,
    receipt: &Receipt,
    state: &State,
) -> Vec<contract::Verdict> {
    let tried = posted.transactions.iter().zip(&proposal.transactions).zip(&receipt.verdicts);
    let verdicts = tried.map(|((posted, transaction), verdict)| {
        // Losses come in the order of their claims.
        let mut claims = transaction.claims.iter().zip(&posted.claims);
        let losses = verdict.losses.iter().filter_map(|loss| {
            Some(contract::Loss {
                claim: claims.find(|(claim, _)| **claim == loss.claim)?.1.clone(),
                reason: (&loss.refusal).into(),
                winner: loss.winner().map(|winner| state.layout().scheduler_name(winner).clone()),
                rescued: loss.used_fallback,
            })
        });
        let (job, result, placed) = (posted.job, verdict.result, verdict.placed);
        contract::Verdict { job, result, placed, losses: losses.collect() }
    });
    verdicts.collect()
}
