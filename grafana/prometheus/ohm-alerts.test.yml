# Each test has series that should set an alert off, and others that come near and should not.
rule_files: [ohm-alerts.yml]
evaluation_interval: 1m

tests:
  - name: a cell is down only when none of its replicas answers
    interval: 1m
    input_series:
      - {series: 'up{job="ohm", instance="a"}', values: 1 0x5}
      - {series: 'up{job="ohm-kube", instance="a"}', values: 0x6}
      - {series: 'up{job="ohm-kube", instance="b"}', values: 1x6}
      - {series: 'up{job="node"}', values: 0x6}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 2m, exp_samples: []}
      - expr: &firing sum without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples:
          - {labels: '{alertname="OhmServerDown", job="ohm"}', value: 1}

  - name: the disk
    interval: 1m
    input_series:
      - {series: 'ohm_disk_free_bytes{job="full"}', values: 1000000000x20}
      - {series: 'ohm_disk_free_bytes{job="sound"}', values: 1100000000x20}
      - {series: 'ohm_sync_seconds_sum{job="slow"}', values: 0+30x20}
      - {series: 'ohm_sync_seconds_count{job="slow"}', values: 0+100x20}
      - {series: 'ohm_sync_seconds_sum{job="sound"}', values: 0+59x20}
      - {series: 'ohm_sync_seconds_count{job="sound"}', values: 0+10000x20}
      - {series: 'ohm_unsynced_changes{job="stuck"}', values: 100500x20}
      - {series: 'ohm_unsynced_changes{job="sound"}', values: 0x17 100500 0 0}
      - {series: 'ohm_sync_pause_seconds_total{job="behind"}', values: 0+40x20}
      - {series: 'ohm_sync_pause_seconds_total{job="sound"}', values: 0+5x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 18m
        exp_samples:
          - {labels: '{alertname="OhmDiskNearlyFull", job="full"}', value: 1}
          - {labels: '{alertname="OhmSyncSlow", job="slow"}', value: 1}
          - {labels: '{alertname="OhmSchedulersWaitForDisk", job="stuck"}', value: 1}
          - {labels: '{alertname="OhmSchedulersWaitForDisk", job="behind"}', value: 1}

  - name: a backup is due two days after the last one, or after the start
    interval: 5m
    input_series:
      - {series: 'process_start_time_seconds{job="never"}', values: 0x600}
      - {series: 'ohm_state_backup_timestamp_seconds{job="never"}', values: 0x600}
      - {series: 'ohm_disk_free_bytes{job="never"}', values: 9000000000x600}
      - {series: 'process_start_time_seconds{job="daily"}', values: 0x600}
      - {series: 'ohm_state_backup_timestamp_seconds{job="daily"}', values: 0x288 86400x312}
      - {series: 'ohm_disk_free_bytes{job="daily"}', values: 9000000000x600}
      - {series: 'process_start_time_seconds{job="kubernetes"}', values: 0x600}
      - {series: 'ohm_state_backup_timestamp_seconds{job="kubernetes"}', values: 0x600}
    promql_expr_test:
      - {expr: *firing, eval_time: 47h, exp_samples: []}
      - expr: *firing
        eval_time: 49h
        exp_samples:
          - {labels: '{alertname="OhmBackupOverdue", job="never"}', value: 1}

  - name: open files, of ohm and not of other programs
    interval: 1m
    input_series:
      - {series: 'ohm_build_info{job="ohm", version="1"}', values: 1x6}
      - {series: 'process_open_fds{job="ohm"}', values: 900x6}
      - {series: 'process_max_fds{job="ohm"}', values: 1024x6}
      - {series: 'process_open_fds{job="other"}', values: 900x6}
      - {series: 'process_max_fds{job="other"}', values: 1024x6}
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="OhmFilesRunningOut", job="ohm"}', value: 1}

  - name: nodes and agents, and all agents coming back at once after a cut
    interval: 1m
    input_series:
      - {series: 'ohm_nodes{job="ill", state="ready"}', values: 76x30}
      - {series: 'ohm_nodes{job="ill", state="disconnected"}', values: 6x30}
      - {series: 'ohm_nodes{job="ill", state="lost"}', values: 6x30}
      - {series: 'ohm_nodes{job="ill", state="set-aside"}', values: 12x30}
      - {series: 'ohm_agents{job="ill"}', values: 88x30}
      - {series: 'ohm_agent_connections_total{job="ill"}', values: 0+60x30}
      - {series: 'ohm_nodes{job="sound", state="ready"}', values: 60x30}
      - {series: 'ohm_nodes{job="sound", state="cordoned"}', values: 30x30}
      - {series: 'ohm_nodes{job="sound", state="lost"}', values: 5x30}
      - {series: 'ohm_nodes{job="sound", state="set-aside"}', values: 5x30}
      - {series: 'ohm_agents{job="sound"}', values: 95x30}
      - {series: 'ohm_agent_connections_total{job="sound"}', values: 95x20 190x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 28m
        exp_samples:
          - {labels: '{alertname="OhmNodesOutOfTouch", job="ill"}', value: 1}
          - {labels: '{alertname="OhmNodesSetAside", job="ill"}', value: 1}
          - {labels: '{alertname="OhmAgentsFlapping", job="ill"}', value: 1}

  - name: a storm, one that fallbacks hide, a calm scheduler, and one with too few transactions to judge
    interval: 1m
    input_series:
      - {series: 'ohm_transactions_total{job="ohm", scheduler="open", result="committed"}', values: 0+30x20}
      - {series: 'ohm_transactions_total{job="ohm", scheduler="open", result="fallback"}', values: 0+40x20}
      - {series: 'ohm_transactions_total{job="ohm", scheduler="open", result="conflict"}', values: 0+30x20}
      - {series: 'ohm_transactions_total{job="ohm", scheduler="hidden", result="committed"}', values: 0+40x20}
      - {series: 'ohm_transactions_total{job="ohm", scheduler="hidden", result="fallback"}', values: 0+60x20}
      - {series: 'ohm_transactions_total{job="ohm", scheduler="hidden", result="conflict"}', values: 0x20}
      - {series: 'ohm_transactions_total{job="ohm", scheduler="calm", result="committed"}', values: 0+85x20}
      - {series: 'ohm_transactions_total{job="ohm", scheduler="calm", result="fallback"}', values: 0+10x20}
      - {series: 'ohm_transactions_total{job="ohm", scheduler="calm", result="conflict"}', values: 0+5x20}
      - {series: 'ohm_transactions_total{job="ohm", scheduler="rare", result="fallback"}', values: 0+2x20}
      - {series: 'ohm_transactions_total{job="ohm", scheduler="rare", result="conflict"}', values: 0+2x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="OhmConflictStorm", job="ohm", scheduler="open"}', value: 1}
          - {labels: '{alertname="OhmStormHiddenByFallbacks", job="ohm", scheduler="hidden"}', value: 1}
    alert_rule_test:
      - alertname: OhmStormHiddenByFallbacks
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: ohm, scheduler: hidden}
            exp_annotations:
              summary: Few of hidden's transactions fail, but over 30% need a fallback.
              action: >-
                Its tasks get second choices, so packing and locality suffer, and conflicts follow when those run out.
                `ohm conflicts` shows the nodes that are fought over. Use fewer threads, serve the rival queues with one
                scheduler, or add nodes of that kind.

  - name: schedulers that are too busy for their threads, faulty or away
    interval: 1m
    input_series:
      - {series: 'ohm_scheduler_busy_seconds_total{scheduler="one"}', values: 0+58x25}
      - {series: 'ohm_scheduler_threads{scheduler="one"}', values: 1x25}
      - {series: 'ohm_scheduler_busy_seconds_total{scheduler="two"}', values: 0+58x25}
      - {series: 'ohm_scheduler_threads{scheduler="two"}', values: 2x25}
      - {series: 'ohm_scheduler_incidents_total{scheduler="one", kind="panic"}', values: 0x20 1x5}
      - {series: 'ohm_scheduler_incidents_total{scheduler="two", kind="panic"}', values: 0 1x25}
      - {series: 'ohm_scheduler_incidents_total{scheduler="two", kind="resync"}', values: 0+1x25}
      - {series: 'ohm_scheduler_connected{scheduler="away"}', values: 1 0x25}
      - {series: 'ohm_scheduler_connected{scheduler="restarting"}', values: 1x22 0x3}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="OhmSchedulerSaturated", scheduler="one"}', value: 1}
          - {labels: '{alertname="OhmSchedulerFault", scheduler="one", kind="panic"}', value: 1}
          - {labels: '{alertname="OhmOutsideSchedulerAway", scheduler="away"}', value: 1}

  - name: queues
    interval: 1m
    input_series:
      - {series: 'ohm_queue_share_ratio{queue="starved"}', values: 0.1x35}
      - {series: 'ohm_queue_fair_share_ratio{queue="starved"}', values: 0.5x35}
      - {series: 'ohm_queue_share_ratio{queue="served"}', values: 0.4x35}
      - {series: 'ohm_queue_fair_share_ratio{queue="served"}', values: 0.5x35}
      - {series: 'ohm_queue_share_ratio{queue="idle"}', values: 0x35}
      - {series: 'ohm_queue_fair_share_ratio{queue="idle"}', values: 0x35}
      - {series: 'ohm_queue_longest_wait_seconds{queue="teams"}', values: 21000+60x35}
      - {series: 'ohm_queue_longest_wait_seconds{queue="teams.ads"}', values: 21000+60x35}
      - {series: 'ohm_queue_wait_seconds_count{queue="teams.ads"}', values: 0x35}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - expr: *firing
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="OhmQueueShortOfItsShare", queue="starved"}', value: 1}
          - {labels: '{alertname="OhmTaskWaitsLong", queue="teams.ads"}', value: 1}

  - name: Kubernetes, where a standby and a lost race for a pod are no fault
    interval: 1m
    input_series:
      - {series: 'ohm_kube_leader{job="ill", instance="a"}', values: 0x20}
      - {series: 'ohm_kube_requests_total{job="ill", code="200"}', values: 0+10x20}
      - {series: 'ohm_kube_requests_total{job="ill", code="none"}', values: 0+10x20}
      - {series: 'ohm_kube_kubelet_refusals_total{job="ill"}', values: 0x15 1x5}
      - {series: 'ohm_kube_leader{job="sound", instance="a"}', values: 0x20}
      - {series: 'ohm_kube_leader{job="sound", instance="b"}', values: 1x20}
      - {series: 'ohm_kube_requests_total{job="sound", code="201"}', values: 0+10x20}
      - {series: 'ohm_kube_requests_total{job="sound", code="409"}', values: 0+10x20}
      - {series: 'ohm_kube_kubelet_refusals_total{job="sound"}', values: 3x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="OhmKubernetesNoLeader", job="ill"}', value: 1}
          - {labels: '{alertname="OhmKubernetesCallsFail", job="ill"}', value: 1}
          - {labels: '{alertname="OhmKubeletRefusesPods", job="ill"}', value: 1}
