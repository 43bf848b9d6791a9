apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    app.kubernetes.io/name: kubectl-rollouts
  name: rollouts.kubectl-rollouts.io
spec:
  group: kubectl-rollouts.io
  names:
    kind: Rollout
    plural: rollouts
    shortNames:
    - rlt
    singular: rollout
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
      priority: 0
      type: string
    - jsonPath: .status.step
      name: Step
      priority: 0
      type: integer
    - jsonPath: .status.weight
      name: Weight
      priority: 0
      type: integer
    - jsonPath: .status.revision
      name: Revision
      priority: 0
      type: string
    - jsonPath: .status.reason
      name: Reason
      priority: 0
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      priority: 0
      type: date
    - jsonPath: .spec.workloadRef.name
      name: Workload
      priority: 1
      type: string
    - jsonPath: .status.driver.name
      name: Driver
      priority: 1
      type: string
    - jsonPath: .status.message
      name: Message
      priority: 1
      type: string
    name: v1
    schema:
      openAPIV3Schema:
        description: How kubectl-rollouts releases new versions of one workload.
        properties:
          metadata:
            properties:
              name:
                maxLength: 63
                type: string
            type: object
          spec:
            description: How new versions of one workload are released.
            properties:
              checks:
                description: Pod health is always checked.
                items:
                  description: One of `prometheus`, `webhook` and `job`, and when to ask it.
                  properties:
                    failureThreshold:
                      description: >-
                        It fails on reaching this many failures in one step. The default is 3 for
                        During, and else 1.
                      minimum: 0
                      type: integer
                    fromStep:
                      description: The first step that it applies to.
                      minimum: 0
                      type: integer
                    interval:
                      description: The time between measurements.
                      pattern: ^(0|([0-9.]+(ms|s|m|h|d))+)$
                      type: string
                    job:
                      properties:
                        cronJob:
                          description: A suspended CronJob, whose template is run.
                          type: string
                        timeout:
                          pattern: ^(0|([0-9.]+(ms|s|m|h|d))+)$
                          type: string
                      required:
                      - cronJob
                      type: object
                    name:
                      maxLength: 63
                      type: string
                    onFailure:
                      description: The default is the Rollout's `onFailure`.
                      enum:
                      - Rollback
                      - Pause
                      - Wait
                      - Warn
                      type: string
                    onNoData:
                      enum:
                      - Pass
                      - Fail
                      - Wait
                      type: string
                    prometheus:
                      properties:
                        headers:
                          additionalProperties:
                            type: string
                          type: object
                        max:
                          description: Inclusive.
                          type: number
                        min:
                          description: Inclusive.
                          type: number
                        query:
                          description: >-
                            PromQL that gives one value. $(pods) is a regular expression of the measured
                            side's pod names.
                          type: string
                        secretRef:
                          description: |-
                            A Secret in the Rollout's namespace with the label kubectl-rollouts.io/use=true. Its keys may be
                            token, username and password, ca.crt, header.<name>, and url.
                          properties:
                            name:
                              type: string
                          required:
                          - name
                          type: object
                        timeout:
                          pattern: ^(0|([0-9.]+(ms|s|m|h|d))+)$
                          type: string
                        url:
                          description: Without /api/v1. It may be left to the Secret.
                          type: string
                        vsStable:
                          description: Limits that follow from the same query on the stable pods, at the same instant.
                          properties:
                            maxDecrease:
                              minimum: 0
                              pattern: ^[0-9]{1,9}%?$
                              x-kubernetes-int-or-string: true
                            maxIncrease:
                              minimum: 0
                              pattern: ^[0-9]{1,9}%?$
                              x-kubernetes-int-or-string: true
                            slack:
                              description: Added to the allowance, for values near zero.
                              type: number
                          type: object
                        window:
                          description: >-
                            The value of $(window), and how long after the traffic has settled the first
                            measurement comes.
                          pattern: ^(0|([0-9.]+(ms|s|m|h|d))+)$
                          type: string
                      required:
                      - query
                      type: object
                      x-kubernetes-validations:
                      - message: needs min, max or vsStable
                        rule: has(self.min) || has(self.max) || has(self.vsStable)
                    webhook:
                      description: A POST that passes with any 2xx.
                      properties:
                        headers:
                          additionalProperties:
                            type: string
                          type: object
                        metadata:
                          additionalProperties:
                            type: string
                          description: Sent in the payload, with its variables filled in.
                          type: object
                        secretRef:
                          description: |-
                            A Secret in the Rollout's namespace with the label kubectl-rollouts.io/use=true. Its keys may be
                            token, username and password, ca.crt, header.<name>, and url.
                          properties:
                            name:
                              type: string
                          required:
                          - name
                          type: object
                        timeout:
                          pattern: ^(0|([0-9.]+(ms|s|m|h|d))+)$
                          type: string
                        url:
                          description: It may be left to the Secret.
                          type: string
                      type: object
                    when:
                      enum:
                      - During
                      - BeforeRelease
                      - BeforeTraffic
                      - BeforeEviction
                      - BeforeFinish
                      type: string
                  required:
                  - name
                  type: object
                  x-kubernetes-validations:
                  - message: needs exactly one of prometheus, webhook and job
                    rule: "[has(self.prometheus), has(self.webhook), has(self.job)].filter(it, it).size() == 1"
                maxItems: 20
                type: array
                x-kubernetes-validations:
                - message: each check needs a name of its own
                  rule: self.all(a, self.exists_one(b, a.name == b.name))
              disabled:
                description: Rolls back and gives the workload back, as `delete` does, but the Rollout stays.
                type: boolean
              keepStable:
                description: How long the old pods stay after all traffic has moved.
                pattern: ^(0|([0-9.]+(ms|s|m|h|d))+)$
                type: string
              maxUnready:
                description: New pods of a batch that may be unready.
                minimum: 0
                pattern: ^([0-9]+|(100|[0-9]{1,2})%)$
                x-kubernetes-int-or-string: true
              notifications:
                items:
                  properties:
                    events:
                      description: >-
                        The default is Started, WaitingForApproval, Stalled, RolledBack, Completed and
                        Bypassed.
                      items:
                        enum:
                        - Started
                        - WaitingForApproval
                        - Approved
                        - StepPassed
                        - Paused
                        - CheckFailed
                        - Stalled
                        - RollingBack
                        - RolledBack
                        - Superseded
                        - Bypassed
                        - Completed
                        type: string
                      type: array
                    format:
                      enum:
                      - JSON
                      - Slack
                      - Teams
                      type: string
                    secretRef:
                      description: |-
                        A Secret in the Rollout's namespace with the label kubectl-rollouts.io/use=true. Its keys may be
                        token, username and password, ca.crt, header.<name>, and url.
                      properties:
                        name:
                          type: string
                      required:
                      - name
                      type: object
                    url:
                      description: A Slack or Teams URL is a credential, and belongs in the Secret.
                      type: string
                  type: object
                  x-kubernetes-validations:
                  - message: needs a url or a secretRef
                    rule: has(self.url) || has(self.secretRef)
                maxItems: 10
                type: array
              onFailure:
                description: >-
                  What a failed release does. The default is Rollback, and Pause for a
                  StatefulSet.
                enum:
                - Rollback
                - Pause
                type: string
              paused:
                description: Freezes the release where it is. A rollback still works.
                type: boolean
              primary:
                description: Settings of the Primary style.
                properties:
                  copyLabels:
                    description: Prefixes of the workload's labels that the primary gets too; `*` for all.
                    items:
                      type: string
                    type: array
                  ignoreConfig:
                    description: >-
                      ConfigMaps and Secrets that both sides share and that start no release, such as
                      secret/db-password.
                    items:
                      type: string
                    type: array
                  portDiscovery:
                    description: >-
                      Adds the container ports to the Services that are made, and makes the main
                      Service if there is none.
                    type: boolean
                type: object
              progressDeadline:
                description: How long a release may wait since its last new high of ready pods.
                pattern: ^(0|([0-9.]+(ms|s|m|h|d))+)$
                type: string
              steps:
                description: |-
                  The batches. After the last one the revision goes to 100%; `[]` goes there at once.
                  BlueGreen may leave them out, for one manual gate before the switch.
                items:
                  description: One batch.
                  properties:
                    matches:
                      description: >-
                        Requests that match any of these go to the canary. With `mirror`, they are the
                        ones mirrored.
                      items:
                        description: Conditions that a request must all meet.
                        properties:
                          cookies:
                            description: Exact values.
                            items:
                              properties:
                                name:
                                  type: string
                                value:
                                  type: string
                              required:
                              - name
                              - value
                              type: object
                            type: array
                          headers:
                            items:
                              properties:
                                name:
                                  type: string
                                type:
                                  enum:
                                  - Exact
                                  - RegularExpression
                                  type: string
                                value:
                                  type: string
                              required:
                              - name
                              - value
                              type: object
                            type: array
                          method:
                            enum:
                            - GET
                            - HEAD
                            - POST
                            - PUT
                            - DELETE
                            - CONNECT
                            - OPTIONS
                            - TRACE
                            - PATCH
                            type: string
                          path:
                            properties:
                              type:
                                enum:
                                - Exact
                                - RegularExpression
                                - PathPrefix
                                type: string
                              value:
                                type: string
                            required:
                            - value
                            type: object
                          queryParams:
                            items:
                              properties:
                                name:
                                  type: string
                                type:
                                  enum:
                                  - Exact
                                  - RegularExpression
                                  type: string
                                value:
                                  type: string
                              required:
                              - name
                              - value
                              type: object
                            type: array
                        type: object
                      maxItems: 16
                      type: array
                    mirror:
                      description: "The share of requests that the canary gets a copy of: GET and HEAD, unless a match names a method."
                      maximum: 100
                      minimum: 0
                      pattern: ^(100|[0-9]{1,2})%?$
                      x-kubernetes-int-or-string: true
                    nodeSelector:
                      additionalProperties:
                        type: string
                      description: "For a DaemonSet in place: the labels of the nodes that this batch is taken from."
                      type: object
                    pause:
                      description: "`manual` waits for approval, a duration waits that long, and `0s` goes straight on."
                      pattern: ^(manual|0|([0-9.]+(ms|s|m|h|d))+)$
                      type: string
                    replicas:
                      description: >-
                        New pods in all, as a count or a share that rounds up. The default is the
                        weight's share.
                      minimum: 0
                      pattern: ^([0-9]+|(100|[0-9]{1,2})%)$
                      x-kubernetes-int-or-string: true
                    requestHeaderModifier:
                      description: Changes to the headers of requests that go to the canary.
                      properties:
                        add:
                          items:
                            properties:
                              name:
                                type: string
                              value:
                                type: string
                            required:
                            - name
                            - value
                            type: object
                          type: array
                        remove:
                          items:
                            type: string
                          type: array
                        set:
                          items:
                            properties:
                              name:
                                type: string
                              value:
                                type: string
                            required:
                            - name
                            - value
                            type: object
                          type: array
                      type: object
                    weight:
                      description: >-
                        The canary's share of requests. The default is 0 with matches or a mirror, and
                        else its share of pods.
                      maximum: 100
                      minimum: 0
                      pattern: ^(100|[0-9]{1,2})%?$
                      x-kubernetes-int-or-string: true
                  type: object
                maxItems: 50
                type: array
              style:
                description: The default is Canary for a Deployment, and InPlace for any other kind.
                enum:
                - Canary
                - InPlace
                - BlueGreen
                - Primary
                type: string
              traffic:
                description: Without a router, traffic follows pod counts.
                properties:
                  canaryService:
                    description: The Service that is made for the new pods. The default is `<service>-canary`.
                    type: string
                  custom:
                    description: Any other resources that steer traffic.
                    items:
                      description: A resource in the Rollout's namespace, and how to give it a weight.
                      properties:
                        apiVersion:
                          maxLength: 317
                          type: string
                        kind:
                          type: string
                        name:
                          type: string
                        patch:
                          description: A JSON Patch of the resource as you wrote it, with variables such as $(weight).
                          items:
                            properties:
                              from:
                                type: string
                              op:
                                enum:
                                - add
                                - remove
                                - replace
                                - move
                                - copy
                                - test
                                type: string
                              path:
                                type: string
                              value:
                                x-kubernetes-preserve-unknown-fields: true
                            required:
                            - op
                            - path
                            type: object
                          type: array
                        readyCondition:
                          description: A condition in its status that must be True after each change.
                          type: string
                      required:
                      - apiVersion
                      - kind
                      - name
                      - patch
                      type: object
                      x-kubernetes-validations:
                      - message: a custom router may not patch core or RBAC kinds
                        rule: >-
                          self.apiVersion.contains('.') &&
                          !self.apiVersion.startsWith('rbac.authorization.k8s.io/')
                    maxItems: 50
                    type: array
                  grpcRoutes:
                    description: GRPCRoutes that name the Service.
                    items:
                      type: string
                    type: array
                  httpRoutes:
                    description: HTTPRoutes that name the Service.
                    items:
                      type: string
                    type: array
                  ingressController:
                    description: Whose canary annotations to write, where the Ingresses' class does not tell.
                    enum:
                    - Higress
                    - MSE
                    - Nginx
                    - ALB
                    type: string
                  ingresses:
                    description: Ingresses that name the Service. Each gets a canary copy.
                    items:
                      type: string
                    type: array
                  isolationLabel:
                    description: |-
                      A label of the Service's selector that canary pods may go without. With it, the Service is
                      never written.
                    type: string
                  istio:
                    properties:
                      destinationRule:
                        description: >-
                          The Service's DestinationRule. With it, subsets tell the sides apart and the
                          Service is never written.
                        type: string
                      virtualServices:
                        description: VirtualServices that name the Service.
                        items:
                          type: string
                        type: array
                    required:
                    - virtualServices
                    type: object
                  service:
                    type: string
                  settle:
                    description: How long the network takes to catch up with a write.
                    pattern: ^(0|([0-9.]+(ms|s|m|h|d))+)$
                    type: string
                required:
                - service
                type: object
                x-kubernetes-validations:
                - message: canaryService must differ from service
                  rule: "!has(self.canaryService) || self.canaryService != self.service"
              workloadRef:
                description: The workload to release, in the Rollout's namespace.
                properties:
                  apiVersion:
                    description: The default is apps/v1.
                    type: string
                  kind:
                    type: string
                  name:
                    type: string
                required:
                - kind
                - name
                type: object
            required:
            - workloadRef
            type: object
            x-kubernetes-validations:
            - message: "steps is missing; `steps: []` releases at once"
              rule: has(self.steps) || (has(self.style) && self.style == 'BlueGreen')
            - message: BlueGreen needs traffic.service
              rule: "!has(self.style) || self.style != 'BlueGreen' || has(self.traffic)"
            - message: this style does not fit the workload's kind; InPlace does
              rule: "!has(self.style) || self.style == 'InPlace' || self.workloadRef.kind == 'Deployment' || (self.style == 'Primary' && self.workloadRef.kind == 'DaemonSet')"
            - message: "primary needs `style: Primary`"
              rule: "!has(self.primary) || (has(self.style) && self.style == 'Primary')"
            - message: each step needs replicas or a weight
              rule: "!has(self.steps) || (has(self.style) && self.style in ['BlueGreen', 'Primary']) || self.steps.all(s, has(s.replicas) || has(s.weight) || has(s.matches) || has(s.mirror) || has(s.nodeSelector))"
            - message: matches and mirror need a router in traffic
              rule: "!has(self.steps) || has(self.traffic) || self.steps.all(s, !has(s.matches) && !has(s.mirror))"
          status:
            default:
              observedGeneration: 0
            properties:
              conditions:
                description: Exactly one of Ready, Reconciling and Stalled is True.
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      type: integer
                    reason:
                      type: string
                    status:
                      type: string
                    type:
                      type: string
                  required:
                  - type
                  - status
                  type: object
                type: array
              message:
                description: Why, as a sentence.
                type: string
              observedGeneration:
                description: The last generation that a driver has acted on.
                type: integer
              phase:
                description: Such as Healthy, Progressing, WaitingForApproval or RolledBack.
                type: string
              reason:
                description: Why, as a word.
                type: string
              revision:
                description: The revision in flight, or else the stable one.
                type: string
              stableRevision:
                type: string
              step:
                description: From 1, and 0 at rest.
                type: integer
              steps:
                type: integer
              weight:
                description: The canary's weight that the routers have accepted, in percent.
                type: integer
            type: object
            x-kubernetes-preserve-unknown-fields: true
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/name: kubectl-rollouts
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-view: "true"
  name: kubectl-rollouts-view
rules:
- apiGroups:
  - kubectl-rollouts.io
  resources:
  - rollouts
  verbs:
  - get
  - list
  - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/name: kubectl-rollouts
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
  name: kubectl-rollouts-edit
rules:
- apiGroups:
  - kubectl-rollouts.io
  resources:
  - rollouts
  verbs:
  - get
  - list
  - watch
  - create
  - update
  - patch
  - delete
  - deletecollection
- apiGroups:
  - kubectl-rollouts.io
  resources:
  - rollouts/status
  verbs:
  - update
