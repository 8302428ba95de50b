//! No file, however wrong, makes a reader panic.

use ohm_bench::trace::features::Features;

use crate::formats::TRACES;
use crate::harness::*;
use crate::mangler::fuzz;

fn in_file(bytes: &[u8]) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    file
}

fn is_trace(files: &[(&str, &[u8])]) -> bool {
    load(files).is_ok_and(|trace| trace.jobs().take(100).all(|job| job.is_ok()))
}

#[test]
fn traces() {
    for (jobs, nodes, _) in TRACES {
        let files = 1 + usize::from(!nodes.is_empty());
        fuzz(&[jobs], 300, |jobs| is_trace(&[("jobs", jobs), ("nodes", nodes.as_bytes())][..files]));
        if !nodes.is_empty() {
            fuzz(&[nodes], 150, |nodes| is_trace(&[("jobs", jobs.as_bytes()), ("nodes", nodes)]));
        }
    }
}

#[test]
fn graphs() {
    let graph = "c two tasks\np min 5 6\nn 1 1\nn 2 1\nn 5 -2\na 1 3 0 1 4\na 1 4 0 1 2\na 2 3 0 1 1\na 2 4 0 1 7\na 3 5 0 1 0\na 4 5 1 2 -3\n";
    fuzz(&[graph], 1000, |bytes| ohm_bench::flow::run(in_file(bytes).path(), None).is_ok());
}

#[test]
fn rows_of_features() {
    let samples = ["cpu,disk\n1,2.5\n3,4\n0.5,4\n", "cpu;disk\n1;2.5\n3;4\n"];
    fuzz(&samples, 1000, |bytes| Features::load(in_file(bytes).path()).is_ok());
}
