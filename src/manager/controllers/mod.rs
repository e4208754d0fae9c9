//! The controllers, one module per kind, and what they share.

mod bootstrap_kubeconfig;
pub mod claim;
mod cluster;
mod context;
pub mod credentials;
mod csr;
mod disruption;
mod endpoint;
mod events;
mod fleet_metrics;
mod host;
mod installer_config;
mod live_api_server;
pub mod machine;
pub mod maintenance;
mod metrics;
mod moved;
mod plan;
mod spares;
mod template;
pub mod upgrade;
pub mod views;

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

pub use self::{
    context::{Context, Settings},
    metrics::Metrics,
};
use super::runtime::{ObjectKey, QueueMetrics};

/// Runs every controller, each with its number of workers, until shutdown.
pub async fn run(ctx: &Arc<Context>, metrics: &QueueMetrics, shutdown: &CancellationToken) {
    let queues = &ctx.queues;
    let has_role_binding = |key: &ObjectKey| ctx.role_bindings.get(key).is_some();
    tokio::join!(
        queues.machines.run(16, |key| machine::reconcile(ctx.clone(), key), metrics, shutdown),
        // They mostly wait: before it stores a Role or a RoleBinding, a busy API server takes a tenth of a second to
        // bring its own caches up to date.
        queues.hosts.run(32, |key| host::reconcile(ctx.clone(), key), metrics, shutdown),
        queues.clusters.run(2, |key| cluster::reconcile(ctx.clone(), key), metrics, shutdown),
        queues.templates.run(1, |key| template::reconcile(ctx.clone(), key), metrics, shutdown),
        queues.bootstrap_kubeconfigs.run(2, |key| bootstrap_kubeconfig::reconcile(ctx.clone(), key), metrics, shutdown),
        queues.installer_configs.run(8, |key| installer_config::reconcile(ctx.clone(), key), metrics, shutdown),
        queues.upgrades.run(8, |key| upgrade::reconcile(ctx.clone(), key), metrics, shutdown),
        queues.maintenances.run(4, |key| maintenance::reconcile(ctx.clone(), key), metrics, shutdown),
        queues.spares.run(1, |key| spares::reconcile(ctx.clone(), key), metrics, shutdown),
        queues.csrs.run(8, |key| csr::reconcile(ctx.clone(), key), metrics, shutdown),
        queues.host_accounts.run(2, |key| credentials::host_account::reconcile(ctx.clone(), key), metrics, shutdown),
        shutdown.run_until_cancelled(ctx.legacy.revoke_cluster_roles(has_role_binding)),
    );
}
