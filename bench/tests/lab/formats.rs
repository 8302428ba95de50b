//! Each trace format, on a few records that were made up for the purpose.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use itertools::Itertools;
use ohm_bench::trace::Trace;

use crate::harness::*;

const SWF: &str = "; Computer: made up\n; MaxProcs: 4
 1  100 5  60  2 -1 -1  3 100 -1 1 7 1 -1 -1 -1 -1 -1
 3  130 0  -1  1 -1 -1  1 100 -1 5 7 1 -1 -1 -1 -1 -1
 2  110 0  30  4 1.5 -1 -1  20 -1 1 8 1 -1 -1 -1 -1 -1
";
const EAGLE: &str = "7.5 2 15  10  20\n9.5 1 4.25 4.25\n";
const SWIM: &str = "job0\t49\t49\t268435457\t0\t5\njob1\t101\t52\t0\t1073741825\t0\n";
const ALIBABA: &str = "create_timestamp,modify_timestamp,job_id,task_id,instance_num,status,plan_cpu,plan_mem
20,50,3,4,2,Terminated,50,0.25
6,6,4,7,393,Waiting,,
10,15,3,5,1,Terminated,100,0.5
";
const PODS: &str = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,qos,pod_phase,creation_time,deletion_time,scheduled_time
p0,1000,16,1,460,T4|A10,LS,Running,5,100,10
p1,2000,32,0,0,,BE,Pending,6,50,
p2,2000,32,2,1000,,LS,Running,7,50,7
";
const NODES: &str = "sn,cpu_milli,memory_mib,gpu,model\nv,8000,64,2,V100\nt,8000,64,1,T4\nc,8000,64,0,\n";
const GOOGLE_TASKS: &str = "0,,11,0,,0,dXNlcg==,3,9,0.125,0.25,0.0004,1
0,,11,0,5,1,dXNlcg==,3,9,0.125,0.25,0.0004,1
610000000,,12,0,,0,b3RoZXI=,0,2,6.25e-02,0.125,0,0
610000007,,12,1,,0,b3RoZXI=,0,2,6.25e-02,0.125,0,0
610000009,,12,2,,0,b3RoZXI=,0,2,6.25e-02,0.125,0,0
611000000,2,13,0,,0,b3RoZXI=,0,2,,,,
612000000,,12,0,5,1,b3RoZXI=,0,2,6.25e-02,0.125,0,0
612000000,,12,1,6,1,b3RoZXI=,0,2,6.25e-02,0.125,0,0
620000000,,12,0,5,2,b3RoZXI=,0,2,6.25e-02,0.125,0,0
620000000,,12,0,,0,b3RoZXI=,0,2,6.25e-02,0.125,0,0
621000000,,12,0,6,1,b3RoZXI=,0,2,6.25e-02,0.125,0,0
642000000,,12,1,6,4,b3RoZXI=,0,2,6.25e-02,0.125,0,0
650000000,,12,0,6,4,b3RoZXI=,0,2,6.25e-02,0.125,0,0
";
const GOOGLE_MACHINES: &str = "0,5,0,cA==,0.125,0.25\n615000000,6,0,cA==,0.5,0.5\n616000000,7,0,cA==,,\n900000000,5,1,cA==,0.125,0.25\n";
const RUMEN: &str = r#"{"jobID": "job_1", "user": "u", "queue": "root.etl", "priority": "HIGH", "submitTime": 1240335962000,
"mapTasks": [
{"attempts": [{"result": "FAILED", "startTime": 1, "finishTime": 2}, {"result": "SUCCESS", "startTime": 5000, "finishTime": 8000}]},
{"attempts": []}],
"reduceTasks": [{"attempts": [{"result": "SUCCESS", "startTime": 9000, "finishTime": 9500}]}]}
{"jobID": "job_2", "submitTime": -1, "mapTasks": [], "reduceTasks": []}
"#;
const TOPOLOGY: &str = r#"{"name": "<root>", "children": [{"name": "r\\.1", "children": [{"name": "h\\.a", "children": null}]}]}"#;
const SLS: &str = r#"{"num.nodes": 2, "num.racks": 2}
{"job.start.ms": 1000, "job.id": "j", "job.queue.name": "q", "job.count": 2, "job.tasks": [
{"container.start.ms": 2000, "container.end.ms": 4000, "container.type": "reduce"},
{"count": 2, "container.duration.ms": 5000, "container.vcores": 2}]}
"#;
const HISTORY: &str = r#"{"ohm_trace": {"version": 1}}
{"scheduler": {"name": "fair", "think_job": "500000us", "think_task": "0us"}}
{"node": {"name": "box", "cpu": "4000m", "speed": "2000m"}}
{"job": {"id": 4, "keys": {"name": "a", "at": "7s", "after": [2], "stage": [{"name": "main", "durations": ["10s"]}]}}}
{"job": {"id": 5, "keys": {"name": "b", "at": "8s", "after": [4], "stage": [{"name": "main", "durations": ["2s"]}]}}}
{"end": {"tasks_that_never_ran": 3}}
"#;

/// A trace's file of jobs, the file of its nodes or else settings for some, and the separator of its fields.
pub const TRACES: [(&str, &str, &str); 9] = [
    (SWF, "", " "),
    (EAGLE, "", " "),
    (SWIM, "", "\t"),
    (ALIBABA, "", ","),
    (PODS, NODES, ","),
    (GOOGLE_TASKS, GOOGLE_MACHINES, ","),
    (RUMEN, TOPOLOGY, ""),
    (SLS, "", ""),
    (HISTORY, "", ""),
];

fn load_with(jobs: &[u8], nodes: &[u8]) -> Result<Trace, String> {
    load(&[("jobs", jobs), ("nodes", nodes)][..if nodes.is_empty() { 1 } else { 2 }])
}

/// The attempts, then the reasons for skipping.
fn replay(trace: &Trace, settings: &str) -> Vec<String> {
    let nodes = if trace.contents.nodes.is_empty() { "node = [{ cpu = 64, memory = '1Ti' }]" } else { "" };
    let (result, attempts) = follow(nodes, settings, Some(trace));
    let attempts = attempts.iter().map(|row| {
        format!(
            "{} {} {} {}m {}Mi {}: {}-{}",
            row.job,
            row.stage,
            row.queue,
            row.cpu,
            row.memory >> 20,
            row.submit,
            row.start,
            row.end.unwrap()
        )
    });
    let counted = attempts.dedup_with_count().map(|(count, attempt)| format!("{count} x {attempt}"));
    counted
        .chain(result.skipped.iter().map(|remark| format!("{} skipped: {}", remark.records, remark.reason)))
        .collect()
}

fn replayed(jobs: &str, nodes: &str) -> Vec<String> {
    replay(&load_with(jobs.as_bytes(), nodes.as_bytes()).unwrap(), "")
}

#[test]
fn swf_jobs_are_gangs_of_the_requested_width() {
    let expected = [
        "3 x 1 main default 1000m 0Mi 0: 0-60",
        "4 x 2 main default 1000m 0Mi 10: 60-90",
        "1 skipped: the run time is unknown",
    ];
    assert_eq!(replayed(SWF, ""), expected);
    let contents = load(&[("a", SWF.as_bytes())]).unwrap().contents;
    assert!(
        contents.skipped.list()[0].first.ends_with("a:4")
            && contents.adjusted.list()[0].first.ends_with("a:5")
    );
}

#[test]
fn eagle_tasks_have_their_own_durations() {
    let expected = [
        "1 x 1 main default 1000m 0Mi 0: 0-10",
        "1 x 1 main default 1000m 0Mi 0: 0-20",
        "1 x 2 main default 1000m 0Mi 2: 2-6.25",
    ];
    assert_eq!(replayed(EAGLE, ""), expected);
}

#[test]
fn swim_bytes_become_maps_and_reduces() {
    let expected = [
        "3 x job0 map default 1000m 0Mi 0: 0-20",
        "1 x job1 map default 1000m 0Mi 52: 52-72",
        "2 x job1 reduce default 1000m 0Mi 52: 72-132",
    ];
    assert_eq!(replayed(SWIM, ""), expected);

    // The one map ran on one of two one-CPU nodes in two racks, so the other's reduce fetches 512 MiB at 25 MB/s.
    let trace = load(&[("a", SWIM.lines().last().unwrap().as_bytes())]).unwrap();
    let (_, attempts) = follow("node = [{ count = 2, cpu = 1, racks = 2 }]", "", Some(&trace));
    assert_eq!(
        Vec::from_iter(attempts.iter().map(|attempt| attempt.end.unwrap().round())),
        [20.0, 80.0, 101.0]
    );
}

#[test]
fn alibaba_rows_are_replayed_in_time_order() {
    let skipped = "1 skipped: its status is Waiting, so its duration is unknown";
    assert_eq!(
        replayed(ALIBABA, ""),
        [
            "1 x 3.5 main default 1000m 131072Mi 0: 0-5",
            "2 x 3.4 main default 500m 65536Mi 10: 10-40",
            skipped
        ]
    );
    assert_eq!(replayed(ALIBABA.split_once('\n').unwrap().1, ""), replayed(ALIBABA, ""));
}

#[test]
fn openb_pods_go_to_gpus_of_their_model() {
    let skipped = "1 skipped: the pod was never scheduled, so its duration is unknown";
    assert_eq!(
        replayed(PODS, NODES),
        ["1 x p0 main default 1000m 16Mi 0: 0-90", "1 x p2 main default 2000m 32Mi 2: 2-45", skipped]
    );
    let (_, attempts) = follow("", "", Some(&load_with(PODS.as_bytes(), NODES.as_bytes()).unwrap()));
    assert_eq!((&*attempts[0].node, &*attempts[1].node), ("t", "v"));
}

#[test]
fn every_run_of_a_google_task_is_replayed_on_machines_that_come_and_go() {
    let expected = [
        "1 x 11 s0 service 8000m 65536Mi 0: 0-50",
        "1 x 12 s0 batch 4000m 32768Mi 10: 15-23",
        "1 x 12 s0 batch 4000m 32768Mi 10: 15-45",
        "1 x 12 s0 batch 4000m 32768Mi 20: 20-49",
        "1 skipped: the event's request is empty",
        "1 skipped: the machine's capacity is empty",
        "1 skipped: the task was never scheduled, so its duration is unknown",
    ];
    assert_eq!(replayed(GOOGLE_TASKS, GOOGLE_MACHINES), expected);

    let dir = tempfile::tempdir().unwrap();
    let (first, second) = GOOGLE_TASKS.split_at(GOOGLE_TASKS.find("620").unwrap());
    for (file, text) in [
        ("task_events/part-0.csv", first),
        ("task_events/part-1.csv", second),
        ("machine_events/part-0.csv", GOOGLE_MACHINES),
    ] {
        std::fs::create_dir_all(dir.path().join(file).parent().unwrap()).unwrap();
        std::fs::write(dir.path().join(file), text).unwrap();
    }
    assert_eq!(replay(&Trace::load(&[dir.path().into()], None).unwrap(), ""), expected);
}

#[test]
fn hadoop_reduces_come_after_maps() {
    let expected = [
        "1 x job_1 map etl 1000m 0Mi 0: 0-3",
        "1 x job_1 reduce etl 1000m 0Mi 0: 3-3.5",
        "1 skipped: the task never succeeded, so its duration is unknown",
        "1 skipped: the job's submit time is unknown",
    ];
    assert_eq!(replayed(RUMEN, TOPOLOGY), expected);
    let node = &load_with(RUMEN.as_bytes(), TOPOLOGY.as_bytes()).unwrap().contents.nodes[0];
    assert_eq!((&*node.name, node.rack.as_deref()), ("h.a", Some("r.1")));
    assert_eq!(replayed(SLS, ""), ["4 x j map q 2000m 0Mi 0: 0-5", "2 x j reduce q 1000m 0Mi 0: 5-7"]);
}

#[test]
fn an_export_brings_its_think_times_unless_the_scenario_has_its_own() {
    let skipped = "3 skipped: the task never ran, so its duration is unknown";
    assert_eq!(
        replayed(HISTORY, ""),
        ["1 x a main default 1000m 0Mi 0: 0.5-5.5", "1 x b main default 1000m 0Mi 1: 6-7", skipped]
    );
    let own = "scheduler.name=fair scheduler.policy=fair scheduler.queues=['default'] scheduler.think_job=0";
    assert_eq!(
        replay(&load(&[("a", HISTORY.as_bytes())]).unwrap(), own)[1],
        "1 x b main default 1000m 0Mi 1: 5-6"
    );
}

#[test]
fn a_scenario_shapes_a_trace() {
    let trace = load(&[("a", EAGLE.as_bytes())]).unwrap();
    let settings =
        "load=2 trace.queues=['x','y'] trace.skew={share=1,factor=2} trace.deadline={every=2,factor=0.5}";
    assert_eq!(
        replay(&trace, settings)[1..],
        ["1 x 1 main x 1000m 0Mi 0: 0-40", "1 x 2 main y 1000m 0Mi 1: 1-9.5"]
    );
    let (result, _) = follow("node = [{ cpu = 9 }]", settings, Some(&trace));
    assert_eq!((result.deadlines, result.deadlines_missed), (1, 1));

    let two_queues = "node.cpu=9 scheduler.name=s scheduler.policy=fifo scheduler.queues=['x','y']";
    assert!(plan("", two_queues, Some(&trace)).err().unwrap().contains("`queues` in [trace]"));
    let (result, _) =
        follow("", &two_queues.replace(",'y'", ""), Some(&load(&[("a", SLS.as_bytes())]).unwrap()));
    assert_eq!((&*result.queues[0].name, result.adjusted[0].records), ("x", 2));
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn a_file_as_people_save_it_gives_the_same_result() {
    for (jobs, nodes, separator) in TRACES {
        let per_line = |text: &str, edit: &dyn Fn(&str) -> String| {
            text.lines().map(|line| edit(line) + "\n").collect::<String>().into_bytes()
        };
        let has_header = |text: &str| text.starts_with(['n', 'c', 's']);
        type Variant<'a> = (&'a str, &'a dyn Fn(&str) -> Vec<u8>);
        let for_all: [Variant<'_>; 7] = [
            ("CRLF", &|text| text.replace('\n', "\r\n").into()),
            ("byte order mark", &|text| format!("\u{feff}{text}").into()),
            ("UTF-16", &|text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()),
            ("blank lines", &|text| format!("\n{}", text.replace('\n', "\n \n\n")).into()),
            ("no final newline", &|text| text.trim_end().into()),
            ("gzip", &|text| gzip(text.as_bytes())),
            ("gzip in two members", &|text| text.as_bytes().chunks(40).flat_map(gzip).collect()),
        ];
        let for_tables: [Variant<'_>; 7] = [
            ("trailing separators", &|text| per_line(text, &|line| format!("{line}{separator}{separator}"))),
            ("empty rows", &|text| per_line(text, &|line| format!("{line}\n{}", separator.repeat(5)))),
            ("title", &|text| format!("Our cluster in May\n{text}").into()),
            ("semicolons", &|text| text.replace(',', ";").into()),
            ("quotes", &|text| {
                per_line(text, &|line| {
                    if separator == "," { format!("\"{}\"", line.replace(',', "\",\"")) } else { line.into() }
                })
            }),
            ("capitals", &|text| {
                text.split_once('\n')
                    .filter(|_| has_header(text))
                    .map_or(text.into(), |(header, rest)| header.to_uppercase() + "\n" + rest)
                    .into()
            }),
            ("reordered columns", &|text| {
                per_line(text, &|line| {
                    if has_header(text) { line.rsplit(',').join(",") } else { line.into() }
                })
            }),
        ];
        for (name, variant) in for_all.iter().chain(for_tables.iter().filter(|_| !separator.is_empty())) {
            let other_nodes = if nodes.is_empty() { Vec::new() } else { variant(nodes) };
            let trace = load_with(&variant(jobs), &other_nodes)
                .unwrap_or_else(|fault| panic!("{name}: {fault}\n{jobs}"));
            assert_eq!(replay(&trace, ""), replayed(jobs, nodes), "{name}");
        }
    }
}

#[test]
fn what_may_be_damage_is_pointed_out() {
    let contents =
        load(&[("a", format!("Jobs\n{SWIM}Total\t150\t101\t1\t1\t5").as_bytes())]).unwrap().contents;
    assert!(
        contents.doubts[0].ends_with("a:1 is taken for a title")
            && contents.doubts[1].contains("a:4 has no line ending")
    );
    assert_eq!((contents.jobs, contents.skipped.total()), (2, 1));
}

#[test]
fn a_truncated_or_wrong_file_names_its_line() {
    let cut = |text: &str, bytes: usize| text[..text.len() - bytes].to_string();
    for (text, message) in [
        (cut(SWF, 20), "a:5: has 11 fields where 18 are expected"),
        (SWF.replace("  30 ", "  3O "), "a:5: run time is \"3O\", where a number is expected"),
        (cut(EAGLE, 6), "a:2: has 3 fields where 4 are expected"),
        (format!("{EAGLE}\n9 3 1 1 1"), "a:4: lists 2 durations for 3 tasks"),
        (cut(SWIM, 8), "a:2: has 5 fields where 6 are expected"),
        (SWIM.replace("\t0\n", "\t0\t7\n"), "a:2: has 7 fields where 6 are expected"),
        (ALIBABA.replace(',', ";").replace("0.5", "0,5"), "a:4: plan_mem is \"0,5\""),
        (cut(PODS, 9), "a:4: has 8 fields where 11 are expected"),
        (PODS.replace("deletion_time", "gone"), "a:1: the header has no column `deletion_time`"),
        (PODS.replace("2,1000", "3,500"), "a:4, gpu: 1.5 is neither"),
        (cut(GOOGLE_TASKS, 9), "a:13: has 11 fields where 13 are expected"),
        (GOOGLE_TASKS.replace("650000000", "601000000"), "a:13: is earlier than the event before it"),
        (cut(RUMEN, 90), "a:5: the file ends in the middle of a record"),
        (RUMEN.replace("9500", "\"late\""), "a:5: invalid type: string \"late\""),
        (HISTORY.lines().take(5).join("\n"), "a:5: the export is cut short"),
        (HISTORY.replace("\"version\": 1", "\"version\": 9"), "a:1: is of version 9"),
        ("Dear reader,\n\nthis is no trace.".into(), "a:1: is in no format that ohm knows"),
        (format!("job\t4x\t?\tx\t1\t2\n{SWIM}"), "a:1: is in no format"),
        (GOOGLE_TASKS.replace("650000000", "9223372036854775806"), "a:13: time is"),
        (format!("{PODS}p3,1,1,0,0,,LS,Running,1234,2000,12"), "a:5: scheduled_time is \"12\""),
        (EAGLE.replace('\n', "\r"), "a:1: has lines that end in CR alone"),
        (String::new(), "a: is empty"),
        (NODES.into(), "a: has no job to replay"),
    ] {
        let fault = load(&[("a", text.as_bytes())]).err().unwrap();
        assert!(fault.starts_with(message), "{fault:?} is not {message:?}");
    }
    let long: String = (0..30_000).map(|job| format!("{job} 1 {0} {0}\n", job * 7919 % 1000)).collect();
    let packed = gzip(long.as_bytes());
    let fault = load(&[("a", &packed[..packed.len() / 2])]).err().unwrap();
    let (line, cause) = fault["a:".len()..].split_once(':').unwrap();
    assert!(
        (10_000..20_000).contains(&line.parse::<u32>().unwrap()) && cause.contains("cut short"),
        "{fault}"
    );
}
