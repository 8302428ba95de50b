# Two web servers that are restarted if they end. `ohm status last` shows their ports,
# `ohm scale last 3` adds one, and `ohm cancel last` stops them.
name: web
restart: always
count: 2
cpu: 100m
memory: 128Mi
ports: 1
command: [sh, -c, 'exec python3 -m http.server --bind 127.0.0.1 "$OHM_PORTS"']
