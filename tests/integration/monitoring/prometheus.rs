//! A real Prometheus that scrapes the lab, with our rules loaded.

use std::fs::{self, File};
use std::net::{SocketAddr, TcpListener};

use anyhow::{Context, Result, ensure};
use byoh_lab::{checkout, eventually, http_get, logs, scratch, unique};
use serde_json::{Value, json};
use tokio::process::{Child, Command};

use super::shipped::RULES;
use crate::support::text;

pub struct Prometheus {
    address: SocketAddr,
    _process: Child,
}

impl Prometheus {
    pub fn start(jobs: &[(&str, SocketAddr)]) -> Result<Self> {
        let (directory, address) = (scratch("prometheus")?, TcpListener::bind("127.0.0.1:0")?.local_addr()?);
        let jobs = jobs.iter().map(|(job, target)| json!({"job_name": job, "static_configs": [{"targets": [target]}]}));
        let config = json!({
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "rule_files": [checkout(RULES)],
            "scrape_configs": Vec::from_iter(jobs),
        });
        fs::write(directory.join("prometheus.yml"), config.to_string())?;
        let process = Command::new(checkout(".tools/prometheus/prometheus"))
            .args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"])
            .arg(format!("--web.listen-address={address}"))
            .current_dir(directory)
            .stderr(File::create(logs().join(unique("prometheus")).with_extension("log"))?)
            .kill_on_drop(true)
            .spawn();
        Ok(Self { address, _process: process.context("cannot start Prometheus; run `make tools`")? })
    }

    pub async fn ask(&self, path: &str) -> Result<Value> {
        let answer = http_get(self.address, &format!("/api/v1/{path}")).await?;
        Ok(serde_json::from_str::<Value>(&answer)?["data"].take())
    }

    /// Waits until the query's result has series, and `holds` for their values.
    pub async fn until(&self, query: &str, holds: impl Fn(&[f64]) -> bool) -> Result<()> {
        let path = format!("query?query={}", String::from_iter(form_urlencoded::byte_serialize(query.as_bytes())));
        eventually(query, async || {
            let result = &self.ask(&path).await?["result"];
            let values = result.as_array().into_iter().flatten().map(|series| text(&series["value"][1]).parse());
            let values: Vec<f64> = values.collect::<Result<_, _>>()?;
            ensure!(!values.is_empty() && holds(&values), "{result}");
            Ok(())
        })
        .await
    }

    /// Waits until each query gives one series with this value.
    pub async fn expect(&self, values: &[(&str, i64)]) -> Result<()> {
        for (query, value) in values {
            self.until(query, |values| values == [*value as f64]).await.with_context(|| format!("wanted {value}"))?;
        }
        Ok(())
    }
}
