//! The workloads on which policies are compared.

use crate::study::{RUMEN, SHAPED, STRAGGLERS, TRACE, Workload, YAHOO};

const MIXED: &str = include_str!("../../scenarios/mixed.toml");
const W1: &str = include_str!("../../scenarios/w1.toml");
const NO_BACKUPS: &str = "trace.speculate=false";

pub(super) const BY_POLICY: [Workload; 12] = [
    Workload {
        name: "teams",
        text: "Generated: long training runs, quick queries with deadlines, and bulk transfers, on three kinds of node.",
        scenario: include_str!("../../scenarios/teams.toml"),
        ..SHAPED
    },
    Workload {
        name: "w1",
        text: "Generated: batch jobs and services, each with a scheduler that takes time to think.",
        scenario: W1,
        ..SHAPED
    },
    Workload {
        name: "w2",
        text: "Generated: W1 with eight times as many batch jobs, each an eighth as long.",
        scenario: include_str!("../../scenarios/w2.toml"),
        ..SHAPED
    },
    Workload {
        name: "mixed",
        text: "Yahoo's jobs, of three profiles and twenty users, with rough estimates and some deadlines, on three kinds of node.",
        scenario: MIXED,
        files: YAHOO,
        ..SHAPED
    },
    Workload {
        name: "locality",
        text: "Facebook's MapReduce jobs, whose input lies on three nodes in two racks.",
        scenario: include_str!("../../scenarios/locality.toml"),
        files: &["FB-2009_samples_24_times_1hr_0.tsv"],
        ..SHAPED
    },
    Workload {
        text: "Yahoo's jobs on nodes of which some are slow, with no backups.",
        settings: NO_BACKUPS,
        ..STRAGGLERS
    },
    Workload {
        text: "A Hadoop cluster's own jobs and hosts, some of them slow.",
        settings: NO_BACKUPS,
        ..RUMEN
    },
    Workload {
        name: "kth",
        text: "Eleven months of gangs on KTH's IBM SP2.",
        files: &["KTH-SP2.swf.gz"],
        ..TRACE
    },
    Workload {
        name: "nasa",
        text: "Three months of gangs on NASA's iPSC/860.",
        files: &["NASA-iPSC-1993-3.1-cln.swf.gz"],
        ..TRACE
    },
    Workload {
        name: "google",
        text: "The start of Google's trace of 2011, on its own machines.",
        files: &["task_events"],
        ..TRACE
    },
    Workload {
        name: "openb",
        text: "Alibaba's GPU pods, on their own nodes.",
        files: &["openb_pod_list_default.csv", "openb_node_list_gpu_node.csv"],
        ..TRACE
    },
    Workload {
        name: "alibaba",
        text: "Alibaba's batch tasks of 2017, on 1,313 nodes.",
        settings: "node.count=1313 node.cpu=64 node.memory=256Gi",
        files: &["batch_task.csv.gz"],
        ..TRACE
    },
];

pub(super) const BY_ARCHITECTURE: [Workload; 3] = [
    Workload {
        name: "partitions-w1",
        text: "W1, whose batch jobs and services share the cell, or have 72% and 28% of the nodes, in proportion to their loads.",
        scenario: W1,
        settings: "scheduler.batch.partition=72 scheduler.service.partition=28",
        ..SHAPED
    },
    Workload {
        name: "partitions-w1-busy",
        text: "The same with jobs arriving a fifth faster.",
        scenario: W1,
        settings: "scheduler.batch.partition=72 scheduler.service.partition=28 load=1.2",
        ..SHAPED
    },
    Workload {
        name: "partitions-mixed",
        text: "Mixed, dealt to four teams with a `fair` scheduler each, who share the cell or have a quarter of it each.",
        scenario: concat!(
            "scheduler = [{ name = 'a', policy = 'fair', queues = ['a'] }, { name = 'b', policy = 'fair', queues = ['b'] }, ",
            "{ name = 'c', policy = 'fair', queues = ['c'] }, { name = 'd', policy = 'fair', queues = ['d'] }]\n",
            include_str!("../../scenarios/mixed.toml")
        ),
        settings: "trace.queues=['a','b','c','d']",
        files: YAHOO,
        ..SHAPED
    },
];
