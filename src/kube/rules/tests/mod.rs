//! The rules in a real cell with real schedulers, and no cluster.

mod churn;
mod examples;
#[allow(dead_code, reason = "shared with the tests that need a cluster")]
#[path = "../../../../tests/kube/manifests.rs"]
mod manifests;
#[allow(dead_code, reason = "shared with the tests that need a cluster")]
#[path = "../../../../tests/kube/worlds/mod.rs"]
mod worlds;

use std::collections::BTreeMap;

use ohm_cellstate::{Archive, Exit, JobId, JobSpec, News, OccupantId, ShapeId, StageSpec, State, Time};
use ohm_schedulers::{Lineup, Scheduler, SchedulerSpec};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use self::manifests::With;
use super::*;

fn read<T: DeserializeOwned>(object: &Value) -> T {
    T::deserialize(object).unwrap()
}

fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap()
}

enum Standing {
    Unjudged(Unjudged),
    /// It waits, or a scheduler has placed it.
    Job(JobId, Shape),
    Occupant(OccupantId, Shape),
    WithoutNode,
}

/// The least that a driver does. Objects have different names, whatever their namespaces.
struct Mirror {
    cell: Cell,
    rules: Rules,
    schedulers: Vec<Scheduler>,
    news: News,
    /// By kind and name.
    objects: BTreeMap<(String, String), Value>,
    pods: BTreeMap<String, Standing>,
    waiting: BTreeMap<JobId, String>,
}

impl Mirror {
    fn new(objects: impl IntoIterator<Item = Value>) -> Self {
        Self::with_scheduler("policy = 'fair'", objects)
    }

    fn with_scheduler(settings: &str, objects: impl IntoIterator<Item = Value>) -> Self {
        let spec: SchedulerSpec =
            toml::from_str(&format!("name = 's'\nqueues = ['default']\n{settings}")).unwrap();
        let mut cell = Cell::open(State::default(), Time::default());
        let rules = Rules::install(&mut cell);
        let seatings = Lineup::new(vec![spec], Vec::new().into()).unwrap().install(&mut cell).unwrap();
        let news = cell.seal().1;
        let schedulers = seatings.into_iter().map(|seating| Scheduler::new(seating, &cell)).collect();
        let (known, pods, waiting) = Default::default();
        let mut mirror = Self { cell, rules, schedulers, news, objects: known, pods, waiting };
        mirror.put(json!({ "kind": "Namespace", "metadata": { "name": "default" } }));
        objects.into_iter().for_each(|object| mirror.put(object));
        mirror
    }

    /// Creates or replaces.
    fn put(&mut self, object: Value) {
        let (kind, name) = (object["kind"].as_str().unwrap().to_owned(), name_of(&object).to_owned());
        let is_namespaced = kind == "Pod" || kind == "PersistentVolumeClaim";
        let defaults =
            json!({ "metadata": { "uid": name, "namespace": if is_namespaced { "default" } else { "" } } });
        let object = defaults.with(object);
        let name = if kind == "PersistentVolumeClaim" {
            format!("{}/{name}", object["metadata"]["namespace"])
        } else {
            name
        };
        self.objects.insert((kind, name), object.clone());
        self.tell(&object, true);
    }

    fn delete(&mut self, kind: &str, name: &str) {
        let object = self.objects.remove(&(kind.into(), name.into())).unwrap();
        self.tell(&object, false);
    }

    fn get(&self, kind: &str, name: &str) -> Value {
        self.objects[&(kind.into(), name.into())].clone()
    }

    fn edit(&mut self, kind: &str, name: &str, patch: Value) {
        self.put(self.get(kind, name).with(patch));
    }

    fn tell(&mut self, object: &Value, exists: bool) {
        let (name, key) = (name_of(object), read::<Namespace>(object).meta.key());
        let object_if_any = exists.then_some(object);
        match object["kind"].as_str().unwrap() {
            "Pod" if exists => self.judge(name),
            "Pod" => {
                self.withdraw(name);
                self.rules.forget_pod(&Uid(name.into()));
            }
            "Node" => self.tell_of_node(name, object_if_any),
            "Namespace" => self.rules.set_namespace(&key, object_if_any.map(read)),
            "PersistentVolumeClaim" => self.rules.set_claim(&key, object_if_any.map(read)),
            "PersistentVolume" => self.rules.set_volume(&key, object_if_any.map(read)),
            "StorageClass" => self.rules.set_storage_class(&key, object_if_any.map(read)),
            "CSINode" => self.rules.set_csi_node(&key, object_if_any.map(read)),
            "VolumeAttachment" => self.rules.set_attachment(&key, object_if_any.map(read)),
            _ => {}
        }
        while let outdated = self.rules.take_outdated()
            && !outdated.is_empty()
        {
            outdated.iter().for_each(|pod| self.judge(&pod.0));
        }
        self.rules.notify(&mut self.cell);
        self.news.merge(self.cell.seal().1);
    }

    fn tell_of_node(&mut self, name: &str, node: Option<&Value>) {
        let known = self.cell.find_node(name);
        let is_here = |pod: &&Value| node.is_some() != known.is_some() && pod["spec"]["nodeName"] == name;
        let pods = Vec::from_iter(
            self.pods
                .keys()
                .filter_map(|pod| self.objects.get(&("Pod".into(), pod.clone())))
                .filter(is_here)
                .cloned(),
        );
        pods.iter().for_each(|pod| self.withdraw(name_of(pod)));
        match node {
            Some(node) => _ = self.cell.join(self.rules.node(&read(node))).unwrap(),
            None => {
                self.cell.remove(known.unwrap());
                self.rules.forget_node(name);
            }
        }
        pods.iter().for_each(|pod| self.judge(name_of(pod)));
    }

    fn judge(&mut self, name: &str) {
        let pod: Pod = read(&self.objects[&("Pod".into(), name.into())]);
        let node = pod.spec.node_name.as_ref().map(|node| self.cell.find_node(node));
        let shape = if node.is_some() { Ok(self.rules.placed(&pod)) } else { self.rules.waiting(&pod) };
        if let Some(Standing::Job(_, old) | Standing::Occupant(_, old)) = self.pods.get(name)
            && shape.as_ref() == Ok(old)
        {
            return;
        }
        self.withdraw(name);
        let standing = match (shape, node) {
            (Err(unjudged), _) => Standing::Unjudged(unjudged),
            (Ok(_), Some(None)) => Standing::WithoutNode,
            (Ok(shape), Some(Some(node))) => Standing::Occupant(self.cell.occupy(node, shape.clone()), shape),
            (Ok(shape), None) => {
                let job = JobSpec::new("default".into(), StageSpec::new(1, shape.clone()));
                let job = self.cell.submit(&"ann".into(), vec![job], &Archive::new()).unwrap()[0];
                self.waiting.insert(job, name.into());
                Standing::Job(job, shape)
            }
        };
        self.pods.insert(name.into(), standing);
    }

    fn withdraw(&mut self, name: &str) {
        match self.pods.remove(name) {
            Some(Standing::Occupant(id, _)) => self.cell.vacate(id),
            Some(Standing::Job(job, _)) if self.waiting.remove(&job).is_some() => {
                self.cell.cancel(job.into(), &Archive::new()).unwrap()
            }
            Some(Standing::Job(job, _)) => {
                let state = self.cell.state();
                let attempt =
                    state.attempts_of(state.job(job).unwrap().stage_ids().next().unwrap()).next().unwrap();
                self.cell.end(attempt.id, Exit::SUCCESS.into());
            }
            _ => {}
        }
    }

    /// Runs rounds, in which all threads decide from the same version, for as long as the cell would wake them.
    fn settle(&mut self) {
        let mut have_proposed = Vec::new();
        for _ in 0..10_000 {
            let (news, now) = (std::mem::take(&mut self.news), self.cell.now());
            let mut proposals = Vec::new();
            for scheduler in &mut self.schedulers {
                if scheduler.has_news()
                    || have_proposed.contains(&scheduler.seating().id)
                    || news.concerns(scheduler.seating().id.scheduler, scheduler.is_waiting())
                {
                    scheduler.catch_up_with(&self.cell);
                    proposals.push((scheduler.decide(now), scheduler));
                }
            }
            if proposals.is_empty() {
                return self.note_placements();
            }
            have_proposed.clear();
            for (proposal, scheduler) in proposals {
                have_proposed.extend((!proposal.transactions.is_empty()).then_some(proposal.by));
                let receipt = self.cell.commit(&proposal);
                self.news.merge(self.cell.seal().1);
                scheduler.catch_up_with(&self.cell);
                scheduler.hear(&proposal, &receipt, now);
                assert_eq!(scheduler.take_incidents(), Default::default());
            }
        }
        panic!("the schedulers do not come to rest");
    }

    fn note_placements(&mut self) {
        let state = self.cell.state();
        for attempt in state.attempts() {
            if let Some(pod) = self.waiting.remove(&attempt.task.job) {
                let node = &*state.room().node(attempt.charge.node).spec.name;
                self.objects.get_mut(&("Pod".into(), pod)).unwrap()["spec"]["nodeName"] = node.into();
            }
        }
    }

    fn shape_of(&self, pod: &str) -> Option<ShapeId> {
        let Standing::Job(job, _) = self.pods[pod] else { return None };
        Some(self.cell.state().job(job)?.stages[0].shape)
    }

    /// Its node, or why it waits.
    fn fate(&self, pod: &str) -> String {
        match (&self.pods[pod], self.get("Pod", pod)["spec"]["nodeName"].as_str()) {
            (_, Some(node)) => node.into(),
            (Standing::Unjudged(unjudged), _) => format!("{}: {unjudged}", unjudged.reason()),
            _ => diagnose(self.cell.state().room(), self.shape_of(pod).unwrap()).to_string(),
        }
    }

    fn place(&mut self, pod: Value) -> String {
        let name = name_of(&pod).to_owned();
        self.put(pod);
        self.settled_fate(&name)
    }

    fn settled_fate(&mut self, pod: &str) -> String {
        self.settle();
        self.fate(pod)
    }
}

#[test]
fn no_pod_causes_a_panic() {
    let pod = r#"{"kind": "Pod", "metadata": {"name": "p", "labels": {"app": "a"}}, "spec": {"priority": 1,
        "containers": [{"name": "c", "resources": {"requests": {"cpu": "1", "memory": "1Gi"}}, "ports": [{"hostPort": 80}]}],
        "overhead": {"cpu": "1m", "nvidia.com/gpu": "0"},
        "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 5,
            "preference": {"matchExpressions": [{"key": "size", "operator": "Gt", "values": ["3"]}]}}]}},
        "topologySpreadConstraints": [{"maxSkew": 1, "minDomains": 1, "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "DoNotSchedule", "labelSelector": {"matchLabels": {"app": "a"}}}]}}"#;
    crate::fuzz::fuzz(&[pod], 1000, |bytes| {
        let is_pod = |pod: &Value| {
            pod["kind"] == "Pod" && pod["metadata"]["name"] == "p" && Pod::deserialize(pod).is_ok()
        };
        let pod = serde_json::from_slice(bytes).ok().filter(is_pod);
        pod.map(|pod| Mirror::new([manifests::node("n", "4", "8Gi"), pod])).is_some()
    });
}
