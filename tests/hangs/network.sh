#!/bin/sh
# Runs a job on three "hosts", a, b and c, which are network namespaces. As in a cluster, the ranks talk over one
# network (data) and mpirun over another (control).
#   network.sh mpirun HOSTS COMMAND...          such as a:8,b:8. The next two have one rank on each host.
#   network.sh cut "CABLE..." FILE COMMAND...   once FILE has content, pulls cables such as data-b; says what ensued
#   network.sh slow RATE COMMAND...             limits every host's data link
#   network.sh nodes "NODE..." FILE COMMAND...  with no mpirun, and the host before each line. A NODE is a host with its
#                                               variables, as b,NODE_RANK=1. Pulls data-b once FILE has content.
#   network.sh probe                            succeeds if this machine allows all that
# It all happens in namespaces of its own, which go when it ends.
set -eu
PATH=$PATH:/usr/sbin:/sbin

if [ -z "${LOCKSTEP_IN_NAMESPACES:-}" ]; then
    export LOCKSTEP_IN_NAMESPACES=1
    exec unshare --map-root-user --net --mount --pid --fork --kill-child --mount-proc "$0" "$@"
fi

if [ "$1" = login ]; then # what mpirun calls in place of ssh
    host=$2 && shift 2
    exec ip netns exec "$host" unshare --uts sh -c "hostname $host; $*"
fi

mount -t tmpfs none /run
ip link set lo up
for host in a b c; do ip netns add $host && ip -n $host link set lo up; done

lay_network() {
    ip link add "$1" type bridge
    ip address add "$2.100/24" dev "$1"
    ip link set "$1" up
    number=0
    for host in a b c; do
        number=$((number + 1))
        ip link add "$1-$host" type veth peer name "$1" netns $host
        ip link set "$1-$host" master "$1" up
        ip -n $host address add "$2.$number/24" dev "$1"
        ip -n $host link set "$1" up
    done
}

lay_network control 10.0.0
lay_network data 10.0.1

launch() {
    hosts=$1 && shift
    OMPI_MCA_btl=self,tcp OMPI_MCA_oob_tcp_if_include=10.0.0.0/24 OMPI_MCA_btl_tcp_if_include=10.0.1.0/24 \
        mpirun --mca orte_execute_quiet 1 --bind-to none --host "$hosts" --mca plm_rsh_agent "$0 login" --mca plm_rsh_no_tree_spawn 1 \
        --mca routed direct --mca rtc ^hwloc "$@"
}

ranks_left() {
    for host in a b c; do ip netns pids $host; done | xargs -r -I{} cat /proc/{}/comm 2>/dev/null | grep -cvx 'orted\|sh' || true
}

# start_node NODE COMMAND...
start_node() {
    host=${1%%,*} variables=$(echo "$1" | cut -s -d, -f2- | tr , ' ') && shift
    { "$0" login "$host" "MASTER_ADDR=10.0.1.1 $variables $*" 2>&1 && echo "status 0" || echo "status $?"; } |
        sed -u "s/^/$host: /"
}

case $1 in
mpirun) shift && launch "$@" ;;
nodes)
    nodes=$2 sign=$3 && shift 3
    date +%s.%N >/run/began
    (until [ -s "$sign" ]; do sleep 0.05; done && date +%s.%N >/run/began && ip link set data-b down) &
    (for node in $nodes; do start_node "$node" "$@" & done && wait)
    echo "ranks left: $(ranks_left), after $(date +%s.%N | awk -v began="$(cat /run/began)" '{ print $1 - began }') s"
    ;;
probe) tc -n a qdisc add dev data root tbf rate 1mbit burst 64kb latency 1s ;;
slow)
    for host in a b c; do tc -n $host qdisc add dev data root tbf rate "$2" burst 256kb latency 50ms; done
    shift 2
    launch a,b,c "$@"
    ;;
cut)
    cables=$2 sign=$3 && shift 3
    (launch a,b,c "$@" && echo "mpirun's status: 0" || echo "mpirun's status: $?") &
    launcher=$!
    while [ ! -s "$sign" ] && kill -0 $launcher; do sleep 0.05; done
    echo "ranks before the cut: $(ranks_left)"
    for cable in $cables; do ip link set "$cable" down; done
    began=$(date +%s)
    while [ "$(ranks_left)" -gt 0 ] && [ $(($(date +%s) - began)) -lt 30 ]; do sleep 0.1; done
    echo "ranks left: $(ranks_left), after $(($(date +%s) - began)) s"
    case $cables in *control*) ;; *) wait $launcher ;; esac # Open MPI's mpirun waits for a daemon that it cannot reach
    ;;
esac
