//! A real job on real files.

use std::process::Command;

use serde_json::json;

use crate::cluster::*;

#[test]
#[ignore = "needs files under OHM_TEST_DATA"]
fn checksums_of_an_array_and_its_reduce_stage_equal_sha256sum_s() {
    let data = std::env::var("OHM_TEST_DATA").expect("OHM_TEST_DATA names the data directory");
    let (c, _agent) = Cluster::with_node("", "--cpu 2");
    let listing = c.finish(Command::new("find").args([&data, "-type", "f"])).stdout;
    let mut files: Vec<_> = listing.lines().collect();
    files.sort_unstable();
    let stages = json!([
        { "name": "sum", "each": files, "command": ["sh", "-c", "sha256sum \"$0\" > part.$OHM_TASK_INDEX", "{}"] },
        { "name": "join", "after": ["sum"], "command": ["sh", "-c", "cat part.* | LC_ALL=C sort -k 2"] },
    ]);
    c.write("sums.json", json!({ "stage": stages }).to_string());
    let expected = c.finish(Command::new("sha256sum").args(&files)).stdout;
    assert!(files.len() > 50 && expected.lines().count() == files.len());
    assert_eq!(c.ok("run sums.json"), expected);
    println!("{} files", files.len());
}
