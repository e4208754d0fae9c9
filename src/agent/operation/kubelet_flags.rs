//! Edits `kubeadm-flags.env`, where kubeadm has put the node's `kubeletExtraArgs` among its own flags.

use crate::api::operation::UpgradeNode;

const VARIABLE: &str = "KUBELET_KUBEADM_ARGS=";

/// The file's text with the flags changed. Safe to repeat.
pub fn edit(
    text: &str,
    UpgradeNode { kubelet_args, removed_kubelet_args, .. }: &UpgradeNode,
) -> Result<String, String> {
    if kubelet_args.is_empty() && removed_kubelet_args.is_empty() {
        return Ok(text.into());
    }
    if let Some(arg) = kubelet_args.iter().find(|arg| !arg.is_plain()) {
        return Err(format!("the kubelet's flag {:?} has a space, a quote or a $ in it", arg.name));
    }
    let line =
        text.lines().rfind(|line| line.starts_with(VARIABLE)).ok_or(format!("kubeadm-flags.env lacks {VARIABLE}"))?;
    let changed = || kubelet_args.iter().map(|arg| &arg.name).chain(removed_kubelet_args);
    let (mut flags, mut is_kept) = (Vec::new(), true);
    for word in line[VARIABLE.len()..].trim().trim_matches(['"', '\'']).split_whitespace() {
        // Any other word is the value of the flag before it.
        if let Some(flag) = word.strip_prefix("--") {
            is_kept = !changed().any(|name| flag.split('=').next() == Some(name));
        }
        flags.extend(is_kept.then(|| word.to_owned()));
    }
    flags.extend(kubelet_args.iter().map(|arg| format!("--{}={}", arg.name, arg.value)));
    let (before, after) = text.rsplit_once(line).unwrap_or_default();
    Ok(format!("{before}{VARIABLE}\"{}\"{after}", flags.join(" ")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::operation::Arg;

    fn change(set: &[(&str, &str)], removed: &[&str]) -> UpgradeNode {
        UpgradeNode {
            kubelet_args: set
                .iter()
                .map(|(name, value)| Arg { name: (*name).into(), value: (*value).into() })
                .collect(),
            removed_kubelet_args: removed.iter().map(ToString::to_string).collect(),
            ..UpgradeNode::default()
        }
    }

    #[test]
    fn only_the_named_flags_change() {
        for (before, set, removed, after) in [
            ("\"\"", &[("max-pods", "50")][..], &[][..], "\"--max-pods=50\""),
            ("\"--v=2 --max-pods=9 --vmodule=a\"", &[("v", "4")], &["max-pods"], "\"--vmodule=a --v=4\""),
            ("'--max-pods 9 --a=b' ", &[], &["max-pods"], "\"--a=b\""),
            ("\"--a=1\"", &[("a", "x<5%"), ("a", "")], &[], "\"--a=x<5% --a=\""),
        ] {
            for end in ["\n", "\r\n", ""] {
                let file = |flags| format!("# Ours.\n{VARIABLE}{flags}{end}");
                assert_eq!(edit(&file(before), &change(set, removed)), Ok(file(after)));
                assert_eq!(edit(&file(after), &change(set, removed)), Ok(file(after)));
            }
        }
    }

    #[test]
    fn a_value_cannot_become_another_flag_or_line() {
        for value in ["1 --b=2", "1\nX=y", "\"", "$HOME", "\\"] {
            assert!(edit(VARIABLE, &change(&[("a", value)], &[])).is_err(), "{value}");
        }
        assert!(edit("", &change(&[("a", "1")], &[])).unwrap_err().contains("lacks"));
    }
}
