//! Tests of the real binary as the scheduler of a real etcd and kube-apiserver, on loopback.
//! They need those programs in `$OHM_TEST_KUBE/bin`; `.ci/run` installs them.

mod answers;
#[allow(dead_code, reason = "what concerns agents is of no use here")]
#[path = "../e2e/cluster.rs"]
mod binary;
#[allow(dead_code, reason = "the tests of the page itself use the rest")]
#[path = "../e2e/browser.rs"]
mod browser;
mod cluster;
mod dashboard;
mod deploy;
mod differential;
mod faults;
mod gangs;
mod manifests;
mod ohm;
mod page;
mod pods;
mod preemption;
mod queues;
mod scenes;
mod servers;
mod worlds;
