apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: pool-controller
  namespace: default
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, patch, watch]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch, update]
