# A release that needs no approval and no query. The new pods are judged against the old ones.
# After each deploy, run `kubectl rollouts wait web`, unless the controller is installed.
apiVersion: kubectl-rollouts.io/v1
kind: Rollout
metadata:
  name: web
spec:
  workloadRef: {kind: Deployment, name: web}
  traffic:
    service: web
    httpRoutes: [web]
  steps:
  - {weight: 20%, pause: 0s}
  - {weight: 50%, pause: 0s}
  checks:
  - {name: compare, compare: {}}
