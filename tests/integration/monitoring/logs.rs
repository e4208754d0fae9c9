//! JSON logs.

use anyhow::{Context, Result, ensure};
use byoh_lab::{Credentials, binary, eventually, scratch};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::process::Command;

use crate::support::text;

tests![the_reason_for_an_exit_is_json_too, an_answer_that_cannot_be_decoded_is_not_logged];

/// Each line is an object with the usual keys, one message has `expected` in it, and no secret shows.
pub fn check_json(log: &str, expected: &str, secrets: &[&str]) -> Result<()> {
    let mut found = false;
    for line in log.lines() {
        let entry: Value = serde_json::from_str(line).with_context(|| format!("not JSON: {line}"))?;
        ensure!(entry["ts"].is_number() && entry["level"].is_string() && entry["msg"].is_string(), "{line}");
        ensure!(!secrets.iter().any(|secret| line.contains(secret)), "one of {secrets:?} is in {line}");
        found |= text(&entry["msg"]).contains(expected);
    }
    ensure!(found, "no message has {expected:?}:\n{log}");
    Ok(())
}

fn manager() -> Result<Command> {
    let mut manager = Command::new(binary("byoh-controller-manager")?);
    manager.args(["--logging-format=json", "--kubeconfig=kubeconfig", "--webhook-cert-dir=.", "--webhook-port=0"]);
    manager.args(["--metrics-addr=0", "--health-probe-bind-address=0"]).env_clear().kill_on_drop(true);
    Ok(manager)
}

async fn the_reason_for_an_exit_is_json_too() -> Result<()> {
    let output = manager()?.current_dir(scratch("empty")?).env("RUST_LOG", "off").output().await?;
    assert_eq!(output.status.code(), Some(1));
    check_json(&String::from_utf8(output.stderr)?, "no usable management cluster", &[])
}

async fn an_answer_that_cannot_be_decoded_is_not_logged() -> Result<()> {
    let (listener, directory) = (TcpListener::bind("127.0.0.1:0").await?, scratch("manager")?);
    let kubeconfig = json!({
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": {"server": format!("http://{}", listener.local_addr()?)}}],
        "users": [{"name": "u", "user": {}}],
    });
    std::fs::write(directory.join("kubeconfig"), kubeconfig.to_string())?;
    let issued = rcgen::generate_simple_self_signed([])?;
    Credentials { certificate: issued.cert.pem(), key: issued.signing_key.serialize_pem() }.write(&directory)?;
    let cut_off = axum::Router::new().fallback(async || r#"{"data": {"value": "open-sesame"#);
    let server = tokio::spawn(axum::serve(listener, cut_off).into_future());

    let log = directory.join("log");
    let _manager =
        manager()?.current_dir(&directory).env("RUST_LOG", "trace").stderr(std::fs::File::create(&log)?).spawn()?;
    let whole_lines = async || {
        let log = std::fs::read_to_string(&log)?;
        let (lines, _) =
            log.rsplit_once('\n').filter(|(lines, _)| lines.contains("cannot reach")).context(log.clone())?;
        Ok(lines.to_owned())
    };
    let log = eventually("the manager complains", whole_lines).await?;
    server.abort();
    check_json(&log, "cannot reach the management cluster", &["open-sesame"])
}
