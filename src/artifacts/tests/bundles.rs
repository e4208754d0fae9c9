use std::process::{Command, Stdio};

use super::{
    Component::Kubeadm,
    server::{Server, answer},
    *,
};

const IMAGE: &str = "/v2/team/byoh-bundle-ubuntu_20.04.1_x86-64_k8s";
const LOGIN: &str = "Basic bWU6aHVudGVyMg==";

fn xz(bytes: &[u8]) -> Vec<u8> {
    let mut xz = Command::new("xz").arg("-0").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("running xz");
    xz.stdin.take().unwrap().write_all(bytes).unwrap();
    xz.wait_with_output().unwrap().stdout
}

fn package(data_name: &str, data: &[u8]) -> Vec<u8> {
    let mut ar = b"!<arch>\n".to_vec();
    for (name, content) in [("debian-binary", &b"2.0\n"[..]), ("control.tar.gz", b"odd"), (data_name, data)] {
        ar.extend(format!("{name:16}{:<12}{:<6}{:<6}{:<8}{:<10}`\n", 0, 0, 0, 100_644, content.len()).bytes());
        ar.extend(content);
        ar.resize(ar.len().next_multiple_of(2), b'\n');
    }
    ar
}

/// What v0.5.0's build-bundle.sh and `imgpkg push` make.
fn layer() -> Vec<u8> {
    let deb = |path| package("data.tar.xz", &xz(&binaries(&[path, "./lib/systemd/system/kubelet.service"])));
    let containerd = binaries(&[
        "usr/local/bin/containerd",
        "usr/local/bin/containerd-shim-runc-v2",
        "usr/local/bin/critest",
        "usr/local/bin/crictl",
        "usr/local/sbin/runc",
        "opt/cni/bin/loopback",
    ]);
    gzip(&tar_of(&[
        ("conf.tar", &binaries(&["etc/sysctl.d/99-kubernetes-cri.conf"])),
        ("containerd.tar", &gzip(&containerd)),
        ("cri-tools.deb", &deb("./usr/bin/crictl")),
        ("kubeadm.deb", &deb("./usr/bin/kubeadm")),
        ("kubectl.deb", &package("data.tar.gz", &gzip(&binaries(&["./usr/bin/kubectl"])))),
        ("kubelet.deb", &deb("./usr/bin/kubelet")),
    ]))
}

fn registry_files(layer: &[u8], served: &[u8]) -> Files {
    let digest = format!("sha256:{}", sha256_hex(layer));
    let manifest = json!({"schemaVersion": 2, "layers": [{"digest": digest}]}).to_string();
    let files = [("manifests/v1.26.6".into(), manifest.into()), (format!("blobs/{digest}"), served.into())];
    Files(files.map(|(path, content): (String, _)| (format!("{IMAGE}/{path}"), content)).into())
}

fn plan_for(registry: &Server, password: &str) -> Plan {
    let repository = format!("{}/team", registry.url.trim_start_matches("https://"));
    let plan = plan_of(json!({"bundleRepo": repository, "bundleType": "k8s"}), "v1.26.6", "amd64").unwrap();
    let login = Some(Login { username: "me".into(), password: password.into() });
    Plan { access: Access { ca: registry.ca.clone(), login }, ..plan }
}

#[tokio::test]
async fn a_bundle_comes_from_a_registry_with_tokens_and_a_private_ca() {
    let files = registry_files(&layer(), &layer());
    let registry =
        Server::start(true, move |request| match (request.target.split_once('?'), request.header("authorization")) {
            (
                Some((_, "service=a+b&scope=repository%3Ateam%2Fbyoh-bundle-ubuntu_20.04.1_x86-64_k8s%3Apull")),
                LOGIN,
            ) => answer(200, &[], br#"{"token": "granted"}"#),
            (None, "Bearer granted") => files.answer(request),
            _ => {
                let realm = format!("https://{}/token", request.header("host"));
                answer(
                    401,
                    &[format!(r#"WWW-Authenticate: Bearer realm="{realm}",service="a b",scope="x:pull,push""#)],
                    b"",
                )
            }
        });
    let (registry, host) = (registry.await, Host::new());
    let plan = plan_for(&registry, "hunter2");
    let untrusting = Plan { access: Access { ca: None, ..plan.access.clone() }, ..plan.clone() };
    host.fails(&untrusting, Kubeadm, &[IMAGE, "UnknownIssuer", "ca.crt"]).await;
    let message = host.fails(&plan_for(&registry, "mistyped"), Kubeadm, &["401", "secretRef"]).await;
    assert!(!message.contains("mistyped"), "{message}");

    assert_eq!(
        listing(&host.fetch(&plan, &Component::ALL).await.unwrap()).join(" "),
        "containerd=usr/local/bin/containerd containerd-shim-runc-v2=usr/local/bin/containerd-shim-runc-v2 \
         runc=usr/local/sbin/runc loopback=opt/cni/bin/loopback crictl=./usr/bin/crictl kubeadm=./usr/bin/kubeadm \
         kubectl=./usr/bin/kubectl kubelet=./usr/bin/kubelet"
    );
    registry.requests();
    assert_eq!(listing(&host.fetch(&plan, &[Kubeadm]).await.unwrap()), ["kubeadm=./usr/bin/kubeadm"]);
    assert!(registry.requests().iter().all(|request| !request.target.contains("blobs")));
    host.fails(&Plan { kubernetes_version: "1.26.7".into(), ..plan }, Kubeadm, &["manifests/v1.26.7", "404"]).await;
}

#[tokio::test]
async fn a_registry_may_ask_for_the_login_itself() {
    let files = registry_files(&layer(), &layer());
    let registry = Server::start(false, move |request| match request.header("authorization") {
        LOGIN => files.answer(request),
        _ => answer(401, &[r#"WWW-Authenticate: Basic realm="Registry""#.into()], b""),
    });
    let (registry, host) = (registry.await, Host::new());
    host.fails(&plan_for(&registry, "mistyped"), Kubeadm, &["401"]).await;
    assert_eq!(host.content(&plan_for(&registry, "hunter2"), Kubeadm).await, b"./usr/bin/kubeadm");
}

#[tokio::test]
async fn what_is_not_a_sound_bundle_is_refused() {
    let (other_image, bad_package) = (gzip(&binaries(&["bin/sh"])), gzip(&binaries(&["kubeadm.deb"])));
    for (layer, served, complaint) in [
        (&layer(), &other_image, "wrong digest"),
        (&other_image, &other_image, "no binary kubeadm"),
        (&bad_package, &bad_package, "not a Debian package"),
    ] {
        let registry = Server::of(registry_files(layer, served)).await;
        Host::new().fails(&plan_for(&registry, ""), Kubeadm, &[IMAGE, complaint]).await;
    }
}
