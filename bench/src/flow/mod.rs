//! `ohm bench flow`: the flow policy's solver on a DIMACS file.

mod dimacs;
mod layout;
mod warm;

use std::fmt;
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use ohm_schedulers::mincost::{Network, Work};
use serde::Serialize;

use self::dimacs::Problem;
use self::layout::Layout;
pub use self::warm::{Rounds, Warm};

#[derive(Clone, Debug, Serialize)]
pub struct Measured {
    pub cost: i128,
    /// From the parsed arcs to the optimum.
    pub solve_s: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warm: Option<Warm>,
    #[serde(skip)]
    pub doubts: Vec<String>,
}

impl fmt::Display for Measured {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the least cost is {}, found in {:.2} ms", self.cost, 1e3 * self.solve_s)?;
        let Some(Warm { rounds, tasks, replaced_per_round, median_s, worst_s, cost }) = self.warm else {
            return Ok(());
        };
        let (median, worst) = (1e3 * median_s, 1e3 * worst_s);
        writeln!(f, "\nwarm rounds: {rounds}, each replacing {replaced_per_round} of {tasks} tasks")?;
        write!(f, "median {median:.2} ms, worst {worst:.2} ms; the last costs {cost}, as a cold solve does")
    }
}

pub fn run(path: &Path, rounds: Option<Rounds>) -> Result<Measured> {
    let problem = Problem::read(path)?;
    let start = Instant::now();
    let mut network = Layout::new(&problem)?.build(|network, choices| _ = network.add_task(choices));
    solve(&mut network, &problem)?;
    let solve_s = start.elapsed().as_secs_f64();
    let cost = problem.forced_cost + network.total_cost();
    drop(network);
    let warm = rounds.map(|rounds| warm::measure(&problem, rounds)).transpose()?;
    Ok(Measured { cost, solve_s, warm, doubts: problem.doubts })
}

fn solve(network: &mut Network, problem: &Problem) -> Result<()> {
    let is_feasible = network.solve(&mut Work(u64::MAX)).is_ok();
    ensure!(
        is_feasible,
        "{} is infeasible: no flow meets its supplies within its arcs' bounds",
        problem.file
    );
    Ok(())
}
