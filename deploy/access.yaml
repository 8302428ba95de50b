# Who ohm is, what it may do, and its share of the API server.
apiVersion: v1
kind: Namespace
metadata:
  name: ohm-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ohm
  namespace: ohm-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ohm
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [nodes, namespaces, persistentvolumeclaims, persistentvolumes]
    verbs: [list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses, csinodes, volumeattachments]
    verbs: [list, watch]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch]
  # It may evict, which disruption budgets limit, but not delete.
  - apiGroups: [""]
    resources: [pods/binding, pods/eviction]
    verbs: [create]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
  - apiGroups: [scheduling.x-k8s.io, scheduling.volcano.sh]
    resources: [podgroups]
    verbs: [list, watch]
  - apiGroups: [scheduling.x-k8s.io, scheduling.volcano.sh]
    resources: [podgroups/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: ohm
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: ohm}
subjects:
  - {kind: ServiceAccount, name: ohm, namespace: ohm-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: ohm-election
  namespace: ohm-system
rules:
  # Creation cannot be limited by name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [ohm]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: ohm-election
  namespace: ohm-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: ohm-election}
subjects:
  - {kind: ServiceAccount, name: ohm, namespace: ohm-system}
---
# The same priority levels as kube-scheduler's. Renewals must not queue behind a burst of bindings.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: ohm-election
spec:
  matchingPrecedence: 200
  priorityLevelConfiguration: {name: leader-election}
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects:
        - {kind: ServiceAccount, serviceAccount: {name: ohm, namespace: ohm-system}}
      resourceRules:
        - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: ["*"], namespaces: [ohm-system]}
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: ohm
spec:
  matchingPrecedence: 800
  priorityLevelConfiguration: {name: workload-high}
  distinguisherMethod: {type: ByNamespace}
  rules:
    - subjects:
        - {kind: ServiceAccount, serviceAccount: {name: ohm, namespace: ohm-system}}
      resourceRules:
        - {apiGroups: ["*"], resources: ["*"], verbs: ["*"], namespaces: ["*"], clusterScope: true}
