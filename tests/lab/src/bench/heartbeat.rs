//! What a heartbeat costs the API server, which reads a namespace's RoleBindings until one allows it.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::site::{Site, heartbeat};
use super::table::{Row, Table, count, percentile, time};

/// A few hosts from all over the namespace, each with its connection open.
const SENDERS: u32 = 20;
const ROUNDS: u32 = 25;

#[derive(Clone, Copy)]
pub struct Cost {
    hosts: u32,
    by_host: Duration,
    /// The same patch by an administrator, for whom no binding is read.
    by_admin: Duration,
}

impl Cost {
    fn scan(self) -> f64 {
        self.by_host.as_secs_f64() - self.by_admin.as_secs_f64()
    }
}

pub async fn measure(table: &mut Table, site: &Site, hosts: u32) -> Result<Cost> {
    let (mut by_host, mut by_admin) = (Vec::new(), Vec::new());
    for host in (0..SENDERS).map(|sender| sender * hosts / SENDERS) {
        let own = site.as_host(host).await?;
        heartbeat(&own, host).await?;
        for _ in 0..ROUNDS {
            for (client, times) in [(&own, &mut by_host), (&site.admin, &mut by_admin)] {
                let start = Instant::now();
                heartbeat(client, host).await?;
                times.push(start.elapsed());
            }
        }
    }
    let cost = Cost { hosts, by_host: percentile(&by_host, 50), by_admin: percentile(&by_admin, 50) };
    table.add(
        Row::new(format!("A heartbeat among {} RoleBindings, the median", count(hosts)), time(cost.by_host))
            .baseline(format!("{}: by an administrator", time(cost.by_admin))),
    );
    Ok(cost)
}

/// From a line through two measurements, the size of a namespace at which the scan costs as much as all the rest.
pub fn advise(table: &mut Table, few: Cost, many: Cost) {
    let per_binding = (many.scan() - few.scan()) / f64::from(many.hosts - few.hosts);
    let hosts = few.by_host.as_secs_f64() / per_binding;
    let measured = match hosts {
        _ if (0.0..=f64::from(many.hosts)).contains(&hosts) => count((hosts / 100.0).round() as u32 * 100),
        _ => format!("over {}", count(many.hosts)),
    };
    table.add(Row::new("Hosts in one namespace at which a heartbeat's cost has doubled", measured));
}
