//! Any sequence of operations, sensible or not, keeps the invariants, and every job can still be brought to an end.

use ohm_cellstate::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::fixture::*;

const NODES: [&str; 3] = ["cpu=4 memory=8Gi gpu=2", "cpu=2 memory=4Gi licence=1", "cpu=6 memory=2Gi"];
const JOBS: [&str; 10] = [
    "count = 3, retries = 1",
    "count = 30, cpu = 0.5",
    "count = 2, gpu = 0.4, speculate = true, priority = 1",
    "count = 2, speculate = true, time_limit = 5",
    "gang = true, count = 3, retries = 1",
    "gang = true, restart = 'always', count = 2",
    "restart = 'always', count = 2, max_per_node = 1",
    "cpu = 4, priority = 2, on_disconnect = 'keep'",
    "resources = { licence = 1 }, memory = '2Gi', count = 2",
    "stage = [{ name = 'b', after = ['a'] }, { name = 'a', count = 2 }, { name = 'c', gpu = 2 }]",
];
const EXITS: [Exit; 7] =
    [Exit::SUCCESS, Exit::SUCCESS, Exit::SUCCESS, Exit::Code(1), Exit::Stopped, Exit::Lost, Exit::Returned];

fn join(f: &mut Fixture, number: usize) {
    f.step(|cell| cell.join(NodeSpec::new(&format!("n{number}"), amounts(NODES[number])))).unwrap();
}

fn random_proposal(f: &Fixture, job: JobId, [a, b, c]: [usize; 3]) -> Proposal {
    let tasks = if f.job(job).gang { f.job(job).stages[0].spec.count as usize } else { 1 + a % 3 };
    let mut proposal = f.claims(job, &Vec::from_iter((0..tasks).map(|task| (b >> (2 * task)) as u32 % 3)));
    let (transaction, everyone) =
        (&mut proposal.transactions[0], Vec::from_iter(f.state().attempts().map(|attempt| attempt.id)));
    transaction.fallbacks.push(NodeId(c as u32 % 3));
    match c % 7 {
        0 => proposal.mode = CommitMode::AllOrNothing,
        1 => {
            f.attempts(job).first().iter().for_each(|own| transaction.claims[0].task = Pick::BackupOf(own.id))
        }
        2 | 3 => {
            let evictions = match everyone.get(a % 12) {
                _ if a % 3 == 0 => Evictions::Fewest,
                Some(victim) => Evictions::Named(vec![*victim]),
                None => Evictions::None,
            };
            transaction.hold = Some(Box::new(HoldRequest {
                extra: a as u32 % 4,
                stage: StageIndex(0),
                nodes: (0..3).map(NodeId).collect(),
                evictions,
            }));
            transaction.claims.clear();
        }
        _ => proposal.standing.push(StandingClaim::anywhere(stage(job), 3)),
    }
    proposal
}

fn operate(f: &mut Fixture, operation: u8, numbers @ [a, b, c]: [usize; 3]) {
    let last = f.state().last_job_id().0 as usize;
    let job = (last > 0).then(|| JobId((last - a % last.min(6)) as u64));
    let attempt = f.state().attempts().nth(a % f.state().attempts().count().max(1)).cloned();
    let node = f.cell.node_id(&format!("n{}", a % 3)).ok();
    let target = job.map(|job| Target {
        job,
        stage: (b % 3 == 0).then_some(StageIndex(0)),
        task: (b % 6 == 0).then_some(TaskIndex(1)),
    });
    match (operation, job, attempt, node) {
        (0..4, ..) => {
            let after = job.filter(|_| c % 4 == 0).map(|job| job.to_string()).unwrap_or_default();
            f.submit_as(
                ["ann", "bob"][c % 2],
                &format!("queue = '{}', after = [{after}], {}", ["a", "b"][a % 2], JOBS[b % JOBS.len()]),
            );
        }
        (4..14, Some(job), ..) => _ = f.commit(&random_proposal(f, job, numbers)),
        (14..22, _, Some(attempt), _) => {
            let is_next = |next: &&Attempt| next.is_queued && next.task.stage_id() == attempt.task.stage_id();
            let successor = f.state().attempts_on(attempt.charge.node).find(is_next).map(|next| next.id);
            let exit = if attempt.is_queued { Exit::Returned } else { EXITS[b % EXITS.len()].clone() };
            f.step(|cell| cell.hand_over(attempt.id, exit.into(), successor));
        }
        (22, Some(_), ..) => f.cancel(target.unwrap()),
        (23 | 24, Some(_), ..) => _ = f.retry(target.unwrap()),
        (25, Some(job), ..) => _ = f.step(|cell| cell.scale(job.into(), b as u32 % 4)),
        (26, .., Some(node)) => {
            f.step(|cell| [Cell::cordon, Cell::disconnect, Cell::lose, Cell::remove][b % 4](cell, node))
        }
        (27, .., Some(node)) => {
            f.step(|cell| if b % 2 == 0 { cell.drain(node, c % 2 == 0) } else { cell.resume(node) })
        }
        (28, ..) if b % 2 == 0 => {
            f.restart();
            (0..3).for_each(|number| join(f, number));
        }
        (29, ..) => f.pass(seconds(b as i64 % 40)),
        (30, _, Some(attempt), _) => f.step(|cell| cell.declare_winner(attempt.id)),
        _ => join(f, b % 3),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_history_keeps_the_invariants(operations in prop::collection::vec((0..32u8, [0..1000usize, 0..1000, 0..1000]), 0..300)) {
        let mut f = Fixture::new(&["name = 'a', preempt = true, min_run_time = 0, limit = { cpu = 9 }", "name = 'b', preempt = true, min_run_time = 0, user_limit = '50%'"]);
        (0..3).for_each(|number| join(&mut f, number));
        operations.into_iter().for_each(|(operation, numbers)| operate(&mut f, operation, numbers));

        for job in (1..=f.state().last_job_id().0).map(JobId) {
            f.cancel(job);
            f.end_all(job, Exit::Stopped);
        }
        prop_assert_eq!(f.state().jobs().len(), 0);
        prop_assert_eq!(f.state().room().holds().len(), 0);
    }

    #[test]
    fn the_vector_test_agrees_with_the_scalar_one(
        nodes in prop::collection::vec((1..5i64, 0..5i64, 0..3i64, 0..3i64, any::<bool>()), 1..140),
        (cpu, memory, gpu, licences) in (1..5i64, 0..5i64, prop::sample::select(&[0, 300, 1000, 2000][..]), 0..3i64),
    ) {
        let text = |cpu, memory, gpu, licences| format!("cpu={cpu} memory={memory}Gi gpu={gpu}m licence={licences}");
        let mut f = Fixture::new(&[]);
        for (number, (cpu, memory, gpus, licences, is_cordoned)) in nodes.into_iter().enumerate() {
            let node = f.cell.join(NodeSpec::new(&format!("n{number}"), amounts(&text(cpu, memory, gpus * 1000, licences)))).unwrap();
            f.cell.occupy(node, amounts(&text(number as i64 % 3, 1, number as i64 % 2 * 800, 0)).into());
            if is_cordoned && number % 3 == 0 {
                f.cell.cordon(node);
            }
        }
        let spec = JobSpec::new("a".into(), StageSpec::new(1, amounts(&text(cpu, memory, gpu, licences)).into()));
        let job = f.cell.submit(&"ann".into(), vec![spec], &Archive::new()).unwrap()[0];
        let (room, shape) = (f.state().room(), f.job(job).stages[0].shape);
        let by_vector: Vec<_> = (0..room.blocks()).flat_map(|block| nodes_in(block, room.fitting(&room.shape(shape).demand, block))).collect();
        let by_scalar: Vec<_> = room.nodes().map(|(id, _)| id).filter(|node| room.fits(shape, *node).is_ok()).collect();
        prop_assert_eq!(by_vector, by_scalar);
    }
}
