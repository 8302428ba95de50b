//! Reads the configuration again.

use anyhow::Context;
use axum::Json;
use axum::extract::State;
use ohm_cellstate::{Invalid, Rejected};

use super::Shared;
use crate::api::{Action, Problem, Reloaded};
use crate::config::Config;
use crate::server::access::Caller;
use crate::server::recorder::Editor;

/// Read the configuration again
#[utoipa::path(
    post,
    path = "/v1/reload",
    tag = "server",
    responses((status = OK, body = Reloaded, description = "It is in force")),
)]
pub async fn reload(State(app): Shared, caller: Caller) -> Result<Json<Reloaded>, Problem> {
    let no_file =
        || Rejected::Conflict("the server was started without --config, so it has no file to read".into());
    let (file, recorder) = (app.config.file.clone().ok_or_else(no_file)?, app.recorder.clone());
    // On a thread of its own, which goes on to the end even if the caller hangs up.
    let apply = move || {
        let config = Config::load(Some(&file))?;
        app.schedulers.replace(&config.lineup).map_err(|error| match error.downcast::<Invalid>() {
            Ok(fault) => Problem::from(fault.within(file.display())),
            Err(error) => error.into(),
        })?;
        let subject = file.display().to_string();
        let finish = move |editor: &mut Editor<'_>| {
            editor.set_retention(config.history);
            caller.record(editor, Action::Reload, &subject);
        };
        app.recorder.tell(finish, |(), _| {});
        tracing::info!("reloaded {}", file.display());
        // Agents hold leases on the old terms.
        let warnings = (config.terms != app.config.terms)
            .then(|| "`lost_after` and `kill_grace` change only at the next start".into());
        let kubernetes = (app.desk.is_some() && config.kubernetes != app.config.kubernetes)
            .then(|| "`[kubernetes]` changes only at the next start".into());
        Ok::<_, Problem>(Reloaded { file, warnings: warnings.into_iter().chain(kubernetes).collect() })
    };
    let reloaded = tokio::task::spawn_blocking(apply).await.context("the reload failed")??;
    recorder.read(|_| Ok(Json(reloaded))).await
}
