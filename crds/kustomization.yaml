apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - bootstrapkubeconfigs.yaml
  - byoclusters.yaml
  - byoclustertemplates.yaml
  - byohosts.yaml
  - byomachines.yaml
  - byomachinetemplates.yaml
  - byomaintenances.yaml
  - k8sinstallerconfigs.yaml
  - k8sinstallerconfigtemplates.yaml
