apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: rollouts
  namespace: "shop"
rules:
- {apiGroups: [""], resources: [configmaps], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: ["kubectl-rollouts.io"], resources: [rollouts], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: ["kubectl-rollouts.io"], resources: [rollouts/status], verbs: [update]}
- {apiGroups: ["coordination.k8s.io"], resources: [leases], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch, delete]}
- {apiGroups: ["apps"], resources: [deployments], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: ["apps"], resources: [daemonsets], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: ["apps"], resources: [statefulsets], verbs: [get, list, watch, patch]}
- {apiGroups: ["apps"], resources: [replicasets], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: ["apps"], resources: [controllerrevisions], verbs: [get, list, watch]}
- {apiGroups: ["policy"], resources: [poddisruptionbudgets], verbs: [get, list, watch]}
- {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
- {apiGroups: [""], resources: [services], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: ["discovery.k8s.io"], resources: [endpointslices], verbs: [get, list, watch]}
- {apiGroups: ["gateway.networking.k8s.io"], resources: [httproutes], verbs: [get, list, watch, patch]}
- {apiGroups: ["gateway.networking.k8s.io"], resources: [grpcroutes], verbs: [get, list, watch, patch]}
- {apiGroups: ["networking.k8s.io"], resources: [ingresses], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: ["networking.istio.io"], resources: [virtualservices], verbs: [get, list, watch, patch]}
- {apiGroups: ["networking.istio.io"], resources: [destinationrules], verbs: [get, list, watch, patch]}
- {apiGroups: ["batch"], resources: [cronjobs], verbs: [get, list, watch]}
- {apiGroups: ["batch"], resources: [jobs], verbs: [get, list, watch, create, delete]}
- {apiGroups: [""], resources: [events], verbs: [create]}
- {apiGroups: [""], resources: [pods/log], verbs: [get]}
- {apiGroups: [""], resources: [resourcequotas], verbs: [list]}
- {apiGroups: ["autoscaling"], resources: [horizontalpodautoscalers], verbs: [get, list, watch, patch]}
- {apiGroups: [""], resources: [services/proxy], verbs: [get, create]}
