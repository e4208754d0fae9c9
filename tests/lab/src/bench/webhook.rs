//! The admission webhook, asked at a fixed rate however it keeps up.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use kube::Client;
use serde_json::{Value, json};
use tokio::runtime::Builder;
use tokio::task::{JoinSet, spawn_blocking};

use super::site::{MANAGER, NAMESPACE, Site, host_name, send};
use super::table::{Row, Table, count, percentile, time};
use super::usage::Process;

const PATH: &str = "/validate-infrastructure-cluster-x-k8s-io-v1beta1-byohost";
const PER_SECOND: u32 = 1000;
const REQUESTS: u32 = 10 * PER_SECOND;
const CONNECTIONS: usize = 25;
const GOAL: Duration = Duration::from_millis(2);

struct Times {
    baseline: Vec<Duration>,
    reviews: Vec<Duration>,
    /// The manager's, for all the reviews.
    cpu: Duration,
}

pub async fn run(table: &mut Table) -> Result<()> {
    let site = Site::start().await?;
    let review = Arc::new(review_of_a_claim(&site).await?);
    let address = format!("https://{}", site.management.manager().webhook_address());
    let kubeconfig = site.management.kubeconfig_for("caller", None)?.replace(site.management.server(), &address);
    // On one thread, or the time that the caller's threads take to wake each other would count as the webhook's.
    let call = move || Builder::new_current_thread().enable_all().build()?.block_on(measure(&kubeconfig, review));
    let Times { baseline, reviews, cpu } = spawn_blocking(call).await??;

    let row = |name, percent, measured: String| {
        Row::new(format!("The webhook at {} requests a second, the {name}", count(PER_SECOND)), measured)
            .baseline(format!("{}: empty requests", time(percentile(&baseline, percent))))
    };
    let (median, slow) = (percentile(&reviews, 50), percentile(&reviews, 99));
    table.add(row("median", 50, format!("{}, {} of CPU", time(median), time(cpu / REQUESTS))));
    table.add(row("99th percentile", 99, time(slow)).goal(time(GOAL), slow <= GOAL));
    Ok(())
}

async fn measure(kubeconfig: &str, review: Arc<String>) -> Result<Times> {
    let client = byoh_lab::client(kubeconfig).await?;
    let ask = || ask(client.clone(), review.clone());
    // The API server has its connections open, too.
    try_join_all((0..CONNECTIONS).map(|_| ask())).await?;
    offer(PER_SECOND, ask).await?;
    let baseline = offer(REQUESTS, || ask_for_nothing(client.clone())).await?;
    let before = Process::manager()?.cpu()?;
    let reviews = offer(REQUESTS, ask).await?;
    Ok(Times { baseline, reviews, cpu: Process::manager()?.cpu()? - before })
}

/// The commonest request, with a host as it really was before and after.
async fn review_of_a_claim(site: &Site) -> Result<String> {
    let host = async || anyhow::Ok(site.get(&format!("byohosts/{}", host_name(0))).await?.parse::<Value>()?);
    site.add_hosts(0..1).await?;
    let free = host().await?;
    site.add_machines(0..1).await?;
    site.until_claimed(1).await?;
    let user = json!({"username": MANAGER, "groups": ["system:serviceaccounts", "system:authenticated"]});
    let request = json!({
        "uid": "bench", "operation": "UPDATE", "namespace": NAMESPACE, "name": host_name(0), "userInfo": user,
        "oldObject": free, "object": host().await?,
    });
    Ok(json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request}).to_string())
}

async fn ask(client: Client, review: Arc<String>) -> Result<()> {
    let answer = send(&client, "POST", PATH, "application/json", review.to_string()).await?;
    ensure!(answer.contains(r#""allowed":true"#), "the claim was refused: {answer}");
    Ok(())
}

async fn ask_for_nothing(client: Client) -> Result<()> {
    let answer = client.send(http::Request::get("/").body(Vec::new().into())?).await?;
    Ok(answer.into_body().collect_bytes().await.map(drop)?)
}

/// No request waits for another, so a slow answer hides no others.
async fn offer<F>(requests: u32, request: impl Fn() -> F) -> Result<Vec<Duration>>
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let (mut sent, mut turns) = (JoinSet::new(), tokio::time::interval(Duration::from_secs(1) / PER_SECOND));
    for _ in 0..requests {
        turns.tick().await;
        let (start, answer) = (Instant::now(), request());
        sent.spawn(async move { answer.await.map(|()| start.elapsed()) });
    }
    sent.join_all().await.into_iter().collect()
}
