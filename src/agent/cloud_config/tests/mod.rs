mod oracle;

use std::io::Write;

use base64::Engine;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::agent::host::{Facts, Interface, NodeNetwork, Owner, Redactor, StepFailure};

/// In the shape that Cluster API's kubeadm bootstrap provider emits. `@` stands for the root directory.
const CLUSTER_API: &str = r#"## template: jinja
#cloud-config

write_files:
-   path: @/etc/kubernetes/pki/ca.key
    owner: root:root
    permissions: '0600'
    content: |
      -----BEGIN RSA PRIVATE KEY-----
      bm90IGEga2V5
      -----END RSA PRIVATE KEY-----
      
-   path: @/etc/motd
    encoding: "base64"
    append: true
    content: |
      aGk=
-   path: @/etc/nothing
    content: |
      
-   path: @/run/kubeadm/kubeadm-join-config.yaml
    owner: root:root
    permissions: '0640'
    content: |
      ---
      kind: JoinConfiguration
      nodeRegistration:
        name: '{{ ds.meta_data.hostname }}'
      
bootcmd:
  - "echo \"\u00e9\x1b\a\" > /dev/null"
runcmd:
  - "swapoff -a\necho \"{{ ds.meta_data.local_hostname }}\"\n"
  - kubeadm join --config /run/kubeadm/kubeadm-join-config.yaml  && echo success > /run/cluster-api/bootstrap-success.complete
  - "true"
"#;

pub(super) fn instance() -> InstanceData {
    let addresses = ["192.0.2.7/24", "192.0.2.100/32", "fe80::1/64"].map(String::from).into();
    let interface = Interface { name: "eth7".into(), addresses, up: true, is_default: true, ..Interface::default() };
    let facts =
        Facts { os_id: "debian".into(), machine: "x86_64".into(), interfaces: vec![interface], ..Facts::default() };
    InstanceData::new(
        "node1.example.com",
        "byoh://node1.example.com/abc123",
        &facts,
        NodeNetwork::choose(&facts, &Default::default(), &[]),
    )
}

pub(super) fn parse(text: &str) -> Result<CloudConfig, Error> {
    CloudConfig::parse(text.as_bytes(), None, &instance())
}

fn gzip_base64(content: &[u8]) -> String {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(content).unwrap();
    base64::engine::general_purpose::STANDARD.encode(encoder.finish().unwrap())
}

fn jinja(body: &str) -> String {
    format!("## template: jinja\n#cloud-config\n{body}")
}

#[test]
fn data_is_read_as_people_save_it() {
    let data = CLUSTER_API.replace("@/", "/");
    let plain = parse(&data).unwrap();
    assert_eq!(plain.files[1].1.owner, Owner { user: Some("root".into()), group: Some("root".into()) });
    for saved in [
        format!("\u{feff}{}", data.replace('\n', "\r\n")),
        format!("\n{}\n---\n", data.replace("## template: jinja", "##Template:Jinja ")),
        data.replace('\n', "\r"),
        data.replace("#cloud-config\n", "---\n"),
    ] {
        let config = CloudConfig::parse(saved.as_bytes(), Some(" Cloud-Config\n"), &instance()).unwrap();
        assert!(config.files == plain.files && config.runcmd == plain.runcmd, "{saved}");
    }
}

#[test]
fn go_templates_and_bash_are_not_jinja() {
    let text = r#"{{range .Items}}{{ index .Labels "a" | printf "{%s}" }}{{ else }}{{- end }} {{json .}} ${#list[@]}"#;
    let packed = gzip_base64(b"{{.DefaultNetworkInterfaceName}} {{ distro }}");
    let config = parse(&jinja(&format!(
        "runcmd:\n- {text:?}\n- [ip, '{{{{ .DefaultNetworkInterfaceName }}}}', '{{{{ distro }}}}']\n\
         write_files: [{{path: a, encoding: gz+b64, content: {packed}}}]"
    )));
    let config = config.unwrap();
    assert_eq!(config.runcmd, [text, "'ip' 'eth7' 'debian'"]);
    assert_eq!(config.files[0].1.content, b"eth7 {{ distro }}");
}

#[test]
fn a_host_needs_an_interface_only_for_the_placeholder() {
    let instance = InstanceData::new("node1", "", &Facts::default(), NodeNetwork::default());
    let parse = |text: &str| CloudConfig::parse(text.as_bytes(), None, &instance).map(drop);
    assert_eq!(parse("runcmd: ['{{ .Other }}']"), Ok(()));
    assert_eq!(parse("runcmd: ['{{ .DefaultNetworkInterfaceName }}']"), Err(Error::NoDefaultInterface));
}

#[test]
fn ntp_changes_only_the_sources_of_time() {
    let ntp = |fields: &str| parse(&format!("runcmd: [a]\nntp:\n  {fields}")).unwrap().settings.ntp;
    assert!(ntp("enabled: false\n  servers: [a]").is_none() && ntp("servers:").is_some());
    let ntp = ntp("servers: [a.example.org, 'fd00::1']\n  pools: [b]").unwrap();
    assert_eq!(
        ntp.configuration("chrony", "pool 2.debian.pool.ntp.org iburst\r\n Server x\nrtcsync"),
        "# pool 2.debian.pool.ntp.org iburst\n#  Server x\nrtcsync\n\
         pool b iburst\nserver a.example.org iburst\nserver fd00::1 iburst\n"
    );
    assert_eq!(ntp.configuration("systemd-timesyncd", ""), "[Time]\nNTP=\nNTP=a.example.org fd00::1 b\n");
}

#[test]
fn words_and_owners_stay_as_written() {
    let config =
        parse("runcmd: [[chmod, 0644, yes, 1.10], true]\nwrite_files: [{path: a, owner: 'none: 07'}]").unwrap();
    assert_eq!(config.runcmd, ["'chmod' '0644' 'yes' '1.10'", "true"]);
    assert_eq!(config.files[0].1.owner, Owner { user: None, group: Some("07".into()) });
}

#[test]
fn a_file_waits_for_the_account_that_owns_it() {
    let files = "[{path: /a}, {path: /b, defer: true}, {path: /a, owner: ops}, {path: /c, owner: 'root:docker'}, \
                 {path: /d, owner: 'other:root'}]";
    let config = parse(&format!("write_files: {files}\nusers: [{{name: ops, groups: 'docker, root'}}, root]")).unwrap();
    let order: Vec<_> = config.files.iter().map(|(index, _)| *index).collect();
    assert_eq!((config.early_files, order), (1, vec![4, 0, 2, 3, 1]));
}

#[test]
fn the_metadata_has_a_name_and_a_uuid() {
    let config = parse(&jinja("runcmd: ['{{ ds.meta_data.name }}', '{{ ds.meta_data.uuid }}']")).unwrap();
    assert_eq!(config.runcmd, ["node1.example.com", "d0648f15-912d-8bf3-8d08-77bbe9fc4602"]);
}

#[test]
fn a_refusal_names_the_cause_and_never_quotes_the_data() {
    let file = |fields: &str| format!("write_files: [{{path: /a, {fields}}}]");
    for (data, cause) in [
        ("".into(), "is empty"),
        (jinja("write_files:\nruncmd: ['']"), "is empty"),
        (r#"{"ignition": {"version": "3.1.0"}, "x": "hunter2"}"#.into(), "is Ignition"),
        ("#!/bin/sh\nhunter2".into(), "not a cloud-config"),
        ("hunter2".into(), "not a cloud-config"),
        ("r\0u\0n\0".into(), "not UTF-8"),
        ("## template: hunter2\n".into(), "template type"),
        ("runcmd: [a]\nfs_setup: []\ndisk_setup: {}\nhunter2: x".into(), "keys: fs_setup, disk_setup, (not a name);"),
        ("runcmd: [a]\nruncmd: [hunter2]".into(), "line 2: a key appears twice"),
        ("runcmd: [a]\n---\nruncmd: [hunter2]".into(), "second document"),
        ("runcmd:\n- a\n- 'hunter2".into(), "not valid YAML at line 3"),
        ("runcmd: [*hunter2]".into(), "not valid YAML at line 1"),
        ("runcmd:\n- ! grep hunter2".into(), "makes it a tag"),
        ("runcmd: hunter2".into(), "runcmd in the bootstrap data must be a list"),
        ("runcmd:\n- a\n- echo key: hunter2".into(), "runcmd[1] in the bootstrap data must be a string"),
        ("bootcmd: [\"hunter2\\0\"]".into(), "bootcmd[0] in the bootstrap data has a NUL"),
        ("write_files: [{content: hunter2}]".into(), "write_files[0].path"),
        (file("source: hunter2"), "unsupported keys: source;"),
        (file("content: {a: hunter2}"), "must be text"),
        (file("encoding: hunter2"), "write_files[0].encoding"),
        (file("encoding: b64, content: hunter2!"), "is not base64"),
        (file("encoding: gzip, content: hunter2"), "is not gzip"),
        (file("permissions: 644"), "octal mode in quotes"),
        (file("permissions: '0999'"), "octal mode in quotes"),
        (file("append: hunter2"), "true or false"),
        ("users: [default]".into(), "default user"),
        ("users: [{name: '-hunter2'}]".into(), "users[0].name"),
        ("users: [{name: a, groups: 'b, hunter2 c'}]".into(), "users[0].groups"),
        ("users: [{name: a, passwd: 'hunter2:0'}]".into(), "users[0].passwd"),
        ("users: [{name: a, homedir: hunter2}]".into(), "must start with /"),
        ("users: [{name: a, sudo: \"ALL\\nhunter2\"}]".into(), "users[0].sudo"),
        ("users: [{name: a, plain_text_passwd: hunter2}]".into(), "unsupported keys: plain_text_passwd;"),
        ("ntp: {servers: [hunter2 prefer]}".into(), "ntp.servers"),
        ("ntp: {ntp_client: hunter2}".into(), "unsupported keys: ntp_client;"),
        ("mounts: [hunter2]".into(), "mounts[0] in the bootstrap data must be a list"),
        ("mounts: [[hunter2, /a/..]]".into(), "a directory under /"),
        ("mounts: [[hunter2, none, swap]]".into(), "is swap"),
        ("mounts: [[ephemeral0, /hunter2]]".into(), "a cloud's device"),
        (jinja("runcmd:\n- {{ hunter2 }}"), "line 4: it uses a variable that is not defined"),
        (jinja("runcmd:\n- {{ ds.meta_data.zone }}"), "line 4: ds.meta_data.zone is not defined"),
        (jinja("{% hunter2 %}"), "line 3: syntax error"),
        (jinja("{{ 1 | hunter2 }}"), "unknown filter"),
        (jinja("{% include 'hunter2' %}"), "template not found"),
    ] {
        let message = parse(&data).unwrap_err().to_string();
        assert!(message.contains(cause) && !message.contains("hunter2"), "{data}: {message}");
    }
    let in_format = |format| CloudConfig::parse(b"runcmd: [a]", Some(format), &instance()).unwrap_err();
    assert_eq!([in_format("ignition"), in_format("script")], [Error::Ignition, Error::UnknownFormat]);
}

#[test]
fn what_would_grow_without_bound_is_refused() {
    let laughs: String = (0..20).map(|n| format!("- &a{} [*a{n}, *a{n}, *a{n}, *a{n}]\n", n + 1)).collect();
    let tower: String = (0..40).map(|n| format!("- &a{} [*a{n}]\n", n + 1)).collect();
    let packed = gzip_base64(&vec![0xff; 6 << 20]);
    let go = format!("{{{{ .{} }}}}", "a".repeat(100_000));
    for (data, limit) in [
        ("#".repeat(MAX_DATA_BYTES + 1), "1 MiB"),
        (format!("- &a0 x\n{laughs}"), "aliases expanded"),
        (format!("- &a0 x\n{tower}"), "32 levels"),
        ("- ".repeat(100_000), "32 levels"),
        (format!("runcmd: [{}]", "a,".repeat(1001)), "1,000 entries"),
        (format!("write_files: [&f {{path: a, encoding: gz+b64, content: {packed}}}, *f, *f]"), "16 MiB"),
        (jinja("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}"), "250,000 steps"),
        (jinja("{{ 'x' * 99999999 }}"), "250,000 steps"),
        (jinja(&format!("{{% for a in range(99) %}}{go}{{% endfor %}}")), "4 MiB"),
        (jinja("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"), "jinja fails"),
        (jinja(&format!("{{{{ {} }}}}", "(".repeat(900))), "jinja fails"),
        (jinja(&format!("{{% if a %}}{}{{% endif %}}", "{% elif a %}".repeat(1001))), "elifs"),
        (jinja(&format!("{{% if a %}}{}{{% endif %}}", "{% elif a %}".repeat(1000))), "is empty"),
        (jinja(&format!("{{{{ a{} }}}}", "|e".repeat(495))), "is empty"),
        (jinja(&format!("{{{{ 1{} }}}}", "+1".repeat(20_000))), "1,000 words"),
    ] {
        let message = parse(&data).unwrap_err().to_string();
        assert!(message.contains(limit), "{limit}: {message}");
    }
}

/// Text made of the pieces that mean something to one of our readers.
fn tricky_text() -> impl Strategy<Value = String> {
    let pieces = "{{|}}|{%|%}|{#|${#|-|.| |\n|\r|\n- |\n  |: |'|\"|\\|&a |*a|<<: |!!binary |[|]|{|}|é|\u{1b}[|\u{feff}|0|if |raw|\
                  end|.X|.DefaultNetworkInterfaceName|runcmd:|kubeadm join|token=|-----BEGIN |://a:b@";
    prop::collection::vec(prop::sample::select(pieces.split('|').collect::<Vec<_>>()), 0..24)
        .prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_data_causes_a_panic(text in tricky_text(), at in 0..CLUSTER_API.len(), bytes in any::<Vec<u8>>()) {
        let mut edited = CLUSTER_API.replace("@/", "/x");
        edited.insert_str(at, &text);
        for data in [text.as_bytes(), jinja(&text).as_bytes(), edited.as_bytes(), &bytes] {
            if let Err(error) = CloudConfig::parse(data, None, &instance()) {
                prop_assert!(!error.to_string().contains(char::is_control));
            }
        }
    }

    #[test]
    fn a_placeholder_changes_nothing_else(before in tricky_text(), after in tricky_text()) {
        let rendered = render_go_placeholder(&format!("{before}{{{{ .Name }}}}{after}"), "Name", "value");
        prop_assert_eq!(rendered, format!("{before}value{after}"));
    }

    #[test]
    fn any_command_survives_quoting(word in tricky_text()) {
        prop_assume!(!word.contains(".Default"));
        let quoted: String = word.chars().map(|c| format!("\\U{:08x}", u32::from(c))).collect();
        let config = parse(&format!("runcmd: [[printf, '%s', \"{quoted}\"]]")).unwrap();
        let output = std::process::Command::new("bash").args(["-c", &config.runcmd[0]]).output().unwrap();
        prop_assert_eq!(output.stdout, word.as_bytes());
    }

    #[test]
    fn any_output_becomes_fit_to_show(text in tricky_text(), private in tricky_text()) {
        let line = format!("{text} join abcdef.0123456789abcdef ");
        for shown in [Redactor::hiding(&private).clean(&line), StepFailure::new(&line, line.repeat(99)).to_string()] {
            prop_assert!(shown.len() < 1536 && !shown.contains(char::is_control) && !shown.contains("0123456789abcdef"), "{shown}");
        }
    }
}
