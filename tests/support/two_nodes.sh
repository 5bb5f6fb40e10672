#!/bin/sh
# Runs two commands, each on a "node" with a network of its own: 10.0.0.1 and 10.0.0.2, on the interface "node".
# Start it with `unshare --map-root-user --net`, so that it touches no real interface.
set -eu
ip link set lo up
unshare --net sleep 600 &
holder=$!
trap 'kill $holder' EXIT
while [ "$(readlink /proc/$holder/ns/net)" = "$(readlink /proc/self/ns/net)" ]; do sleep 0.02; done
ip link add node type veth peer name node netns $holder
ip address add 10.0.0.1/24 dev node
ip link set node up
nsenter --target $holder --net sh -c 'ip link set lo up; ip address add 10.0.0.2/24 dev node; ip link set node up'
nsenter --target $holder --net sh -c "$2" &
second=$!
status=0
sh -c "$1" || status=$?
wait $second || status=$?
exit $status
