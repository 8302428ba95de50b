//! Random changes to everything. What is kept up step by step must equal what is worked out afresh.

use ohm_cellstate::{BLOCK, NodeId};

use super::worlds::{Rule, World, common_objects};
use super::*;

/// Enough for three blocks of nodes.
const WORLDS: u64 = 32;
/// Only these change, so that changes meet.
const BUSY_WORLDS: usize = 3;

fn in_world(object: Value, world: &World) -> Value {
    let label = json!({ "world": world.name });
    match object["kind"] == "Node" {
        true => object.with(json!({ "metadata": { "labels": label } })),
        false => object.with(json!({ "spec": { "nodeSelector": label } })),
    }
}

fn start(seed: u64, settings: &str) -> (Mirror, Vec<World>) {
    let mut worlds =
        Vec::from_iter((0..WORLDS).map(|number| World::new(&format!("w{number}"), seed << 32 | number)));
    let mut mirror = Mirror::with_scheduler(settings, common_objects());
    // The nodes of a world lie in different blocks.
    for number in 0..6 {
        for world in &worlds {
            world.nodes.get(number).into_iter().for_each(|node| mirror.put(in_world(node.clone(), world)));
        }
    }
    worlds.truncate(BUSY_WORLDS);
    for world in &mut worlds {
        [world.namespaces(), world.storage()].concat().into_iter().for_each(|object| mirror.put(object));
    }
    (mirror, worlds)
}

fn change(mirror: &mut Mirror, world: &mut World) {
    let prefix = format!("{}-", world.name);
    let own = Vec::from_iter(mirror.objects.keys().filter(|(_, name)| name.contains(&prefix)).cloned());
    let (pods, others): (Vec<_>, Vec<_>) = own.into_iter().partition(|(kind, _)| kind == "Pod");
    let pod = (!pods.is_empty()).then(|| &*pods[world.below(pods.len())].1);
    let (rule, node) = (world.any_rule(), world.any_node());
    match (world.below(16), pod) {
        (0..4, Some(pod)) if pods.len() > 12 => mirror.delete("Pod", pod),
        (4, Some(pod)) => mirror.edit(
            "Pod",
            pod,
            json!({ "metadata": { "labels": world.resident()["metadata"]["labels"] } }),
        ),
        (5, Some(pod)) if mirror.get("Pod", pod)["spec"]["nodeName"].is_string() => {
            mirror.edit("Pod", pod, json!({ "metadata": { "deletionTimestamp": "2020-01-01T00:00:00Z" } }))
        }
        (6 | 7, _) => mirror.put(in_world(world.node(node), world)),
        (8 | 9, _) => {
            let objects = if world.chance(50) { world.namespaces() } else { world.storage() };
            objects.into_iter().filter(|_| world.chance(40)).for_each(|object| mirror.put(object));
        }
        (10, _) => {
            let (kind, name) = &others[world.below(others.len())];
            // A namespace goes only once it is empty.
            for (_, pod) in pods.iter().filter(|_| kind == "Namespace") {
                if mirror.get("Pod", pod)["metadata"]["namespace"] == **name {
                    mirror.delete("Pod", pod);
                }
            }
            mirror.delete(kind, name);
        }
        (11, _) => mirror.put(world.resident()),
        _ => mirror.put(in_world(world.newcomer(rule, node), world)),
    }
}

/// What the judge says of the pod on each node, by the node's name.
fn judgements(mirror: &Mirror, pod: &str) -> BTreeMap<String, (bool, i64)> {
    let (room, shape) = (mirror.cell.state().room(), mirror.shape_of(pod).unwrap());
    let rule = room.rule().unwrap();
    let judge = |node: NodeId| {
        let (block, lane) = (node.index() / BLOCK, node.index() % BLOCK);
        let (admits, liking) =
            (rule.admits(shape, node).is_ok(), rule.likings(shape, block, 1 << lane)[lane]);
        let all = room
            .nodes()
            .filter(|(other, _)| other.index() / BLOCK == block)
            .map(|(other, _)| 1 << (other.index() % BLOCK));
        assert_eq!(rule.admitting(shape, block, all.sum()) >> lane & 1 == 1, admits);
        assert!(liking <= rule.best_liking(shape).unwrap_or(0));
        (admits && room.fits(shape, node).is_ok(), liking)
    };
    room.nodes().map(|(id, node)| (node.spec.name.to_string(), judge(id))).collect()
}

#[test]
fn counts_stay_right_and_no_pod_waits_that_could_start() {
    let placements = ["pack", "spread", "random", "score"];
    let (mut placed_later, mut compared) = (0, 0);
    for seed in 0..8 {
        let settings = format!(
            "policy = 'fair'\nthreads = {}\nplacement = '{}'",
            1 + seed / 4,
            placements[seed as usize % 4]
        );
        let (mut mirror, mut worlds) = start(seed, &settings);
        for step in 0..400 {
            let before = Vec::from_iter(mirror.waiting.keys().copied());
            change(&mut mirror, &mut worlds[step % BUSY_WORLDS]);
            mirror.settle();
            placed_later += before
                .iter()
                .filter(|job| !mirror.waiting.contains_key(job) && mirror.cell.state().job(**job).is_some())
                .count();
            for pod in mirror.waiting.values() {
                // `score` keeps off a node that is overfull, even with a pod that asks for nothing.
                let (room, shape) = (mirror.cell.state().room(), mirror.shape_of(pod).unwrap());
                let is_overloaded = |(node, (fits, _)): (&String, &(bool, i64))| {
                    !fits || !room.is_within_offer(shape, mirror.cell.find_node(node).unwrap())
                };
                assert!(
                    mirror.fate(pod).starts_with("0/")
                        || settings.contains("score") && judgements(&mirror, pod).iter().all(is_overloaded),
                    "seed {seed}, step {step}: {}",
                    mirror.get("Pod", pod)
                );
            }
            if step % 50 == 49 {
                mirror.cell.state().check_invariants().unwrap();
                let mut objects = Vec::from_iter(mirror.objects.values().cloned());
                // Waiting pods come first, so their selectors are known before any label is left out.
                objects
                    .sort_by_key(|object| (object["kind"] == "Pod", object["spec"]["nodeName"].is_string()));
                let afresh = Mirror::new(objects);
                for pod in mirror.pods.keys() {
                    assert_eq!(mirror.fate(pod), afresh.fate(pod), "seed {seed}, step {step}: {pod}");
                }
                for pod in mirror.waiting.values() {
                    assert_eq!(
                        judgements(&mirror, pod),
                        judgements(&afresh, pod),
                        "seed {seed}, step {step}: {pod}"
                    );
                    compared += 1;
                }
            }
        }

        for (kind, name) in Vec::from_iter(mirror.objects.keys().cloned()) {
            mirror.delete(&kind, &name);
        }
        assert!(Judge::of(mirror.cell.state().room()).is_blank(), "seed {seed}");
        let Rules { pods, dependents, by_unread_keys, sites, .. } = &mirror.rules;
        assert_eq!(pods.len() + dependents.keys().count() + by_unread_keys.keys().count() + sites.len(), 0);
    }
    assert!(placed_later > 100 && compared > 100, "{placed_later} placed later, {compared} compared");
}

#[test]
fn a_pod_gets_the_node_that_it_likes_best() {
    let mut had_a_choice = 0;
    for seed in 0..4 {
        let (mut mirror, mut worlds) = start(seed, "policy = 'fair'");
        for round in 0..40 {
            let world = &mut worlds[round % BUSY_WORLDS];
            // Several of one shape, so that what the search remembers is put to use.
            let pod = world.newcomer(Rule::Preferences, 0);
            let pod = if world.chance(70) { in_world(pod, world) } else { pod };
            for copy in 0..5 {
                change(&mut mirror, world);
                mirror.settle();
                let name = format!("{}-{copy}", name_of(&pod));
                mirror.put(pod.clone().with(json!({ "metadata": { "name": name } })));
                let mut likings =
                    if mirror.shape_of(&name).is_some() { judgements(&mirror, &name) } else { continue };
                likings.retain(|_, (fits, _)| *fits);
                let (worst, best) = (likings.values().min().copied(), likings.values().max().copied());
                let others = Vec::from_iter(mirror.waiting.keys().copied());
                let node = mirror.settled_fate(&name);
                // Unless its arrival has let others in, and they were quicker.
                if others.len() - mirror.waiting.len() <= 1 {
                    assert_eq!(likings.get(&node).copied(), best, "seed {seed}: {name} on {node}");
                    had_a_choice += usize::from(worst < best);
                }
            }
        }
    }
    assert!(had_a_choice > 200, "{had_a_choice}");
}

#[test]
fn classes_of_pods_that_have_gone_are_dropped() {
    let mut mirror = Mirror::new([manifests::node("n", "1", "1Gi")]);
    for number in 0..2000 {
        let labels = json!({ format!("job-{number}"): "yes" });
        let term =
            json!({ "topologyKey": format!("key-{number}"), "labelSelector": { "matchLabels": labels } });
        let affinity =
            json!({ "podAntiAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": [term] } });
        let pod = manifests::pod("p", "1", "1")
            .with(json!({ "metadata": { "labels": labels }, "spec": { "affinity": affinity } }));
        assert_eq!(mirror.place(pod), "n");
        // The log would keep the classes of its changes.
        mirror.cell.drop_changes_before(mirror.cell.state().version());
        mirror.delete("Pod", "p");
    }
    assert!(mirror.rules.classes.len() <= 128 && Judge::of(mirror.cell.state().room()).topologies() <= 16);
}
