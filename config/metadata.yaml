# Each build is also published in the series 0.6; hack/dist.sh says why. An upgrade needs the series that it starts from to be listed.
apiVersion: clusterctl.cluster.x-k8s.io/v1alpha3
kind: Metadata
releaseSeries:
  - {major: 0, minor: 7, contract: v1beta2}
  - {major: 0, minor: 6, contract: v1beta1}
  - {major: 0, minor: 5, contract: v1beta1}
  - {major: 0, minor: 4, contract: v1beta1}
  - {major: 0, minor: 3, contract: v1beta1}
  - {major: 0, minor: 2, contract: v1beta1}
  - {major: 0, minor: 1, contract: v1beta1}
