//! From the flags of `agent upgrade` to the URL and digests of the new agent.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};

use super::args::UpgradeArgs;
use crate::{
    api::{host::ByoHost, operation::UpgradeAgent},
    artifacts,
    ctl::failure::Exit,
};

pub async fn source(args: &UpgradeArgs, hosts: &[ByoHost]) -> Result<UpgradeAgent> {
    let version = args.version.as_ref().map(|it| format!("v{}", it.trim().trim_start_matches('v'))).unwrap_or_default();
    let mirror = args.mirror.as_deref().unwrap_or_default().trim().trim_end_matches('/');
    let url = args.url.clone().unwrap_or_else(|| format!("{mirror}/byoh-hostagent_{version}_linux_{{arch}}"));
    let architectures = hosts.iter().map(|host| host.status.report.hostinfo.architecture.as_str());
    let architectures: BTreeSet<_> = architectures.filter(|it| !it.is_empty()).collect();
    let mut sha256 = BTreeMap::new();
    for digest in &args.sha256 {
        match digest.trim().split_once('=') {
            Some((architecture, digest)) => sha256.extend([(architecture.into(), digest.into())]),
            None if architectures.len() > 1 => {
                let names = Vec::from_iter(architectures).join(" and ");
                return Err(Exit::Usage.because(format!("the hosts are {names}; give --sha256 ARCH=HEX for each")));
            }
            None => sha256.extend(architectures.iter().map(|it| ((*it).into(), digest.trim().into()))),
        }
    }
    if args.sha256.is_empty() {
        let place = args.checksums.clone().unwrap_or_else(|| format!("{mirror}/SHA256SUMS"));
        let bytes = match place.contains("://") {
            true => artifacts::download_text(&place).await.map_err(anyhow::Error::from),
            false => std::fs::read(&place).map_err(Into::into),
        };
        let bytes =
            bytes.with_context(|| format!("cannot read the digests in {place}; give --checksums or --sha256"))?;
        for architecture in architectures {
            let name = url.rsplit('/').next().unwrap_or_default().replace("{arch}", architecture);
            let digest = digest_in(&String::from_utf8_lossy(&bytes), &name);
            let missing = || format!("{place} has no line for {name}. It must be UTF-8 text, as `sha256sum` prints it");
            sha256.insert(architecture.into(), digest.with_context(missing)?);
        }
    }
    Ok(UpgradeAgent { url, sha256, version, trial_seconds: args.trial_timeout })
}

/// In the format of `sha256sum`, or of its `--tag`.
fn digest_in(checksums: &str, name: &str) -> Option<String> {
    checksums.split(['\n', '\r']).filter(|line| !line.trim_start().starts_with('#')).find_map(|line| {
        let words = || line.split(|c: char| c.is_whitespace() || "\u{feff}*()=".contains(c));
        words().find(|word| word.rsplit(['/', '\\']).next() == Some(name))?;
        words().find(|word| word.len() == 64 && word.bytes().all(|it| it.is_ascii_hexdigit())).map(str::to_lowercase)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checksums_are_read_as_people_save_them() {
        let (digest, other) = ("a".repeat(64), "b".repeat(64));
        for text in [
            format!("{other}  agent.deb\n{digest}  agent\n"),
            format!("\u{feff}{} *dist/agent\r\n", digest.to_uppercase()),
            format!("# {other}  agent\nSHA256 (agent) = {digest}"),
        ] {
            assert_eq!(digest_in(&text, "agent").as_ref(), Some(&digest), "{text}");
        }
        assert_eq!(digest_in(&format!("{digest}  old-agent\nabc  agent"), "agent"), None);
    }
}
