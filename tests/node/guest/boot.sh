# The machine's first process, which becomes tini. /node has the programs and this run's settings.
set -eu
export PATH=/node:/usr/sbin:/usr/bin
. /node/addresses

mount -o remount,rw,noatime /
mount -t cgroup2 none /sys/fs/cgroup
mkdir -p /dev/pts /dev/shm /etc/cni/net.d
mount -t devpts none /dev/pts || true
mount -t tmpfs none /dev/shm
mount --make-rshared /
hostname node
: >/etc/resolv.conf
echo "127.0.0.1 localhost node" >/etc/hosts
tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id

modprobe -a virtio_net overlay br_netfilter
echo 1 >/proc/sys/net/ipv4/ip_forward
ip link set lo up
ip address add "$GUEST/16" dev eth0
ip link set eth0 up
# A packet for a Service needs some route before kube-proxy rewrites it. That end has none onward.
ip route add default via "$HOST"
cp /node/bridge.conflist /etc/cni/net.d

# Emulated vectors hash an image more slowly than plain instructions do.
export GODEBUG=cpu.avx=off,cpu.avx2=off,cpu.erms=off
export GOGC=400
containerd --config /node/containerd.toml &
until [ -S /run/containerd/containerd.sock ]; do sleep 0.2; done
export CONTAINERD_NAMESPACE=k8s.io
ctr images import /node/pause.tar
# containerd fetches no layer whose snapshot it has. The top one of each chain holds all its files.
snapshots=/var/lib/containerd/io.containerd.snapshotter.v1.overlayfs/snapshots
made=
while read -r disk chain; do
  for layer in $chain; do
    case $made in *"$layer"*) continue ;; esac
    ctr snapshots prepare new && ctr snapshots commit "$layer" new
    made="$made $layer"
  done
  mount -o ro "/dev/$disk" "$snapshots/$(ls "$snapshots" | sort -n | tail -1)/fs"
done </node/layers
kube-proxy --kubeconfig /node/kubeconfig --proxy-mode iptables --cluster-cidr "$PODS" &
exec tini -- kubelet --config /node/kubelet.json --kubeconfig /node/kubeconfig --node-ip "$GUEST" \
  --housekeeping-interval 60s
