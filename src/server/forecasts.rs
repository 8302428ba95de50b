//! Runs forecasts beside the live cell, within limits of size, time and number.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use ohm_cellstate::{Cell, Rejected, Target, Time};
use ohm_schedulers::{Outlook, forecast};
use tokio::sync::Semaphore;

use super::App;
use super::recorder::Durable;
use crate::api::{Forecast, Problem};

/// Acknowledgements wait while the cell is copied.
const MOST_JOBS_AND_TASKS: usize = 100_000;
const BUDGET: Duration = Duration::from_millis(500);
const WAIT_FOR_TURN: Duration = Duration::from_secs(2);

/// One at a time, so that they take at most one core and one copy of the cell.
pub struct Turn(Arc<Semaphore>);

impl Default for Turn {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(1)))
    }
}

/// `read` takes what it needs from the records, and `prepare` uses that on the copy and names the targets.
pub async fn run<T: Send + 'static>(
    app: &App,
    read: impl FnOnce(&Durable<'_>) -> Result<T, Problem> + Send + 'static,
    prepare: impl FnOnce(&mut Cell, T) -> Result<Vec<Target>, Problem> + Send + 'static,
) -> Result<Vec<Forecast>, Problem> {
    let turn = tokio::time::timeout(WAIT_FOR_TURN, app.forecasts.0.clone().acquire_owned()).await;
    let turn = turn.map_err(|_| Rejected::Full("the server is busy with other forecasts".into()))?;
    let copy = app.recorder.read(|durable| {
        let state = durable.state;
        if state.jobs().len() + state.attempts().take(MOST_JOBS_AND_TASKS + 1).count() > MOST_JOBS_AND_TASKS {
            let cause =
                format!("forecasts are for cells of up to {MOST_JOBS_AND_TASKS} jobs and running tasks");
            return Err(Rejected::Conflict(cause).into());
        }
        Ok((read(durable)?, state.clone(), durable.now))
    });
    let ((taken, state, now), lineup) = (copy.await?, app.schedulers.lineup());
    let compute = move || {
        let (_turn, mut cell) = (turn, Cell::fork(state, now));
        let (targets, now, until) = (prepare(&mut cell, taken)?, cell.now(), Instant::now() + BUDGET);
        let outlooks = forecast(cell, &lineup, &targets, || Instant::now() < until)?;
        Ok(outlooks.into_iter().map(|outlook| view(outlook, now)).collect())
    };
    tokio::task::spawn_blocking(compute).await.context("the forecast failed")?
}

fn view(outlook: Outlook, now: Time) -> Forecast {
    match outlook {
        Outlook::Starts(start) => Forecast::Starts {
            wait: (start.at - now).as_secs_f64(),
            position: start.position,
            nodes: start.nodes,
            guess: start.is_guess,
        },
        Outlook::After(time) => Forecast::Later { wait: (time - now).as_secs_f64() },
        Outlook::Never(cause) => Forecast::Never { cause },
        Outlook::UpTo(scheduler) => {
            Forecast::Unknown { cause: format!("scheduler {scheduler:?} is an outside process") }
        }
    }
}
