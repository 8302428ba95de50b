//! The whole system under faults, in virtual time and from a seed.
//!
//! The cell, the schedulers, speculation, the recorder, the database and the server's side of the protocol are the
//! real ones. The network and the machines are models, around the agent's own register and queue of next tasks.

mod client;
mod dice;
mod faults;
mod host;
mod machine;
mod wire;
mod witness;
mod work;
mod world;

use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use self::witness::Sights;
use self::world::World;

const QUICK_SEEDS: u64 = 100;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} is no number")))
}

/// `OHM_TEST_SEED` is the first seed, and `OHM_TEST_CASES` their number.
#[test]
fn every_job_finishes_whatever_fails() {
    let (first, cases) = (setting("OHM_TEST_SEED", 1), setting("OHM_TEST_CASES", QUICK_SEEDS));
    let (next, failed, seen) = (AtomicU64::new(first), Mutex::new(Vec::new()), Mutex::new(Sights::default()));
    let work = || {
        while let seed = next.fetch_add(1, Ordering::Relaxed)
            && seed < first + cases
        {
            match std::thread::Builder::new()
                .name(format!("seed {seed}"))
                .spawn(move || World::new(seed).run())
                .unwrap()
                .join()
            {
                Ok(sights) => seen.lock().add(&sights),
                Err(_) => failed.lock().push(seed),
            }
        }
    };
    std::thread::scope(|scope| {
        (0..std::thread::available_parallelism().unwrap().get()).for_each(|_| _ = scope.spawn(work))
    });
    let (seen, failed) = (seen.into_inner(), failed.into_inner());
    println!("{cases} seeds: {seen:?}");
    assert!(
        failed.is_empty(),
        "{} of {cases} seeds fail: {:?}",
        failed.len(),
        &failed[..failed.len().min(30)]
    );
    assert!(cases < QUICK_SEEDS || seen.missing().is_empty(), "this never happened: {:?}", seen.missing());
}

#[test]
fn a_seed_always_gives_the_same_run() {
    assert_eq!(World::new(7).run(), World::new(7).run());
}
