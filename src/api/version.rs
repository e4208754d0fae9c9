//! Kubernetes versions, and between which of them a node can be upgraded.

use std::{fmt, str::FromStr};

/// Before 1.32, `kubeadm upgrade node` cannot leave the add-ons to Cluster API.
const OLDEST_TARGET_MINOR: u32 = 32;

/// A version of Kubernetes 1, without its pre-release and build suffixes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct KubernetesVersion {
    pub minor: u32,
    patch: u32,
}

impl FromStr for KubernetesVersion {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let numbers = text.trim().trim_start_matches(['v', 'V']).split(['-', '+']).next()?.strip_prefix("1.")?;
            let (minor, patch) = numbers.split_once('.')?;
            Some(Self { minor: minor.parse::<u16>().ok()?.into(), patch: patch.parse().ok()? })
        };
        parse().ok_or_else(|| format!("{text:?} is not a Kubernetes version such as v1.34.3"))
    }
}

impl fmt::Display for KubernetesVersion {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "v1.{}.{}", self.minor, self.patch)
    }
}

/// Why a node cannot go from one version to the other in place.
pub fn check_upgrade(from: &str, to: &str) -> Result<(), String> {
    let (from, to): (KubernetesVersion, KubernetesVersion) = (from.parse()?, to.parse()?);
    if to < from {
        Err(format!("The node runs {from}, and {to} would be a downgrade. Set the version to {from} or later"))
    } else if to.minor > from.minor + 1 {
        Err(format!(
            "The node runs {from}, and kubeadm upgrades by one minor version at a time. Set the version to one of 1.{} first",
            from.minor + 1
        ))
    } else if to.minor < OLDEST_TARGET_MINOR {
        Err(format!(
            "Upgrades in place go to 1.{OLDEST_TARGET_MINOR} or later. For {to}, set upgradeStrategy to Replace"
        ))
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_goes_up_by_at_most_one_minor_version() {
        for (from, to, fault) in [
            ("v1.33.4", "v1.34.3", None),
            ("1.33.4", "v1.33.10+site", None),
            ("v1.34.3", "v1.34.3", None),
            ("v1.31.0", "v1.32.0-rc.1", None),
            ("v1.33.4", "v1.35.0", Some("one of 1.34 first")),
            ("v1.34.3", "v1.33.4", Some("downgrade")),
            ("v1.34.3", "v1.34.2", Some("downgrade")),
            ("v1.30.0", "v1.31.0", Some("1.32 or later")),
            ("v1.33.4", "1.34", Some("not a Kubernetes version")),
        ] {
            let found = check_upgrade(from, to).err();
            assert_eq!(found.is_some(), fault.is_some(), "{from} to {to}: {found:?}");
            assert!(found.unwrap_or_default().contains(fault.unwrap_or_default()), "{from} to {to}");
        }
    }
}
