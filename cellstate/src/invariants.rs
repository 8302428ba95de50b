//! A recount from scratch, which shares no bookkeeping with the code that it checks.

use std::collections::BTreeMap;

use crate::{Amounts, Attempt, Job, Milli, NodeId, QueueId, Scope, StageId, State, StopReason, TaskPhase};

macro_rules! check {
    ($condition:expr, $($fault:tt)+) => {
        if !$condition {
            return Err(format!($($fault)+));
        }
    };
}

impl State {
    /// Checks every running total against the attempts themselves, and that each task is in exactly one state.
    pub fn check_invariants(&self) -> Result<(), String> {
        assert_eq!(self.scope, Scope::Cell, "only the whole cell has the attempts to recount");
        self.check_room()?;
        for attempt in self.attempts() {
            check!(
                self.stage(attempt.task.stage_id()).is_some(),
                "attempt {} has outlived its job",
                attempt.id
            );
        }
        let mut by_stage = BTreeMap::<StageId, Vec<&Attempt>>::new();
        self.attempts()
            .for_each(|attempt| by_stage.entry(attempt.task.stage_id()).or_default().push(attempt));
        for job in self.jobs() {
            job.stage_ids()
                .try_for_each(|id| self.check_stage(job, id, by_stage.get(&id).map_or(&[], Vec::as_slice)))?;
        }
        let ready = self.jobs().flat_map(|job| &job.stages).filter(|stage| stage.has_ready_tasks()).count();
        check!(ready == self.ready_stages, "{ready} stages are ready, not {}", self.ready_stages);
        Ok(())
    }

    /// Checks that no node or GPU is over its capacity, which only a fact that cannot be refused may cause.
    pub fn check_capacity(&self) -> Result<(), String> {
        for (node, (used, gpus)) in self.recount_nodes() {
            let spec = &self.room.node(node).spec;
            for (resource, amount) in used.iter() {
                check!(amount <= spec.capacity.get(&resource), "node {} is over its {resource}", spec.name);
            }
            for (device, used) in gpus {
                let exists = Milli::whole(device as i64) < spec.capacity.gpu;
                check!(exists && used <= Milli::ONE.0, "GPU {device} of node {} is overfull", spec.name);
            }
        }
        Ok(())
    }

    fn recount_nodes(&self) -> BTreeMap<NodeId, (Amounts, BTreeMap<usize, i64>)> {
        let mut nodes = BTreeMap::<NodeId, (Amounts, BTreeMap<usize, i64>)>::new();
        let placed = self.attempts().filter(|attempt| !attempt.is_queued).map(|attempt| &attempt.charge);
        for charge in placed.chain(self.occupants.values()) {
            let (demand, (used, gpus)) =
                (&self.room.shape(charge.shape).demand, nodes.entry(charge.node).or_default());
            used.add(demand, 1);
            charge
                .devices
                .iter()
                .for_each(|device| *gpus.entry(device).or_default() += demand.gpu.min(Milli::ONE).0);
        }
        nodes
    }

    fn check_room(&self) -> Result<(), String> {
        let mut recounted = self.recount_nodes();
        let mut capacity = Amounts::default();
        for (id, node) in self.room.nodes() {
            let (mut used, gpus) = recounted.remove(&id).unwrap_or_default();
            used.gpu = Milli(gpus.values().sum());
            check!(
                self.room.used(id) == used,
                "node {} shows {} but has {used}",
                node.spec.name,
                self.room.used(id)
            );
            let agrees = |(device, used): (usize, &Milli)| gpus.get(&device).unwrap_or(&0) == &used.0;
            check!(
                node.gpu_use().iter().enumerate().all(agrees),
                "the GPUs of node {} are miscounted",
                node.spec.name
            );
            check!(
                self.attempts_on(id).all(|attempt| attempt.charge.node == id),
                "node {id} lists a stranger"
            );
            capacity.add(&node.spec.capacity, node.status.is_member().into());
        }
        check!(recounted.is_empty(), "a removed node still has work");
        let ledger = self.room.ledger();
        check!(*ledger.capacity() == capacity, "the cell shows {} but has {capacity}", ledger.capacity());

        let mut accounts = vec![Amounts::default(); ledger.accounts().len()];
        for attempt in self.attempts().filter(|attempt| !attempt.is_queued) {
            let Some(job) = self.job(attempt.task.job) else { continue };
            accounts[job.account.index()].add(&job.stage(attempt.task.stage).spec.shape.demand, 1);
        }
        let mut queues = vec![Amounts::default(); self.layout().queue_slots()];
        for (account, used) in ledger.accounts().iter().zip(&accounts) {
            check!(account.used == *used, "user {} shows {} but has {used}", account.user, account.used);
            self.layout().ancestry(account.queue).for_each(|(id, _)| queues[id.index()].add(used, 1));
        }
        for (id, used) in (0..).map(QueueId).zip(&queues) {
            check!(ledger.used(id) == used, "queue {id} shows {} but has {used}", ledger.used(id));
        }
        Ok(())
    }

    fn check_stage(&self, job: &Job, id: StageId, attempts: &[&Attempt]) -> Result<(), String> {
        let stage = job.stage(id.stage);
        let place = format!("job {} stage {}", id.job, stage.spec.name);
        check!(self.attempts_of(id).count() == attempts.len(), "{place} lists the wrong attempts");
        let mut by_task = BTreeMap::<_, Vec<&Attempt>>::new();
        let mut by_node = BTreeMap::<_, u32>::new();
        for attempt in attempts {
            let devices = attempt.charge.devices.iter().count() as u64;
            check!(
                devices == (stage.spec.shape.demand.gpu.0 as u64).div_ceil(1000),
                "{place} has the wrong GPUs"
            );
            check!(
                stage.spec.shape.selects(&self.room.node(attempt.charge.node).spec),
                "{place} is on a wrong node"
            );
            *by_node.entry(attempt.charge.node).or_default() += u32::from(!attempt.is_queued);
            if attempt.stop != Some(StopReason::Superseded) {
                by_task.entry(attempt.task.index).or_default().push(attempt);
            }
        }
        let most = stage.spec.shape.max_per_node.unwrap_or(u32::MAX);
        check!(by_node.values().all(|count| *count <= most), "{place} has too many tasks on one node");
        for (task, attempts) in &by_task {
            let allowed = if stage.spec.rules.speculate { 2 } else { 1 };
            check!(attempts.len() <= allowed, "{place} task {task} is placed {} times", attempts.len());
            let is_contested = attempts.len() > 1 && attempts.iter().any(|attempt| attempt.has_won);
            check!(!is_contested, "{place} task {task} has a winner, and another attempt that counts");
            check!(
                stage.phase(*task) == TaskPhase::Placed,
                "{place} task {task} is live and {:?}",
                stage.phase(*task)
            );
        }
        check!(by_task.len() as u32 == stage.running + stage.queued, "{place} miscounts its live tasks");
        let surplus = by_task.keys().filter(|task| task.0 >= stage.spec.count).count() as u64;
        let total = stage.counts().total();
        check!(
            total == u64::from(stage.spec.count) + surplus,
            "{place} accounts for {total} of {} tasks",
            stage.spec.count
        );
        let is_partial =
            job.gang && !stage.waiting.is_empty() && attempts.iter().any(|attempt| attempt.stop.is_none());
        check!(!is_partial, "{place} runs as part of a gang");
        Ok(())
    }
}
