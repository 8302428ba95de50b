//! `ohm import yarn`.

use serde_json::{Value, json};

use crate::cluster::*;

fn properties(lines: &str) -> String {
    let property = |line: &str| {
        let (name, value) = line.trim_start().split_once('=').unwrap();
        format!(
            "<property>\n<name>yarn.scheduler.capacity.{name}</name><value>{value}</value>\n</property>\n"
        )
    };
    format!(
        "<?xml version=\"1.0\"?>\n<configuration>\n{}</configuration>\n",
        lines.lines().map(property).collect::<String>()
    )
}

/// The configuration, as TOML and as `ohm check` sees its queues, and the remarks.
fn import(c: &Cluster, file: &str) -> (toml::Table, Value, String) {
    let ran = c.run(&format!("import yarn {file}"));
    assert_eq!(ran.status, 0, "{}", ran.stderr);
    c.write("imported.toml", &ran.stdout);
    (ran.stdout.parse().unwrap(), c.json("check imported.toml")["queues"].take(), ran.stderr)
}

fn leaves(queues: &Value, key: &str) -> String {
    let leaves = queues.as_array().unwrap().iter().filter(|queue| !queue["scheduler"].is_null());
    let shown = |figure: &Value| {
        figure.as_f64().map_or("-".into(), |figure| ((figure * 1e4).round() / 1e4).to_string())
    };
    Vec::from_iter(leaves.map(|queue| format!("{} {}", queue["name"].as_str().unwrap(), shown(&queue[key]))))
        .join(", ")
}

fn setting(config: &toml::Table, queue: &str, key: &str) -> Value {
    let queue =
        config["queue"].as_array().unwrap().iter().find(|own| own["name"].as_str() == Some(queue)).unwrap();
    json!(queue.get(key))
}

const TREE: &str = "root.queues=a, b,c
    root.a.queues=a1,a2
    root.a.capacity=30
    root.a.maximum-capacity=50
    root.a.a1.capacity=3w
    root.a.a1.maximum-capacity=80
    root.a.a2.capacity=7w
    root.b.capacity=30
    root.c.capacity=40";

#[test]
fn a_capacity_tree_keeps_its_shares_limits_lists_and_mappings() {
    let c = Cluster::empty();
    let more = "root.acl_submit_applications= \nroot.acl_administer_queue=yarn \nroot.b.acl_submit_applications=ann,R&amp;D ops\n\
        root.b.max-parallel-apps=3\nroot.b.minimum-user-limit-percent=25\nroot.c.user-limit-factor=-1\nroot.c.state=stopped\n\
        user.max-parallel-apps=7\nqueue-mappings=u:bob:a2,g:ops:root.b\nroot.b.maximum-allocation-mb=4096";
    let clean = properties(&format!("{TREE}\n{more}"));
    c.write("c.xml", &clean);
    let (config, queues, remarks) = import(&c, "c.xml");
    assert_eq!(leaves(&queues, "guarantee_percent"), "a.a1 9, a.a2 21, b 30, c 40");
    assert_eq!(leaves(&queues, "limit_percent"), "a.a1 40, a.a2 50, b 100, c 100");
    assert_eq!(
        ["a.a1", "a.a2", "b", "c"].map(|queue| setting(&config, queue, "max_jobs")),
        [900, 2100, 3000, 4000]
    );
    let keys =
        ["submit", "admin", "max_running_jobs", "min_user_share", "user_max_jobs", "user_limit_factor"];
    assert_eq!(
        json!(keys.map(|key| setting(&config, "b", key))),
        json!([["@ops", "R&D", "ann"], ["yarn"], 3, "25%", 750, 1])
    );
    assert_eq!(
        json!(["submit", "stopped", "user_limit_factor"].map(|key| setting(&config, "c", key))),
        json!([[], true, null])
    );
    assert_eq!(
        json!(config["mapping"]),
        json!([{ "user": "bob", "queue": "a.a2" }, { "user": "@ops", "queue": "b" }])
    );
    assert_eq!(json!(config["user"]), json!([{ "name": "*", "max_running_jobs": 7 }]));
    assert!(
        remarks.lines().count() == 1 && remarks.contains("line 57, root.b.maximum-allocation-mb"),
        "{remarks}"
    );

    let saved = format!(
        "\u{feff}\r\nCluster settings\r\n{}",
        clean.replace('\n', "\r\n\r\n").replace("capacity<", "Capacity<")
    );
    c.write("saved.xml", saved.replace("property>", "PROPERTY>"));
    assert_eq!(import(&c, "saved.xml").0, config);
}

#[test]
fn a_fair_tree_keeps_its_weights_and_percentages_of_the_cell() {
    let c = Cluster::empty();
    let file = "<allocations><queue name='p'><maxResources>50%</maxResources><weight>2.5</weight>\
        <queue name='a'><maxResources>20% cpu, 20% memory</maxResources><minResources>1024mb,0 vcores</minResources></queue>\
        <queue name='b'><schedulingPolicy>FIFO</schedulingPolicy><aclSubmitApps> etl</aclSubmitApps></queue></queue>\
        <queueMaxAppsDefault>4</queueMaxAppsDefault></allocations>";
    c.write("f.xml", file);
    let (config, queues, remarks) = import(&c, "f.xml");
    assert_eq!(leaves(&queues, "limit_percent"), "p.a 20, p.b 50");
    let settings = [
        ("p", "weight"),
        ("p.a", "guarantee"),
        ("p.a", "max_running_jobs"),
        ("p.b", "ordering"),
        ("p.b", "submit"),
    ];
    assert_eq!(
        json!(settings.map(|(queue, key)| setting(&config, queue, key))),
        json!([2.5, { "memory": "1Gi" }, 4, "fifo", ["*", "@etl"]])
    );
    assert!(remarks.contains("queue p.b: its submit list bound nobody"));
}

#[test]
fn what_cannot_be_converted_safely_is_refused_with_its_place() {
    let c = Cluster::empty();
    let with = |line: &str| properties(&format!("{TREE}\n{line}"));
    let queue = |inside: &str| format!("<allocations>\n<queue name='a'>{inside}</queue></allocations>");
    for (file, cause) in [
        (with("root.c.capacity=39"), "root.queues: the `capacity` of these queues adds up to 99, not 100"),
        (with("root.c.capacity=4w"), "mix percentages, weights and amounts"),
        (with("root.c.maximum-capacity=lots"), "line 30, root.c.maximum-capacity: \"lots\" is not a number"),
        (with("root.c.maximum-capacity=10"), "queue \"c\", guarantee: is above the limit"),
        (
            with("root.c.acl_submit_aplications=ann"),
            "line 30, root.c.acl_submit_aplications: is not understood",
        ),
        (with("root.c.acl_submit_applications=${admins}"), "has a variable"),
        (with("root.maximum-capacity=80"), "no `limit` on the root"),
        (
            with("root.c.state=RUNNING").replace("</configuration>", ""),
            "line 2, <configuration>: is never closed",
        ),
        (queue("<maxResource>1 mb, 1 vcores</maxResource>"), "line 2, <maxResource>: is not understood"),
        (queue("<maxResources>10% cpu, 20% memory</maxResources>"), "one percentage for all resources"),
        (queue("<xi:include href='more.xml'/>"), "other files are not read"),
        (queue(&"<queue name='a'>".repeat(100_000)), "over 64 elements deep"),
        ("<beans/>".into(), "expected <configuration> or <allocations>"),
        (String::new(), "there is no XML element"),
    ] {
        c.write("bad.xml", file);
        c.fails("import yarn bad.xml", 2, cause);
    }
}

#[test]
#[ignore = "needs files under OHM_TEST_DATA"]
fn real_configurations_convert_to_their_shares() {
    let (c, data) =
        (Cluster::empty(), std::env::var("OHM_TEST_DATA").expect("OHM_TEST_DATA names the data directory"));
    let real = |name: &str| import(&c, &format!("{data}/yarn/{name}.xml"));
    for (name, expected) in [
        ("absolute-gpu", "default -, dev -"),
        ("nested-acls", "Applications.Development 50, Applications.Quality 50, default 0"),
        ("chinese-comments", "default 40, hive 60"),
        ("crlf-duplicate-key", "default 10, highPriority 70, lowPriority 20"),
        ("stopped-queue", "bronze 0, default 10, gold 50, silver 40"),
        ("fair-ordering", "azkaban 40, default 10, zeppelin 50"),
        ("hdp-labels", "default 100"),
        (
            "converted-thirds",
            "default 20, users.alice 19.9998, users.bob 20.0004, users.charlie 19.9998, users2.dave 10, users2.eric 10",
        ),
    ] {
        assert_eq!(leaves(&real(&format!("capacity/{name}")).1, "guarantee_percent"), expected);
    }
    assert_eq!(
        setting(&real("capacity/absolute-gpu").0, "dev", "guarantee"),
        json!({ "cpu": 20, "gpu": 1, "memory": "100Gi" })
    );
    c.fails(&format!("import yarn {data}/yarn/capacity/labels-fragment.xml"), 2, "root.queues: is missing");
    for (name, weights, minimums) in [
        (
            "percent-drf",
            "default.dave 1, default.eric 1, users.alice 1, users.bob 1, users.charlie 1",
            [40_960, 12],
        ),
        (
            "user-limits",
            "ad 1, bdp_jdmp_bm 1, bdp_jdmp_recsys 1, bdp_jdmp_risk 1, dd_edw 1, search 1, spark 1",
            [3_035_136, 850],
        ),
        (
            "zero-max-default",
            "default 1, hive 1, other001 1, other002 1, other003 1, other004 1",
            [255_992, 76],
        ),
        ("legacy-pools", "1_LoadQueue 1, 2_QueryQueue 1, 3_MaintainQueue 1, default 1", [0, 36]),
        ("placement-rules", "default 10, hive 90", [0, 0]),
        ("same-leaf-names", "fair.one 1, fair.two 1, fifo.one 1, fifo.two 1, limited 1", [0, 0]),
    ] {
        let queues = real(&format!("fair/{name}")).1;
        let all = || queues.as_array().unwrap().iter().filter(|queue| !queue["scheduler"].is_null());
        let sum = |resource| all().filter_map(|queue| queue["guarantee"][resource].as_i64()).sum::<i64>();
        assert_eq!(
            (&*leaves(&queues, "weight"), [sum("memory") >> 20, sum("cpu") / 1000]),
            (weights, minimums)
        );
    }
}
