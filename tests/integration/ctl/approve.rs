//! `host approve`.

use anyhow::{Context, Result, ensure};
use byoh_lab::{StandInHost, eventually};

use super::{doctor::findings, ends, host_command};
use crate::support::{Member, SKIP, Site};

tests![a_new_key_is_shown_and_never_guessed];

/// Starts another host of the same name, and returns it with the fingerprint that its agent logs.
async fn namesake(site: &Site<'_>, name: &str) -> Result<(Member, String)> {
    let host = site.enroll(StandInHost::boot(name).await?, &[SKIP]).await?;
    let key = eventually("host list says that the key waits", async || {
        let (log, remarks) = (host.agent().log(), host_command(site, &["list"]).await?.stderr);
        let key = log.split(|c: char| !c.is_ascii_hexdigit()).find(|word| word.len() == 64).context(log.clone())?;
        ensure!(remarks.contains(&format!("{name} waits for approval of key {key}")), "{remarks}");
        Ok(key.to_owned())
    });
    let key = key.await?;
    Ok((host, key))
}

async fn a_new_key_is_shown_and_never_guessed() -> Result<()> {
    let site = Site::new("approve").await?;
    let first = site.host(&[SKIP]).await?;
    let name = &first.name;
    let approve = |args: &[&str]| host_command(&site, &["approve", name]).args(args);
    ends(approve(&["--yes"]).await?, 1, "no request of")?;

    let (_wrong, wrong_key) = namesake(&site, name).await?;
    site.two_heartbeats(name).await?;
    ends(approve(&["--yes"]).await?, 3, "has sent heartbeats with its present key")?;
    let asked = approve(&["--fingerprint", &wrong_key]).await?;
    for part in [&wrong_key, "Requester:   system:bootstrap:", "Replaces:", "will be locked out"] {
        assert!(asked.stderr.contains(part), "{asked:?}");
    }
    ends(asked, 3, "give --yes")?;
    let problems = findings(site.management, &["-n", &site.namespace, "--timeout=3m"], "problem").await?;
    assert_eq!(problems, [format!("Request of {}/{name}", site.namespace)]);

    let (_right, key) = namesake(&site, name).await?;
    ends(approve(&["--yes"]).await?, 3, "several keys")?;
    ends(approve(&["--yes", "--fingerprint", &"0".repeat(16)]).await?, 3, &key)?;
    assert_eq!(approve(&["--yes", "--fingerprint", &key[..16]]).ok().await?, format!("{name} approved\n"));
    site.until("ByoHost", name, "has the new key", |host| host["spec"]["identity"]["keyFingerprint"] == key).await?;
    let still_waiting = host_command(&site, &["describe", name]).await?.stderr;
    assert!(still_waiting.contains(&wrong_key) && !still_waiting.contains(&key), "{still_waiting}");
    Ok(())
}
