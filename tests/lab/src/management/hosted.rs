//! A workload cluster's control plane that runs beside the management cluster, as Kamaji's does.

use anyhow::Result;
use kube::Client;
use serde_json::json;

use super::{Credentials, control_plane::ControlPlane};
use crate::{
    kubernetes::apply,
    paths::{self, KUBERNETES},
    process::Daemon,
};

/// It has what `kubeadm join` needs, and no scheduler. Its processes end when it is dropped.
pub struct HostedControlPlane {
    _controller_manager: Daemon,
    cluster: ControlPlane,
}

impl HostedControlPlane {
    pub async fn start() -> Result<Self> {
        let cluster = ControlPlane::start(paths::KUBERNETES, &[]).await?;
        let hosted = Self { _controller_manager: cluster.start_controller_manager(&[])?, cluster };
        hosted.prepare_for_kubeadm().await?;
        Ok(hosted)
    }

    /// What the phases `upload-config` and `bootstrap-token` of `kubeadm init` leave.
    async fn prepare_for_kubeadm(&self) -> Result<()> {
        let authority = k8s_openapi::ByteString(self.authority().certificate.into());
        let cluster = json!({"server": self.cluster.server, "certificate-authority-data": authority});
        let info = json!({"apiVersion": "v1", "kind": "Config", "clusters": [{"name": "", "cluster": cluster}]});
        let kubeadm = json!({
            "apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "ClusterConfiguration",
            "kubernetesVersion": format!("v{KUBERNETES}"), "imageRepository": crate::REGISTRY,
        });
        let kubelet = json!({"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration", "cgroupDriver": "systemd"});
        let (rbac, tokens) = ("rbac.authorization.k8s.io/v1", "system:bootstrappers:kubeadm:default-node-token");
        let group = |name| json!([{"kind": "Group", "name": name}]);
        let mut objects = Vec::new();
        for (namespace, name, key, content, readers) in [
            ("kube-public", "cluster-info", "kubeconfig", info, "system:unauthenticated"),
            ("kube-system", "kubeadm-config", "ClusterConfiguration", kubeadm, tokens),
            ("kube-system", "kubelet-config", "kubelet", kubelet, tokens),
        ] {
            let metadata = json!({"namespace": namespace, "name": name});
            let rule =
                json!({"apiGroups": [""], "resources": ["configmaps"], "resourceNames": [name], "verbs": ["get"]});
            let role = json!({"kind": "Role", "name": name});
            objects.extend([
                json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {key: content.to_string()}}),
                json!({"apiVersion": rbac, "kind": "Role", "metadata": metadata, "rules": [rule]}),
                json!({"apiVersion": rbac, "kind": "RoleBinding", "metadata": metadata, "roleRef": role, "subjects": group(readers)}),
            ]);
        }
        let rule = json!({"apiGroups": [""], "resources": ["nodes"], "verbs": ["get"]});
        objects.push(
            json!({"apiVersion": rbac, "kind": "ClusterRole", "metadata": {"name": "get-nodes"}, "rules": [rule]}),
        );
        let approved = "system:certificates.k8s.io:certificatesigningrequests:nodeclient";
        for name in ["get-nodes", "system:node-bootstrapper", approved] {
            let (metadata, role) =
                (json!({"name": format!("kubeadm:{name}")}), json!({"kind": "ClusterRole", "name": name}));
            objects.push(
                json!({"apiVersion": rbac, "kind": "ClusterRoleBinding", "metadata": metadata, "roleRef": role, "subjects": group(tokens)}),
            );
        }
        for object in objects {
            apply(&self.cluster.client, object).await?;
        }
        Ok(())
    }

    pub fn address(&self) -> std::net::SocketAddr {
        (self.cluster.port.address, 6443).into()
    }

    pub fn authority(&self) -> Credentials {
        self.cluster.authority.credentials()
    }

    /// The text of an administrator's kubeconfig.
    pub fn kubeconfig(&self) -> Result<String> {
        Ok(std::fs::read_to_string(&self.cluster.kubeconfig)?)
    }

    pub fn client(&self) -> Client {
        self.cluster.client.clone()
    }
}
