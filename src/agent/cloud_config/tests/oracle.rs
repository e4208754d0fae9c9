//! Compares rendering, decoding and quoting with cloud-init's own code, which `hack/cloud-init.sh` fetches.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use super::*;
use crate::agent::host::{FileLedger, disk};

/// Its arguments are the data, the instance data and a directory.
const CLOUD_INIT: &str = include_str!("oracle.py");

/// `@` stands for a temporary directory.
const CORPUS: [&str; 5] = [
    CLUSTER_API,
    r#"#cloud-config
write_files:
- {path: "@/empty"}
- {path: "@/a/../b//c", content: "tab\t\u00e9\x41", permissions: 0600}
- {path: "@/decimal", content: x, permissions: 493, encoding: text/plain}
- {path: "@/bare", content: x, permissions: "750"}
- {path: "@/python", content: x, permissions: "0o4755"}
- {path: "@/b64", content: "aGVs\n bG8K\n", encoding: b64}
- {path: "@/base64", content: /wD+, encoding: " Base64 "}
- {path: "@/binary", content: !!binary /wD+}
- {path: "@/gz", content: !!binary GZIP, encoding: gz}
- {path: "@/gzip", content: !!binary GZIP, encoding: gzip}
- {path: "@/gz+b64", content: GZIP, encoding: gz+b64}
- {path: "@/gz+base64", content: GZIP, encoding: gz+base64}
- {path: "@/gzip+b64", content: GZIP, encoding: gzip+b64}
- {path: "@/gzip+base64", content: GZIP, encoding: GZIP+base64}
- {path: "@/order", content: last, append: yes, defer: true}
- {path: "@/order", content: a long first one, permissions: "0600"}
- {path: "@/order", content: "second,", append: false}
- {path: "@/order", content: "third,", append: "On"}
- {path: "@/appended", content: new, append: true}
"#,
    r#"#cloud-config
write_files:
- &base
  path: "@/literal"
  permissions: '0640'
  content: |+
    {{ not.jinja.here }}
      # kept

- <<: *base
  path: "@/folded"
  content: >-
    one
    two

    three
- <<: [{path: "@/merged"}, *base]
bootcmd:
- &both [sh, -c, "echo 'it''s' \"$HOME\" `id`; *"]
runcmd:
- *both
- [echo, "", " ", "a\nb", 12, -1, '\', é]
- # only a comment
- echo 'a'  "b" # dropped by YAML
- |
  cat <<EOF
    $x
  EOF
- echo a
  b
"#,
    r#"## template: jinja
#cloud-config
runcmd:
- echo {{ ds.meta_data.hostname }} {{ ds.meta_data.local_hostname }} {{ ds['meta-data']['local-hostname'] }}
- echo {{ ds.meta_data.instance_id }} {{ ds.meta_data["provider-id"] }} {{ ds.meta_data.local_ipv4 }}
- echo {{ v1.local_hostname }} {{ local_hostname }} {{ instance_id }} {{ v1.cloud_name }} {{ distro }} {{ machine }}
- echo {{ v1.region }} {{ availability_zone }} {{ v1.public_ssh_keys }} {{ distro == "debian" }}
"#,
    r#"## template: jinja
#cloud-config
{% set parts = ds.meta_data.hostname.split(".") %}
{# a comment #}
runcmd:
{% for part in parts if part != "com" %}
- echo {{ loop.index }} {{ part | upper }} {{ part.replace("e", "3") }} {{ part[:2] ~ "<&>" }}
{% endfor %}
{% if v1.distro in ["rhel", "centos"] %}
- dnf
{% elif nothing is defined or nothing %}
- never
{% else %}
- apt   {{- " get" -}}   !
{% endif %}
- echo {{ nothing | default("fallback") }} {{ parts | join("-") }} {{ parts }} {{ 7 // 2 }} {{ "%03d" | format(7) }}
- echo {{ parts | tojson }} {{ ds.meta_data.get("zone", "none") }} {{ "{{" }}
- echo {% raw %}{{ .Id }} {{ kept }} ${#x}{% endraw %} {{ '{{ .Name }}' }}
write_files:
- path: "@/{{ local_hostname }}"
  content: |
    {% if true %}
    indented
    {% endif %}

"#,
];

fn cloud_init() -> PathBuf {
    let cache = env::var_os("XDG_CACHE_HOME").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    let python = cache.unwrap_or_else(|| env::home_dir().unwrap().join(".cache")).join("byoh/cloud-init/python");
    assert!(python.exists(), "{} is missing: run hack/cloud-init.sh", python.display());
    python
}

/// Empties `directory`, and returns the name, mode and content of each file that was in it.
fn take_files(directory: &Path) -> Vec<String> {
    let describe = |path: PathBuf| match fs::read(&path) {
        Ok(content) => vec![format!("{path:?} {:o} {}", path.metadata().unwrap().mode(), content.escape_ascii())],
        Err(_) => take_files(&path),
    };
    let files = disk::list(directory).unwrap().into_iter().flat_map(describe).collect();
    disk::discard_dir(directory).unwrap();
    files
}

#[test]
fn cloud_init_makes_the_same_files_and_scripts() {
    for (index, data) in CORPUS.iter().enumerate() {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path().join("root");
        let data = data
            .replace("@/", &format!("{}/", root.display()))
            .replace("GZIP,", &format!("{},", gzip_base64(b"packed\n")));
        // Only root could give files away.
        let data = data.replace("owner: root:root", "owner: ''");

        let mut oracle = Command::new(cloud_init());
        let output =
            oracle.args(["-c", CLOUD_INIT, &data, &instance().document().to_string()]).arg(&root).output().unwrap();
        assert!(output.status.success(), "corpus {index}: {}", String::from_utf8_lossy(&output.stderr));
        let theirs: ([String; 2], _) = (serde_json::from_slice(&output.stdout).unwrap(), take_files(&root));

        let config = parse(&data).unwrap();
        for (entry, file) in config.files {
            FileLedger::new(dir.path())
                .write(&entry.to_string(), &FileWrite { owner: Owner::default(), ..file })
                .unwrap();
        }
        let script = |entries: Vec<String>| {
            entries.iter().filter(|entry| !entry.is_empty()).map(|entry| format!("{entry}\n")).collect::<String>()
        };
        assert_eq!(([config.bootcmd, config.runcmd].map(script), take_files(&root)), theirs, "corpus {index}");
    }
}

/// Its argument is the data.
const CLOUD_INIT_SETTINGS: &str = include_str!("oracle_settings.py");

/// As Cluster API's kubeadm bootstrap provider lays them out.
const SETTINGS: &str = r#"
users:
  - name: ops
    passwd: $6$salt$hash
    gecos: On call, "night"
    groups: docker, adm
    homedir: /srv/ops
    inactive: true
    lock_passwd: false
    shell: /bin/bash
    primary_group: staff
    sudo: ALL=(ALL) NOPASSWD:ALL
  - name: plain
  - {name: listed, groups: [a, b], primary-group: c, inactive: '5', sudo: [ALL=/bin/a, ALL=/bin/b]}
  - {name: powerless, sudo: false}
  - bare
mounts:
  - - LABEL=etcd_disk
    - /var/lib/etcddisk
    
  - - nas.example.org:/export
    - /srv/nas
    - nfs
    - ro,soft
    - 0
    - 0
    
  - [UUID=1, /srv/dropped]
  - [UUID=2, /srv/b, null, noatime]
  - [UUID=1]
"#;

#[test]
fn cloud_init_makes_the_same_users_and_mounts() {
    let output = Command::new(cloud_init()).args(["-c", CLOUD_INIT_SETTINGS, SETTINGS]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let (useradd, rules, fstab): (Vec<Vec<String>>, Vec<String>, Vec<String>) =
        serde_json::from_slice(&output.stdout).unwrap();

    let settings = parse(SETTINGS).unwrap().settings;
    let ours = settings
        .users
        .iter()
        .map(|user| [&["useradd".into(), user.name.clone()], &user.options[..], &["-m".into()]].concat());
    assert_eq!(ours.collect::<Vec<_>>(), useradd);
    assert_eq!(settings.users.iter().flat_map(|user| user.sudo_rules.clone()).collect::<Vec<_>>(), rules);
    let without_its_own =
        |line: &String| line.replace("x-systemd.requires=cloud-init.service,", "").replace(",comment=cloudconfig", "");
    let ours: Vec<_> = settings.mounts.iter().map(|mount| mount.fields.join("\t")).collect();
    assert_eq!(ours, fstab.iter().map(without_its_own).collect::<Vec<_>>());
}
