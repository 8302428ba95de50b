//! The clusters that the nodes form by their hardware.

use axum::Json;
use axum::extract::State;
use ohm_schedulers::{NodeCluster, NodeClusters};

use super::Shared;
use crate::api::{ClusterView, Clusters, Problem, Scores};
use crate::server::recorder::Durable;

/// List the groups of nodes with like hardware
#[utoipa::path(
    get,
    path = "/v1/clusters",
    tag = "nodes",
    operation_id = "list_clusters",
    responses((status = OK, body = Clusters)),
)]
pub async fn clusters(State(app): Shared) -> Result<Json<Clusters>, Problem> {
    let members = |durable: &mut Durable<'_>| {
        let members = durable.state.room().nodes().filter(|(_, node)| node.status.is_member());
        Ok(Vec::from_iter(members.map(|(_, node)| node.spec.clone())))
    };
    let nodes = app.recorder.read(members).await?;
    // Not on the recorder's thread, where a large cell would hold up every reply.
    let view = tokio::task::spawn_blocking(move || {
        let NodeClusters { lambda, clusters } = NodeClusters::of(&nodes);
        let view = |cluster: NodeCluster| {
            let ([speed, disk_speed, net_speed], [cpu, disk, network, unknown]) =
                (cluster.speeds, cluster.scores);
            ClusterView {
                nodes: cluster.members.iter().map(|at| nodes[*at].name.clone()).collect(),
                capacity: (&cluster.capacity).into(),
                speed,
                disk_speed,
                net_speed,
                scores: Scores { cpu, disk, network, unknown },
            }
        };
        Clusters { lambda, clusters: clusters.into_iter().map(view).collect() }
    });
    Ok(Json(view.await.map_err(anyhow::Error::from)?))
}
