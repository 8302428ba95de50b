# Each alert's `action` says what to do. `promtool test rules ohm-alerts.test.yml` tests them.
groups:
  - name: ohm-server
    rules:
      - alert: OhmServerDown
        expr: max by (job) (up{job=~"ohm.*"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The server of {{ $labels.job }} does not answer."
          action: >-
            Read `journalctl -u ohm-server`, and start it. Agents stop their batch tasks once it has been away for
            `lost_after`.

      - alert: OhmDiskNearlyFull
        expr: ohm_disk_free_bytes < 2 ^ 30
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The server's disk has less than 1 GiB free."
          action: >-
            Free some space, or keep less in `[history]` and run `ohm reload`. A server that cannot write stops.

      - alert: OhmSyncSlow
        expr: sum by (job) (rate(ohm_sync_seconds_sum[5m])) / sum by (job) (rate(ohm_sync_seconds_count[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A sync takes over 250 ms on average."
          action: >-
            Every answer and launch waits for one. Stop what else writes to that disk, or move `OHM_DIR` to a local SSD.

      - alert: OhmSchedulersWaitForDisk
        expr: ohm_unsynced_changes > 100000 or rate(ohm_sync_pause_seconds_total[5m]) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Schedulers are paused until the disk catches up."
          action: >-
            If `/readyz` hangs the disk is stuck, so read the kernel's log. Otherwise it needs a faster disk, or fewer and
            longer tasks.

      # Kubernetes mode has no disk, and nothing to back up.
      - alert: OhmBackupOverdue
        expr: |-
          time() - (ohm_state_backup_timestamp_seconds > 0 or process_start_time_seconds) > 2 * 86400
          and ohm_disk_free_bytes
        labels: {severity: warning}
        annotations:
          summary: "`ohm backup` has not run for two days."
          action: >-
            Run `ohm backup`, and see why `ohm-backup.timer` has not.

      - alert: OhmFilesRunningOut
        expr: process_open_fds / process_max_fds > 0.8 and on (job, instance) ohm_build_info
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The server has used 80% of its open files."
          action: >-
            Raise `LimitNOFILE` and restart it. Each agent and each waiting client takes one.

  - name: ohm-nodes
    rules:
      - alert: OhmNodesOutOfTouch
        expr: sum by (job) (ohm_nodes{state=~"disconnected|lost"}) / sum by (job) (ohm_nodes) > 0.1
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "Over a tenth of the nodes are out of touch."
          action: >-
            `ohm nodes` names them. Read `journalctl -u ohm-agent` on one, and check the network. `ohm node remove` those
            that are gone for good.

      - alert: OhmNodesSetAside
        expr: sum by (job) (ohm_nodes{state="set-aside"}) / sum by (job) (ohm_nodes) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over a tenth of the nodes are set aside."
          action: >-
            `ohm nodes` says why. Look for what they share, such as a full disk or a missing mount; then `ohm node resume`
            them.

      - alert: OhmAgentsFlapping
        expr: increase(ohm_agent_connections_total[10m]) > 10 + 2 * ohm_agents
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Agents keep connecting anew."
          action: >-
            The server's log says why each link ended. Look for a proxy that cuts WebSockets, or for two agents with one
            name.

  - name: ohm-schedulers
    rules:
      # Only for a scheduler with a transaction in every ten seconds, since a part of very few says nothing.
      - record: job_scheduler:ohm_conflicts:ratio_rate5m
        expr: |-
          sum by (job, scheduler) (rate(ohm_transactions_total{result="conflict"}[5m]))
          / (sum by (job, scheduler) (rate(ohm_transactions_total[5m])) > 0.1)

      - record: job_scheduler:ohm_fallbacks:ratio_rate5m
        expr: |-
          sum by (job, scheduler) (rate(ohm_transactions_total{result="fallback"}[5m]))
          / (sum by (job, scheduler) (rate(ohm_transactions_total[5m])) > 0.1)

      - alert: OhmConflictStorm
        expr: job_scheduler:ohm_conflicts:ratio_rate5m > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.scheduler }} loses over a fifth of its transactions."
          action: >-
            `ohm conflicts` shows to whom and why. Give it `avoid_conflicts = true`, `detection = "fine"` and `commit =
            "incremental"`, or fewer threads. In a cell that is nearly full, add nodes.

      - alert: OhmStormHiddenByFallbacks
        expr: job_scheduler:ohm_fallbacks:ratio_rate5m > 0.3 unless job_scheduler:ohm_conflicts:ratio_rate5m > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Few of {{ $labels.scheduler }}'s transactions fail, but over 30% need a fallback."
          action: >-
            Its tasks get second choices, so packing and locality suffer, and conflicts follow when those run out. `ohm
            conflicts` shows the nodes that are fought over. Use fewer threads, serve the rival queues with one scheduler,
            or add nodes of that kind.

      - alert: OhmSchedulerSaturated
        expr: rate(ohm_scheduler_busy_seconds_total[5m]) / ohm_scheduler_threads > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.scheduler }} is busy over 90% of the time."
          action: >-
            Its jobs wait for decisions. Raise its `threads`, or give some of its queues to another scheduler, and run
            `ohm reload`.

      - alert: OhmSchedulerFault
        expr: increase(ohm_scheduler_incidents_total{kind=~"panic|disagreement"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.scheduler }} has had a {{ $labels.kind }}."
          action: >-
            It is a bug, and no job is lost. Keep the server's log and `ohm export` for a report. If it recurs, give its
            queues another policy.

      - alert: OhmOutsideSchedulerAway
        expr: ohm_scheduler_connected == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The process of {{ $labels.scheduler }} is not connected, so its queues place nothing."
          action: >-
            Start it, and check that its token has not expired. Or give its queues to a built-in scheduler, and run `ohm
            reload`.

  - name: ohm-queues
    rules:
      - alert: OhmQueueShortOfItsShare
        expr: ohm_queue_share_ratio < ohm_queue_fair_share_ratio / 2 and ohm_queue_fair_share_ratio > 0.01
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.queue }} has under half of what it is due."
          action: >-
            Ask `ohm why` of one of its jobs. If others have borrowed the room, set `preempt` on it, or `max_time` on
            them.

      # Only leaves have the histogram, so their parents do not fire too.
      - alert: OhmTaskWaitsLong
        expr: ohm_queue_longest_wait_seconds > 6 * 3600 and on (job, queue) ohm_queue_wait_seconds_count
        labels: {severity: warning}
        annotations:
          summary: "A task in {{ $labels.queue }} has been ready for six hours."
          action: >-
            Find it with `ohm jobs --state pending`, and ask `ohm why`. It may fit no node, or stand at a limit.

  - name: ohm-kubernetes
    rules:
      - alert: OhmKubernetesNoLeader
        expr: max by (job) (ohm_kube_leader) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No replica of {{ $labels.job }} schedules pods."
          action: >-
            Read the replicas' logs. They must reach the API server, and be allowed to update their Lease.

      - alert: OhmKubernetesCallsFail
        expr: |-
          sum by (job) (rate(ohm_kube_requests_total{code=~"none|401|403|429|5.."}[5m]))
          / sum by (job) (rate(ohm_kube_requests_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over a tenth of the calls to the API server fail."
          action: >-
            For 401 and 403, apply `deploy/` again. For 429, give ohm a higher priority level. Otherwise look at the API
            server.

      - alert: OhmKubeletRefusesPods
        expr: increase(ohm_kube_kubelet_refusals_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Kubelets would not admit some of ohm's pods."
          action: >-
            Usually another scheduler has filled the same node at the same moment. Keep each to nodes of its own, with
            taints.
