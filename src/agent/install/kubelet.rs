//! The kubelet's unit, with the files and variables that kubeadm and its packages use. kubeadm starts it.

use std::path::Path;

use super::{Installation, systemd};
use crate::agent::host::StepFailure;

pub const UNIT: &str = "kubelet.service";

pub fn set_up(installation: &Installation, bin_dir: &Path) -> Result<(), StepFailure> {
    let (kubelet, search_path) = (bin_dir.join("kubelet"), systemd::search_path(bin_dir));
    let kubelet = kubelet.display();
    let unit = format!(
        "[Unit]
Description=Kubernetes node agent
Wants=network-online.target containerd.service
After=network-online.target containerd.service
StartLimitIntervalSec=0

[Service]
{search_path}
# For swap that a script turns on at boot.
ExecStartPre=-/bin/sh -c 'swapoff -a'
ExecStart={kubelet}
Restart=always
RestartSec=10

[Install]
WantedBy=multi-user.target
"
    );
    let arguments = format!(
        "[Service]
Environment=\"KUBELET_KUBECONFIG_ARGS=--bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf \
--kubeconfig=/etc/kubernetes/kubelet.conf\"
Environment=KUBELET_CONFIG_ARGS=--config=/var/lib/kubelet/config.yaml
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
EnvironmentFile=-/etc/sysconfig/kubelet
EnvironmentFile=-/etc/default/kubelet
ExecStart=
ExecStart={kubelet} $KUBELET_KUBECONFIG_ARGS $KUBELET_CONFIG_ARGS $KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS
"
    );
    systemd::add_unit(installation, UNIT, &unit)?;
    // Under this name it also hides the drop-in of a kubeadm package, which would start that package's kubelet.
    installation.write_own(systemd::path("kubelet.service.d/10-kubeadm.conf"), &arguments)?;
    // The kubelet complains every second while the directory of static pods is missing.
    installation.write("/etc/kubernetes/manifests/.kubelet-keep", 0o644, "")
}
