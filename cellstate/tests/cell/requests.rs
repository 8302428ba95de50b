//! What users write, and what they are told when it is wrong.

use ohm_cellstate::*;

use crate::fixture::*;

fn fault(jobs: &[&str]) -> String {
    validate_jobs(jobs.iter().map(|keys| request(keys)).collect()).unwrap_err().to_string()
}

#[test]
fn a_stage_takes_what_it_leaves_out_from_its_job() {
    let keys = "cpu = '500m', count = 3, env = { A = 1, B = 'job' }, stage = [{ name = 'one' }, { name = 'two', cpu = 2, each = ['x'], env = { B = 'stage' } }]";
    let stages = validate_jobs(vec![request(keys)]).unwrap().remove(0).stages;
    assert_eq!(
        Vec::from_iter(stages.iter().map(|stage| (stage.count, stage.shape.demand.cpu.0))),
        [(3, 500), (1, 2000)]
    );
    assert_eq!(Vec::from_iter(stages[1].program.env.values()), ["1", "stage"]);
}

#[test]
fn each_fault_names_its_place_and_cause() {
    for (keys, message) in [
        ("count = 0", "count: gives no task"),
        ("count = 1_000_000_000_000", "count: 1000000000000 is over the limit of 100000000 tasks"),
        ("count = 2, each = ['a']", "count: cannot go with `each`"),
        ("cpu = 0", "cpu: must be more than 0"),
        ("cpu = 1e9", "cpu: 1000000000 is over the limit of 100000"),
        ("memory = '1Ei'", "memory: 1Ei is over the limit of 256Ti"),
        ("gpu = 1.5", "gpu: 1.5 is neither a part of one GPU nor a whole number"),
        ("resources = { cpu = 1 }", "resources: `cpu` has a key of its own"),
        ("time_limit = 0", "time_limit: must be more than 0"),
        ("env = { 'A=B' = 'c' }", "env: \"A=B\" is not a variable's name"),
        ("each = [\"a\", \"b\\u0000\"]", "each: entry 2 holds a NUL character"),
        ("gang = true, speculate = true", "gang: cannot go with `speculate`"),
        ("stage = [{ name = 'a', queue = 'x' }]", "stage \"a\", queue: belongs to the job, not to a stage"),
        ("stage = [{ name = 'a' }, { name = 'a' }]", "stage \"a\", name: is used by another stage"),
        ("stage = [{ name = '1' }]", "stage \"1\", name: is a number, which would read as a task's index"),
        (
            "stage = [{ name = 'map' }, { name = 'b', after = ['mpa'] }]",
            "stage \"b\", after: no stage is named \"mpa\"; did you mean `map`?",
        ),
        ("stage = [{ name = 'a', after = ['a'] }]", "after: a cycle: \"a\" waits for \"a\""),
    ] {
        assert_eq!(fault(&[keys]), message);
    }
    let without_command = validate_jobs(vec![table("name = 'x'")]).unwrap_err();
    assert_eq!(without_command.to_string(), "job \"x\", command: is required");
}

#[test]
fn a_cycle_is_spelt_out_and_a_diamond_is_none() {
    let [a, b, c] = ["name = 'a', after = ['b']", "name = 'b', after = ['c']", "name = 'c', after = ['b']"];
    assert_eq!(fault(&[a, b, c]), "after: a cycle: \"b\" waits for \"c\" waits for \"b\"");
    assert!(
        validate_jobs(["name = 'd', after = ['a', 'b']", a, b, "name = 'c'"].map(request).into()).is_ok()
    );
}
