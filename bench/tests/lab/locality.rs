//! Tasks and their input, in virtual time.

use itertools::Itertools;
use ohm_schedulers::PolicyName;

use crate::harness::*;

const CELL: &str = "[[node]]\ncount = 50\ncpu = 1\nracks = 5\n";

#[test]
fn every_policy_puts_tasks_by_their_input_and_a_reduce_by_its_maps() {
    let job = "[[job]]\n[[job.stage]]\nname = 'map'\ncount = 3\nduration = 10\n\
        inputs = [{ size = '1G', nodes = ['n-31'] }, { size = '1G', nodes = ['n-31', 'n-7'] }, { size = '1G', nodes = ['n-36'] }]\n\
        [[job.stage]]\nname = 'reduce'\nafter = ['map']\nduration = 10\n";
    for policy in PolicyName::all() {
        let (result, attempts) = follow(&format!("{CELL}{job}"), &format!("job.queue={policy}"), None);
        let nodes = Vec::from_iter(attempts.iter().map(|attempt| &*attempt.node));
        assert_eq!(nodes[..3].iter().sorted().join(" "), "n-31 n-36 n-7", "{policy}");
        assert_eq!(
            (nodes[3], result.makespan_s, result.local_input_fraction),
            ("n-31", 20.0, Some(1.0)),
            "{policy}"
        );
    }
}

/// Twenty slots a second come free, and the reader's node is busy until `busy_until`.
fn reader(busy_until: f64, settings: &str) -> (String, f64) {
    let jobs = format!(
        "[[job]]\nduration = {busy_until}\nselector = {{ node = 'n-3' }}\n\
        [[job]]\ncount = 3000\nduration = 2.4\nuser = 'other'\n\
        [[job]]\nname = 'reader'\nat = 100\nuser = 'reader'\nduration = 1\ninputs = [{{ size = '1G', nodes = ['n-3'] }}]\n"
    );
    let attempt = follow(&format!("{CELL}{jobs}"), settings, None)
        .1
        .into_iter()
        .find(|own| own.job == "reader")
        .unwrap();
    (attempt.node, attempt.start)
}

#[test]
fn fair_waits_a_bounded_time_for_the_node_and_then_takes_the_rack() {
    assert_eq!(reader(105.0, ""), ("n-3".into(), 105.0));
    let (node, start) = reader(999.0, "");
    assert!(
        node[2..].parse::<u32>().unwrap() % 5 == 3 && (105.0..113.3).contains(&start),
        "{node} at {start}"
    );
    let (node, start) = reader(105.0, "scheduler.delay_scheduling=false");
    assert!(node != "n-3" && start < 102.4, "{node} at {start}");
}

#[test]
fn pitfall_locality_wait_never_ends() {
    let input = "{ size = '100M', nodes = ['n-0'] }";
    for inputs in [input.to_owned(), [input; 1000].join(", ")] {
        let jobs = format!(
            "[[job]]\ncount = 30000\nduration = 0.1\n[[job]]\nname = 'hot'\nat = 60\ncount = 1000\nduration = 0.1\ninputs = [{inputs}]\n"
        );
        let result = run(&format!("{CELL}{jobs}"), "", 1);
        // One node alone would take 100 s, and all of them with no wait 34 s.
        assert!(result.makespan_s < 60.0 + 45.0, "{}", result.makespan_s);
    }
}

#[test]
fn standing_claims_keep_to_the_input_too() {
    let input =
        |task: u32| format!("{{ size = '1G', nodes = ['n-{}', 'n-{}'] }}", task * 7 % 50, task * 11 % 47);
    let jobs = format!(
        "[[job]]\nqueue = 'fifo'\ncount = 4000\nduration = 2.1\n[[job]]\nat = 30\ncount = 500\nduration = 2\ninputs = [{}]\n",
        (0..500).map(input).join(", ")
    );
    let result = run(&format!("{CELL}{jobs}"), "", 1);
    assert!(
        result.jobs_succeeded == 2 && result.local_input_fraction > Some(0.95),
        "{:?}",
        result.local_input_fraction
    );
}

#[test]
fn room_that_is_cleared_for_a_task_is_not_passed_up() {
    let jobs = "[[queue]]\nname = 'fair'\nguarantee = '50%'\npreempt = true\n\
        [[job]]\nduration = 999\nselector = { node = 'n-3' }\npreemptible = false\n[[job]]\ncount = 300\nduration = 15\n\
        [[job]]\nname = 'reader'\nqueue = 'fair'\nat = 71\nduration = 1\ninputs = [{ size = '1G', nodes = ['n-3'] }]\n";
    let attempts = follow(&format!("{CELL}{jobs}"), "", None).1;
    assert_eq!(attempts.iter().find(|own| own.job == "reader").unwrap().start, 71.0);
}

/// Other work comes and goes all the time, so waiting for a node would seem to pay.
fn start_under_flow(tables: &str) -> f64 {
    let cell = "until = 99\n[[scheduler]]\nname = 's'\npolicy = 'flow'\nqueues = ['a', 'b']\n[[node]]\ncount = 10\ncpu = 4\n\
        [[job]]\nqueue = 'b'\ncount = 4\nduration = 999\nselector = { node = 'n-9' }\n[[workload]]\nqueue = 'b'\ngap = 0.1\nduration = 1\n\
        [[job]]\nname = 'reader'\nqueue = 'a'\nat = 40\nduration = 1\ninputs = [{ size = '1G', nodes = ['n-9'] }]\n";
    let attempts = follow(&format!("{cell}{tables}"), "", None).1;
    attempts.iter().find(|own| own.job == "reader").unwrap().start
}

#[test]
fn flow_does_not_wait_under_a_guarantee_or_for_a_node_that_cannot_serve_it() {
    assert_eq!(start_under_flow(""), 70.0);
    assert_eq!(start_under_flow("[[queue]]\nname = 'a'\nguarantee = '50%'\n"), 40.0);
    assert_eq!(start_under_flow("gpu = 1\n[[node]]\nname = 'g'\ncpu = 99\ngpu = 1\n"), 40.0);
    assert_eq!(start_under_flow("count = 999\n"), 40.0);
}

#[test]
fn under_flow_larger_tasks_with_no_input_keep_off_the_nodes_that_others_want() {
    let inputs = (0..16).map(|task| format!("{{ size = '4G', nodes = ['n-{}'] }}", task % 4)).join(", ");
    let jobs = format!(
        "[[scheduler]]\nname = 's'\npolicy = 'flow'\nqueues = ['default']\n[[node]]\ncount = 20\ncpu = 4\n\
        [[job]]\ncount = 8\ncpu = 2\nduration = 600\n[[job]]\ncount = 16\nduration = 20\ninputs = [{inputs}]\n"
    );
    assert_eq!(run(&jobs, "", 1).local_input_fraction, Some(1.0));
}

#[test]
fn only_so_many_jobs_pass_up_room_at_once() {
    let reader = "[[job]]\nat = 40\nduration = 50\ninputs = [{ size = '9G', nodes = ['n-0'] }]\n";
    let jobs = format!(
        "[[node]]\ncount = 300\ncpu = 1\n[[job]]\ncount = 3000\nduration = 3\n{}",
        reader.repeat(200)
    );
    for policy in ["fair", "flow"] {
        let attempts = follow(&jobs, &format!("job.queue={policy}"), None).1;
        assert_eq!(attempts.iter().filter(|own| own.start > 40.0).count(), 128, "{policy}");
    }
}

#[test]
fn flow_gathers_maps_in_one_rack_for_their_reduce() {
    let inputs = [(0, 4), (1, 9), (2, 14)]
        .map(|(a, b)| format!("{{ size = '1G', nodes = ['n-{a}', 'n-{b}'] }}"))
        .join(", ");
    let job = format!(
        "[[job]]\nqueue = 'flow'\n[[job.stage]]\nname = 'map'\ncount = 3\nduration = 10\ninputs = [{inputs}]\n\
        [[job.stage]]\nname = 'reduce'\nafter = ['map']\nduration = 10\ninputs = [{{ size = '3G' }}]\n"
    );
    // Two thirds of the output come from the same rack, at 100 MB/s.
    assert_eq!(run(&format!("{CELL}{job}"), "", 1).makespan_s, 10.0 + 20.0 + 10.0);
}
