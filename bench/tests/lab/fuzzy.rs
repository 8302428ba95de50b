//! `fuzzy` in virtual time, and the files of `ohm bench cluster`.

use itertools::Itertools;
use ohm_bench::trace::features::Features;

use crate::harness::*;

const MIXED: &str = include_str!("../../../examples/scenarios/mixed.toml");
const ONE_SCHEDULER: &str = "scheduler.name=s scheduler.queues=['default']";

/// Short and long jobs of each profile, from six users, that keep 96 CPUs busy.
fn busy(nodes: &str) -> String {
    let workload = |(profile, (size, gap, duration))| {
        format!(
            "[[workload]]\nuser = '{size}-{profile}'\nprofile = '{profile}'\ngap = {gap}\ntasks = 8\nduration = {duration}\n"
        )
    };
    let kinds = itertools::iproduct!(["cpu", "disk", "network"], [("short", 20, 10), ("long", 150, 200)]);
    format!("until = 3000\n{nodes}{}", kinds.map(workload).join(""))
}

#[test]
fn where_nodes_differ_only_in_size_it_does_exactly_as_fair_does() {
    let scenario =
        busy("[[node]]\nname = 'a'\ncount = 4\ncpu = 4\n[[node]]\nname = 'b'\ncount = 2\ncpu = 16\n");
    let [fair, fuzzy] = ["fair", "fuzzy"].map(|policy| {
        let attempts = follow(&scenario, &format!("{ONE_SCHEDULER} scheduler.policy={policy}"), None).1;
        Vec::from_iter(attempts.into_iter().map(|attempt| (attempt.job, attempt.node, attempt.start)))
    });
    assert!(fair.len() > 3000 && fair == fuzzy);
}

#[test]
fn on_three_kinds_of_node_it_is_quicker_than_fair_with_one_thread_or_several() {
    let scenario = busy(
        &MIXED[MIXED.find("[[node]]").unwrap()..]
            .replace("count = 100", "count = 2")
            .replace("racks = 15", ""),
    );
    for threads in [1, 3] {
        let [fair, fuzzy] = ["fair", "fuzzy"].map(|policy| {
            let settings = format!("{ONE_SCHEDULER} scheduler.policy={policy} scheduler.threads={threads}");
            follow(&scenario, &settings, None).0.mean_flow_s.unwrap()
        });
        assert!(fuzzy < 0.85 * fair, "{fuzzy} beside {fair} with {threads}");
    }
}

#[test]
fn a_hidden_profile_governs_run_time_and_is_learnt_from_the_first_run() {
    let job =
        |at| format!("[[job]]\nname = 'scan'\nqueue = 'fuzzy'\nat = {at}\nprofile = 'disk'\nduration = 10\n");
    let scenario = format!("{}{}{}", &MIXED[MIXED.find("[[node]]").unwrap()..], job(0), job(100));
    let runs = |settings| {
        let attempts = follow(&scenario, settings, None).1;
        attempts
            .iter()
            .map(|own| format!("{} {}", own.node.split('-').next().unwrap(), own.end.unwrap() - own.start))
            .join(", ")
    };
    assert_eq!(["", "hide_profiles=true"].map(runs), ["disk 11, disk 11", "cpu 17, disk 11"]);
}

/// Nothing else happens while it waits, which must not be taken for being stuck.
#[test]
fn a_long_wait_beside_services_comes_to_its_end() {
    let scenario = "until = 9000\n[[node]]\nname = 'cpu'\ncpu = 10\nspeed = 2\n[[node]]\nname = 'disk'\ncpu = 10\ndisk_speed = 2\n\
        [[job]]\nqueue = 'fuzzy'\nprofile = 'disk'\nrestart = 'always'\ncount = 9\n\
        [[job]]\nqueue = 'fuzzy'\nprofile = 'cpu'\nrestart = 'always'\ncount = 10\n\
        [[job]]\nname = 'long'\nqueue = 'fuzzy'\nat = 1\nprofile = 'cpu'\nestimate = 1000\nduration = 1000\n";
    assert!(timeline(scenario).contains(&"long 120-1020".into()), "{:?}", timeline(scenario));
}

/// 40 slots that suit CPU, and 40 that suit disk.
const TWO_KINDS: &str = "[[node]]\nname = 'fast'\ncount = 5\ncpu = 8\nspeed = 2\n\
    [[node]]\nname = 'slow'\ncount = 5\ncpu = 8\ndisk_speed = 2\n\
    [[scheduler]]\nname = 's'\npolicy = 'fuzzy'\nqueues = ['default']\n";
const ON_FAST: &str =
    "profile = 'cpu'\nselector = { node = ['fast-0', 'fast-1', 'fast-2', 'fast-3', 'fast-4'] }";

/// When the last task of a job of ten-hour tasks starts, which comes at 10 s.
fn last_start(keys: &str, others: &str) -> f64 {
    let job = "name = 'long'\nat = 10\nprofile = 'cpu'\nduration = '10h'\nestimate = '10h'";
    let attempts = follow(&format!("until = '1h'\n{TWO_KINDS}{others}\n[[job]]\n{job}\n{keys}"), "", None).1;
    let starts = Vec::from_iter(attempts.iter().filter(|own| own.job == "long").map(|own| own.start));
    assert!(keys.contains(&format!("count = {}", starts.len())), "only {} have started", starts.len());
    starts[starts.len() - 1]
}

#[test]
fn a_job_does_not_wait_for_tasks_that_it_has_just_started() {
    assert_eq!(last_start("count = 50", ""), 10.0);
}

#[test]
fn a_wait_for_overdue_tasks_ends_soon() {
    let start =
        last_start("count = 1", &format!("[[job]]\ncount = 40\nduration = '10h'\nestimate = 60\n{ON_FAST}"));
    assert!((42.0..=90.0).contains(&start), "{start}");
}

#[test]
fn a_large_task_does_not_wait_for_nodes_that_services_leave_too_small() {
    let others = format!(
        "[[job]]\ncount = 5\nmax_per_node = 1\nrestart = 'always'\n{ON_FAST}\n\
        [[job]]\nat = 1\ncount = 1000\nduration = 60\nestimate = 60\n{ON_FAST}"
    );
    assert_eq!(last_start("count = 1\ncpu = 8", &others), 10.0);
}

#[test]
fn a_wait_for_room_that_others_keep_taking_ends_within_five_minutes() {
    let small = format!("[[job]]\npriority = 9\ncount = 1000\nduration = 60\nestimate = 60\n{ON_FAST}");
    // A wave ends every 42 s, and the eighth would be too late.
    assert_eq!(last_start("count = 1\ncpu = 8", &small), 7.0 * 42.0);
}

#[test]
fn a_reserve_lapses_when_it_is_unused_and_holds_no_job_up_for_long() {
    let short = |at| format!("[[job]]\nat = {at}\nduration = 1\nprofile = 'disk'\ncount = 3\n");
    assert_eq!(last_start("count = 80", &short(0)), 120.0);
    assert_eq!(last_start("count = 80", &(0..3600).step_by(60).map(short).join("")), 310.0);
    let guaranteed = "[[queue]]\nname = 'default'\nguarantee = '100%'\n";
    assert_eq!(last_start("count = 80", &format!("{guaranteed}{}", short(0))), 10.0);
}

#[test]
fn a_task_of_unknown_length_reads_from_afar_sooner_than_run_far_slower_by_its_input() {
    let scenario = "[[node]]\nname = 'slow'\ncpu = 1\nnet_speed = 0.25\n[[node]]\nname = 'fast'\ncpu = 1\n\
        [[job]]\nqueue = 'fuzzy'\nprofile = 'network'\nduration = 600\ninputs = [{ size = '4Gi', nodes = ['slow'] }]";
    let attempt = &follow(scenario, "", None).1[0];
    assert_eq!((&*attempt.node, attempt.start), ("fast", 0.0));
}

fn features(text: &str) -> Result<(Vec<String>, Vec<f64>), String> {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("f.csv"), text).unwrap();
    let table = Features::load(&dir.path().join("f.csv"));
    let message = |error: anyhow::Error| error.to_string().replace(&format!("{}/", dir.path().display()), "");
    table.map(|table| (table.names, table.values)).map_err(message)
}

#[test]
fn features_are_read_as_people_save_them() {
    for text in [
        "cpu,disk\n1,2.5\n3,4\n",
        "\u{feff}cpu;disk\r\n1;2.5\r\n;\r\n\r\n3;4",
        "Our nodes, 2026\n\ncpu\tdisk\n1\t2.5\n3\t4\n",
        "Nodes,,\n\"cpu\",\"disk\",\n\"1\", 2.5 ,\n# a remark\n3,4e0,\n",
        "# cpu and disk\ncpu  disk\n1  2.5\n3  4\n",
        ",cpu,disk\n0,1,2.5\n1,3,4\n",
    ] {
        assert_eq!(
            features(text),
            Ok((vec!["cpu".into(), "disk".into()], vec![1.0, 2.5, 3.0, 4.0])),
            "{text:?}"
        );
    }
    assert_eq!(features("0,1\n5,6\n").unwrap().1, [5.0, 6.0]);
}

#[test]
fn a_faulty_file_of_features_gets_its_place_and_cause() {
    for (text, message) in [
        ("\n", "f.csv: is empty"),
        ("cpu,disk\n", "f.csv:1: is taken for the header, and no row of numbers follows"),
        ("1,2\n3,4\n", "f.csv:1: has no header line"),
        ("cpu,disk\n1,2\n3\n", "f.csv:3: has 1 fields where the header at f.csv:1 has 2"),
        ("cpu,disk\n1,2,3\n", "f.csv:2: has 3 fields where"),
        ("cpu,disk\n1,\n", "f.csv:2: disk is \"\", where a number is expected"),
        ("cpu,disk\n1,2\nNaN,2\n", "f.csv:3: cpu is \"NaN\""),
        ("cpu,disk\n1,2\n#DIV/0!,2\n", "f.csv:3: cpu is \"#DIV/0!\""),
        ("name,cpu\nn1,4\n", "f.csv:2: name is \"n1\""),
        ("cpu;disk\n1,5;2,5\n", "f.csv:2: cpu is \"1,5\", where a number with a decimal point"),
    ] {
        let fault = features(text).unwrap_err();
        assert!(fault.starts_with(message), "{fault:?} for {text:?}");
    }
}
