apiVersion: v2
name: byoh
description: The Cluster API infrastructure provider for Linux hosts that you already own
type: application
version: 0.7.0
appVersion: v0.7.0
keywords: [cluster-api, bare-metal, kubeadm]
