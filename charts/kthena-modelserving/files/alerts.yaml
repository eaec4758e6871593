# A Prometheus rule file. The chart puts its own job and namespace in it; docs/gitops.md explains each alert.
#
# Only the leader exports a ModelServing's series, so a change of leader ends them and, after a gap, starts others.
# `max by` drops the pod's labels and `last_over_time` spans the gap, so that no alert resolves or starts counting again.
groups:
  - name: kthena-modelserving
    rules:
      - alert: KthenaControllerDown
        expr: absent(kthena_leader{job="kthena-system/kthena-modelserving"} == 1)
        for: 5m
        labels: {severity: critical, namespace: kthena-system}
        annotations:
          summary: No Kthena controller leads, or none can be scraped.
          description: No model heals, scales or rolls out, and the other Kthena alerts are blind.

      # A first start, or one from zero, has the default progress deadline of 30 minutes to load its weights.
      # A role that a rollout has yet to bring in has no replica either, and leaves the model Ready.
      - alert: KthenaModelDown
        expr: |
          max by (namespace, name, role) (last_over_time(kthena_role_replicas{job="kthena-system/kthena-modelserving", state="serving"}[2m])) == 0
          and min by (namespace, name, role) (min_over_time(kthena_role_replicas{job="kthena-system/kthena-modelserving", state="wanted"}[30m])) > 0
          and max by (namespace, name, role) (last_over_time(kthena_role_replicas{job="kthena-system/kthena-modelserving", state="wanted"}[10m] offset 30m)) > 0
          and on (namespace, name) max by (namespace, name) (last_over_time(kthena_condition{job="kthena-system/kthena-modelserving", type="Ready", status="True"}[2m])) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.name }} has no {{ $labels.role }} replica that serves."
          description: Run `kthena status {{ $labels.name }} -n {{ $labels.namespace }}`.

      # A stop wants no replica, and missing replicas and an invalid spec have their own alerts.
      - alert: KthenaModelNotReady
        expr: |
          max by (namespace, name) (last_over_time(kthena_condition{job="kthena-system/kthena-modelserving", type="Ready", status="True"}[2m])) == 0
          and max by (namespace, name) (last_over_time(kthena_role_replicas{job="kthena-system/kthena-modelserving", state="wanted"}[2m])) > 0
          unless max by (namespace, name) (last_over_time(kthena_condition{job="kthena-system/kthena-modelserving", type="SpecValid", status="False"}[2m])) == 1
          unless on (namespace, name) (
            max by (namespace, name, role) (last_over_time(kthena_role_replicas{job="kthena-system/kthena-modelserving", state="serving"}[2m]))
            < max by (namespace, name, role) (last_over_time(kthena_role_replicas{job="kthena-system/kthena-modelserving", state="wanted"}[2m]))
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.name }} is not Ready although its pods serve, so requests may not reach them."
          description: Run `kthena status {{ $labels.name }} -n {{ $labels.namespace }}`.

      # A long rollout is short of replicas throughout. One that is stuck reaches its deadline, and leaves this state.
      - alert: KthenaReplicasMissing
        expr: |
          max by (namespace, name, role) (last_over_time(kthena_role_replicas{job="kthena-system/kthena-modelserving", state="serving"}[2m]))
          < max by (namespace, name, role) (last_over_time(kthena_role_replicas{job="kthena-system/kthena-modelserving", state="wanted"}[2m]))
          unless on (namespace, name) last_over_time(kthena_rollout_state{job="kthena-system/kthena-modelserving", state="RollingOut"}[2m])
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.name }} is short of {{ $labels.role }} replicas."
          description: Run `kthena status {{ $labels.name }} -n {{ $labels.namespace }}`.

      - alert: KthenaRolledBack
        expr: max by (namespace, name) (last_over_time(kthena_rollout_state{job="kthena-system/kthena-modelserving", state=~"RollingBack|RolledBack"}[2m]))
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.name }} was rolled back, and does not run what its spec says."
          description: Run `kthena rollout status {{ $labels.name }} -n {{ $labels.namespace }}`.

      - alert: KthenaModelStalled
        expr: |
          max by (namespace, name) (last_over_time(kthena_condition{job="kthena-system/kthena-modelserving", type="Stalled", status="True"}[2m])) == 1
          unless on (namespace, name) last_over_time(kthena_rollout_state{job="kthena-system/kthena-modelserving", state=~"RollingBack|RolledBack"}[2m])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.name }} is not reaching its spec."
          description: Run `kthena status {{ $labels.name }} -n {{ $labels.namespace }}`.

      - alert: KthenaReconcileFailing
        expr: |
          max by (namespace, name) (last_over_time(kthena_condition{job="kthena-system/kthena-modelserving", type="Reconciled", status="False"}[2m])) == 1
          unless max by (namespace, name) (last_over_time(kthena_condition{job="kthena-system/kthena-modelserving", type="Stalled", status="True"}[2m])) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The controller cannot finish its work on {{ $labels.namespace }}/{{ $labels.name }}."
          description: Run `kthena status {{ $labels.name }} -n {{ $labels.namespace }}`.

      # `for` outlasts the window, so one burst of rebuilds, as after the loss of a node, does not fire.
      - alert: KthenaRebuildsRepeating
        expr: sum by (namespace, name) (increase(kthena_rebuilds_total{job="kthena-system/kthena-modelserving"}[15m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Pods of {{ $labels.namespace }}/{{ $labels.name }} keep failing and being rebuilt."
          description: Run `kthena status {{ $labels.name }} -n {{ $labels.namespace }}`.

      - alert: KthenaDevicesIdle
        expr: |
          max by (namespace, name, resource) (last_over_time(kthena_idle_devices{job="kthena-system/kthena-modelserving"}[2m])) > 0
          unless on (namespace, name) last_over_time(kthena_rollout_state{job="kthena-system/kthena-modelserving", state="RollingOut"}[2m])
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "Pods of {{ $labels.namespace }}/{{ $labels.name }} hold {{ $labels.resource }} and do not serve."
          description: Run `kthena status {{ $labels.name }} -n {{ $labels.namespace }}`.
