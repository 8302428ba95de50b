#!/usr/bin/env bash
# Runs one job on four agents, one of which is ten times slower: first without speculation, then with it.
# It takes about 40 s, uses a server of its own on loopback, and leaves nothing behind.
set -euo pipefail

TASKS=8

# $OHM, else the one that is installed, else one built from this checkout.
if [ -z "${OHM:-}" ] && ! OHM=$(command -v ohm); then
  checkout=$(dirname "$0")/..
  (cd "$checkout" && cargo build --release)
  OHM=${CARGO_TARGET_DIR:-$checkout/target}/release/ohm
fi
OHM=$(realpath "$(command -v "$OHM")")

dir=$(mktemp -d)
cd "$dir"
export OHM_DIR=$dir/state
unset OHM_SERVER OHM_TOKEN
daemons=()

clean_up() {
  "$OHM" cancel last >/dev/null 2>&1 || true
  kill "${daemons[@]}" 2>/dev/null || true
  wait
  rm -rf "$dir"
}
trap clean_up EXIT

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

# Starts a daemon where Ctrl-C does not reach it, and returns once it is ready.
start() {
  local ready=ready-${#daemons[@]}
  set -m
  "$OHM" --json "$@" </dev/null >"$ready" 2>>daemons.log &
  set +m
  daemons+=($!)
  while [ ! -s "$ready" ] && kill -0 $! 2>/dev/null; do sleep 0.05; done
  grep -qv '"error"' "$ready" || fail "ohm $*: $(cat daemons.log)"
}

start serve --no-agent --listen 127.0.0.1:0
for node in a b c sick; do
  start agent --name $node --host $node --cpu 2
done

# The task itself plays the sick machine, so ohm has only its signals to go by.
cat >task.sh <<'TASK'
tenth=0.3
[ "$OHM_NODE" = sick ] && tenth=3
echo "task $OHM_TASK_INDEX began on $OHM_NODE"
for step in $(seq 10); do
  sleep $tenth
  echo "$step/10" >"$OHM_PROGRESS"
done
echo "task $OHM_TASK_INDEX began on $OHM_NODE" >"$OHM_OUTPUT_DIR/result"
TASK

# Runs the job with its output in the directory $1, checks that, and sets `took` in milliseconds.
run() {
  local began=${EPOCHREALTIME/[.,]/}
  "$OHM" run --count $TASKS --output "$@" -- sh task.sh >"$1.log" 2>"$1.err" || fail "$(cat "$1.err")"
  took=$(((${EPOCHREALTIME/[.,]/} - began) / 1000))
  [ "$(ls -A "$1")" = "$(seq 0 $((TASKS - 1)))" ] || fail "$1 holds $(ls -A "$1")"
  [ "$(sort "$1.log")" = "$(cat "$1"/*/result)" ] || fail "the output is not just the winners': $(cat "$1.log")"
}

echo "Without speculation…"
run plain
without=$took
echo "With speculation…"
run speculating --speculate
with=$took

for command in "logs last" "why last" nodes; do
  printf '\n$ ohm %s\n' "$command"
  "$OHM" $command
done

printf '\nWithout speculation: %d.%d s\n' $((without / 1000)) $((without % 1000 / 100))
printf 'With speculation:    %d.%d s, or %d%% of that\n' $((with / 1000)) $((with % 1000 / 100)) $((100 * with / without))
echo "Each of the $TASKS tasks has exactly one directory and one line of output, both its winner's."
[ $((3 * with)) -le "$without" ] || fail "speculation should have cut the time to a third"
