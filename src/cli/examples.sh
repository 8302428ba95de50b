# Run a command, on a temporary cell if none has been set up
ohm run -- uname -a
# Eight tasks, each with half a CPU
ohm run -n 8 --cpu 0.5 -- sh -c 'echo task $OHM_TASK_INDEX'
# The jobs in a file
ohm run pipeline.toml

# Start a job, and print its id
ohm submit --cpu 2 --memory 1Gi --time-limit 10m -- make test
# A task for each line
ls *.txt | ohm submit --each-line - -- wc -l {}
# When would it start?
ohm submit --dry-run --gpu 1 -- python train.py

# Your latest job
ohm wait last
# Two jobs, for an hour at most
ohm wait 7 8 --timeout 1h

# A job
ohm status 7
# One of its tasks, for a script
ohm status 7.3 --json

# Follow your latest job
ohm logs -f last
# Every attempt of task 3 of the stage `map`
ohm logs --all 7.map.3

# Your latest job
ohm why last
# A pod, in Kubernetes mode
ohm why default/web-0

# Two jobs
ohm cancel 7 8
# One task
ohm cancel 7.3

# What failed of a job
ohm retry 7

# Give service 7 five tasks
ohm scale 7 5

# The latest hundred
ohm jobs
# Those that wait in one queue
ohm jobs --state pending --queue batch

# Each node's state and use
ohm nodes
# The kinds of hardware
ohm nodes --clusters

# The tree, for people
ohm queues
# The same for a script
ohm queues --json

# Placements, conflicts and waits
ohm schedulers

# The last hour's
ohm conflicts --since 1h

# Keep new work off two nodes
ohm node cordon n1 n2
# Let its tasks finish
ohm node drain n1
# Empty it now
ohm node drain --force n1
# Take work again
ohm node resume n1
# A machine that will not come back
ohm node remove n1

# A lasting cell on this machine
ohm serve
# With queues of your own, and no tasks here
ohm serve --config cell.toml --no-agent
# As a scheduler of Kubernetes
ohm serve --kubernetes --kubeconfig ~/.kube/config

# After editing the server's --config
ohm reload

# Join a server on another host
ohm agent --join-file join.json
# Offer part of the machine, with a label and four licences
ohm agent --name n1 --cpu 8 --memory 32Gi --label zone=a --resource licence=4
# A thousand nodes that only pretend
ohm agent --simulate 1000

# A token for a user, in a file for `ohm login`
ohm token create ann --out ann.json
# One for a rack of nodes, in a file for `ohm agent --join-file`
ohm token create rack-7 --role agent --out join.json
# One that only reads, for a week
ohm token create wallboard --role viewer --expires 7d
# All, with when each expires
ohm token list
# Every token of a user
ohm token revoke ann

# With the file that an admin has made for you
ohm login ann.json
# With only a token, which it asks for
ohm login https://ohm.example.com:7460 --certificate ca.pem

# Your name and role
ohm whoami

# Print a link that signs you in to the web page
ohm ui

# The latest changes
ohm audit
# Those of one user
ohm audit --user ann --limit 20

# Copy the state into the present directory, while the server runs
ohm backup
# To a file of your choice
ohm backup before-upgrade.tar.gz

# On a new machine, before the server first starts
ohm restore before-upgrade.tar.gz
# In place of a stopped server's state, which is kept aside
ohm restore --replace before-upgrade.tar.gz

# A configuration, before `ohm reload`
ohm check cell.toml

# From YARN's capacity scheduler or fair scheduler
ohm import yarn capacity-scheduler.xml > cell.toml

# Try last week's work on another configuration
ohm export --since 7d > week.jsonl && ohm sim proposed.toml --trace week.jsonl

# Simulate a scenario, and write a report with plots
ohm sim scenario.toml --report report.html
# How much more load would it take?
ohm sim scenario.toml --sweep load=1,1.2,1.4 --seeds 3
# Two configurations on the same recorded work
ohm sim today.toml proposed.toml --trace week.jsonl

# Placements per second, in memory
ohm bench commit --nodes 100000 --threads 4
# A header, then rows of numbers
ohm bench cluster features.csv
# ohm beside plain Omega and others
ohm bench conflicts --report conflicts.html
# Cold, then in a hundred warm rounds
ohm bench flow graph.min --warm-rounds 100
# Alibaba's pods on its nodes
ohm bench pack --nodes openb_node_list_gpu_node.csv --pods openb_pod_list_default.csv
# Two of the comparisons of policies
ohm bench policies --only mixed,speed --report policies.html
# Durable placements per second, on the disk that the server will use
ohm bench service --dir /var/tmp
# Backups of stragglers, beside other systems'
ohm bench speculation --report backups.html

# bash, in ~/.bashrc
eval "$(ohm completions bash)"
# zsh, in a directory of $fpath
ohm completions zsh > ~/.zfunc/_ohm
# fish
ohm completions fish > ~/.config/fish/completions/ohm.fish
