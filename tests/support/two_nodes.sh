#!/bin/sh
# Runs two commands, each on a "node" with a network of its own: node1 at 10.0.0.1, and node2 at 10.0.0.2.
# Start it with `unshare --net`, as root or with --map-root-user, so that it touches no real interface.
set -eu
ip link set lo up
unshare --net sleep 900 &
holder=$!
hosts=$(mktemp -d)
trap 'kill $holder; rm -r $hosts' EXIT
while [ "$(readlink /proc/$holder/ns/net)" = "$(readlink /proc/self/ns/net)" ]; do sleep 0.02; done
ip link add node type veth peer name node netns $holder
ip address add 10.0.0.1/24 dev node
ip link set node up
nsenter --target $holder --net sh -c 'ip link set lo up; ip address add 10.0.0.2/24 dev node; ip link set node up'

# As on Debian, a node's own name resolves to an address that no other node can reach.
printf '127.0.0.1 localhost\n127.0.1.1 node1\n10.0.0.2 node2\n' > $hosts/node1
printf '127.0.0.1 localhost\n10.0.0.1 node1\n127.0.1.1 node2\n' > $hosts/node2
as_node='hostname $1 && mount --bind $0/$1 /etc/hosts && exec sh -c "$2"'

nsenter --target $holder --net unshare --uts --mount sh -c "$as_node" $hosts node2 "$2" &
second=$!
status=0
unshare --uts --mount sh -c "$as_node" $hosts node1 "$1" || status=$?
wait $second || status=$?
exit $status
