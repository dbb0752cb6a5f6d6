# Runs its arguments on a host of its own, in new namespaces that nothing leads out of.
#
#   this host   192.168.77.1, fd77::1   services on port 7000, and a resolver on 127.0.0.53
#   the LAN     192.168.77.2, fd77::2   the same on port 7000
#   internet    203.0.113.9             the same, as far.test
#   slow        192.168.77.9            never answers
set -e
here=$(dirname "$0")
ip link set lo up
exec 3< <(exec unshare -n python3 "$here/servers.py" far)
read -r far <&3
ip link add near type veth peer name far netns "$far"
ip address add 192.168.77.1/24 dev near
ip address add 192.168.77.11/24 dev near
ip address add fd77::1/64 dev near nodad
ip link set near up
ip route add 203.0.113.0/24 via 192.168.77.2
ip route add local 10.77.0.0/16 dev lo
ip neighbour add 192.168.77.9 lladdr 02:00:00:00:00:09 dev near
nsenter -t "$far" -n sh -ec 'ip link set lo up; ip address add 203.0.113.9/32 dev lo
  ip address add 192.168.77.2/24 dev far; ip address add fd77::2/64 dev far nodad; ip link set far up'
echo nameserver 127.0.0.53 >"$here/resolv.conf"
mount --bind "$here/resolv.conf" /etc/resolv.conf
exec 4< <(exec python3 "$here/servers.py" near)
read -r _ <&4
"$@" 3<&- 4<&-
