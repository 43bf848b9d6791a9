# Keys for k9s. See docs/dashboard.md#k9s.
# The scope `rlt` is our Rollout's short name. `rollouts` would match Argo's and Kruise's too.
# The group tells OpenKruise's StatefulSets and DaemonSets from those of Kubernetes.
plugins:
  rollouts-watch:
    shortCut: Shift-W
    description: Watch release
    scopes: [deployments, statefulsets, daemonsets, rlt]
    command: kubectl
    background: false
    confirm: false
    args: [rollouts, watch, $RESOURCE_NAME.$RESOURCE_GROUP/$NAME, --context, $CONTEXT, --namespace, $NAMESPACE]
  rollouts-promote:
    shortCut: Shift-G
    description: Promote release
    scopes: [deployments, statefulsets, daemonsets, rlt]
    command: kubectl
    background: false
    confirm: true
    dangerous: true
    args: [rollouts, promote, $RESOURCE_NAME.$RESOURCE_GROUP/$NAME, --context, $CONTEXT, --namespace, $NAMESPACE]
  rollouts-rollback:
    shortCut: Shift-B
    description: Roll back release
    scopes: [deployments, statefulsets, daemonsets, rlt]
    command: kubectl
    background: false
    confirm: true
    dangerous: true
    args: [rollouts, rollback, $RESOURCE_NAME.$RESOURCE_GROUP/$NAME, --context, $CONTEXT, --namespace, $NAMESPACE]
