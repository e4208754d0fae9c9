use super::*;

fn with_secret(spec: Value, data: &[(&str, &str)]) -> Result<Plan, String> {
    let data = data.iter().map(|(key, value)| ((*key).into(), value.as_bytes().into())).collect();
    let secrets = [("access".to_owned(), data)].into();
    let image_repository = "of.cluster/k8s".into();
    let facts =
        Facts { kubernetes_version: "v1.34.3", architecture: "amd64", image_repository, secrets, ..Facts::default() };
    resolve(&serde_json::from_value(spec).unwrap(), &facts)
}

#[test]
fn the_default_of_v0_5_0_means_the_official_sources() {
    let old = json!({"bundleRepo": "projects.registry.vmware.com/cluster_api_provider_bringyourownhost", "bundleType": "k8s"});
    let plan = plan_of(old, "v1.26.6", "arm64").unwrap();
    assert_eq!((&plan.source, plan.version(Component::Kubelet)), (&Source::Official, Some("1.26.6")));
    assert_eq!(Ok(plan), plan_of(json!({}), "1.26.6+build", "arm64"));
}

#[test]
fn pins_are_chosen_by_version_and_architecture() {
    let [a, b] = ["a", "b"].map(|digit| digit.repeat(64));
    let pins = json!([
        {"component": "containerd", "version": "v2.1.4", "sha256": {"amd64": a, "arm64": format!("sha256:{b}")}},
        {"component": "kubelet", "version": "1.33.4", "sha256": {"arm64": b}},
        {"component": "kubelet", "version": "1.34.3", "sha256": {"arm64": a.to_uppercase()}},
    ]);
    let releases = plan_of(json!({"pins": pins}), "v1.34.3", "arm64").unwrap().releases;
    assert_eq!(releases[&Component::Containerd], Release { version: "2.1.4".into(), sha256: Some(b) });
    assert_eq!(releases[&Component::Kubelet], Release { version: "1.34.3".into(), sha256: Some(a) });
}

#[test]
fn a_bad_config_is_told_what_to_correct() {
    let runc = json!({"component": "runc", "version": "1.2.3"});
    for (spec, complaint) in [
        (json!({"mirror": "files.example.org"}), "http:// or https://"),
        (json!({"mirror": "https://a.example:port"}), "http:// or https://"),
        (json!({"mirror": "https://me:hunter2@a.example"}), "no login"),
        (json!({"bundleRepo": "me:hunter2@a.example/b"}), "no login"),
        (json!({"mirror": "/srv", "bundleRepo": "a.example/b"}), "not both"),
        (json!({"bundleRepo": "a.example/b", "pins": [runc]}), "its own versions"),
        (json!({"pins": [runc, runc]}), "pinned twice"),
        (json!({"pins": [{"component": "runc", "version": "1.2.3-/../x"}]}), "such as 1.2.3"),
        (
            json!({"pins": [{"component": "runc", "version": "1.2.3", "sha256": {"arm64": "a".repeat(64)}}]}),
            "for amd64",
        ),
        (json!({"pins": [{"component": "runc", "version": "1.2.3", "sha256": {"amd64": "abc"}}]}), "64 hexadecimal"),
        (json!({"pins": [{"component": "kubeadm", "version": "1.33.4"}]}), "not for Kubernetes 1.34.3"),
        (json!({"imageRepository": "https://a.example"}), "spec.imageRepository"),
        (json!({"sandboxImage": "pause\"\nx = 1"}), "spec.sandboxImage"),
        (json!({"registries": [{"name": "../etc"}]}), "host and port"),
        (json!({"registries": [{"name": "a.example"}, {"name": "a.example"}]}), "twice"),
        (
            json!({"registries": [{"name": "a.example", "mirrors": [{"url": "https://b/\"]"}]}]}),
            "url of registry a.example",
        ),
        (json!({"registries": [{"name": "_default", "secretRef": {"name": "access"}}]}), "every registry"),
        (json!({"secretRef": {"name": "absent"}}), "Create Secret \"absent\""),
    ] {
        let fault = plan_of(spec, "v1.34.3", "amd64").unwrap_err();
        assert!(fault.contains(complaint) && !fault.contains("hunter2"), "{complaint}: {fault}");
    }
    assert!(plan_of(json!({}), "v1.34", "amd64").unwrap_err().contains("such as v1.34.3"));
    assert!(plan_of(json!({}), "v1.34.3", "mips").unwrap_err().contains("amd64, arm64"));
    assert!(plan_of(json!({"bundleRepo": "a.example/b"}), "v1.34.3", "arm64").unwrap_err().contains("for amd64"));
}

#[test]
fn secrets_give_logins_and_certificates_and_nothing_else() {
    let (ca, key) = (server::identity().0, rcgen::KeyPair::generate().unwrap().serialize_pem());
    let saved = format!("\u{feff}{ca}{key}").replace('\n', "\r\n");
    let login = Some(Login { username: "me".into(), password: "hunter2".into() });
    let both = [("ca.crt", saved.as_str()), ("username", "me"), ("password", "hunter2\n")];
    let mirror = json!({"mirror": "https://a.example/files", "secretRef": {"name": "access"}});
    let plan = with_secret(mirror.clone(), &both).unwrap();
    assert_eq!(plan.access, Access { ca: Some(ca.clone()), login: login.clone() });
    assert!(!format!("{plan:?}").contains("hunter2"));
    let official = with_secret(json!({"secretRef": {"name": "access"}}), &both).unwrap();
    assert_eq!(official.access, Access { ca: Some(ca), login: None });

    let docker =
        r#"{"auths": {"https://index.docker.io/v1/": {"auth": "bWU6aHVudGVyMg=="}, "b.example": {"auth": "eDp5"}}}"#;
    let hub = json!({"registries": [{"name": "docker.io", "secretRef": {"name": "access"}}]});
    assert_eq!(
        with_secret(hub, &[(".dockerconfigjson", docker)]).unwrap().containerd.registries[0].server.access.login,
        login
    );
    for (key, value, complaint) in [
        (".dockerconfigjson", docker, "no login for a.example"),
        ("password", "hunter2", "both username and password"),
        ("ca.crt", "hunter2", "not PEM"),
        ("token", "hunter2", "none of"),
    ] {
        let fault = with_secret(mirror.clone(), &[(key, value)]).unwrap_err();
        assert!(fault.contains(complaint) && !fault.contains("hunter2"), "{fault}");
    }
}

#[test]
fn the_image_repository_is_the_clusters_unless_the_config_has_one() {
    let repository = |spec| with_secret(spec, &[]).unwrap().containerd.image_repository.unwrap();
    assert_eq!(repository(json!({})), "of.cluster/k8s");
    assert_eq!(repository(json!({"imageRepository": "own.example:5000/"})), "own.example:5000");
}

#[test]
fn the_stored_format_is_read_and_a_later_one_refused() {
    let stored = json!({
        "format": 1, "kubernetesVersion": "1.34.3", "architecture": "amd64", "source": {"mirror": "/srv"},
        "access": {"ca": null, "login": {"username": "me", "password": "hunter2"}},
        "releases": {"cni-plugins": {"version": "1.10.0", "sha256": "ab"}},
        "containerd": {"sandboxImage": null, "imageRepository": "a.example", "registries": [
            {"name": "docker.io", "server": {"url": "", "access": {"ca": "pem", "login": null}}, "mirrors": []},
        ]},
    });
    assert_eq!(json!(Plan::parse(stored.to_string().as_bytes()).unwrap()), stored);
    assert!(matches!(Plan::parse(br#"{"format": 2, "source": 5}"#), Err(Unreadable::Format(2))));
    assert!(matches!(Plan::parse(b"{}"), Err(Unreadable::Damaged)));
}

#[test]
fn the_clusters_mirror_serves_only_a_spec_with_no_source() {
    let cluster_mirror = "/of/cluster".into();
    let facts = Facts { kubernetes_version: "v1.34.3", architecture: "amd64", cluster_mirror, ..Facts::default() };
    let source = |spec| resolve(&serde_json::from_value(spec).unwrap(), &facts).unwrap().source;
    assert!(matches!(source(json!({})), Source::Mirror(path) if path == "/of/cluster"));
    assert!(matches!(source(json!({"mirror": "/own"})), Source::Mirror(path) if path == "/own"));
    assert!(matches!(source(json!({"bundleRepo": "registry.example.org/b"})), Source::Bundle(_)));
}
