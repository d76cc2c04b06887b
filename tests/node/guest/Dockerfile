# The virtual machine's root. Its programs run only there.
ARG BASE
FROM ${BASE}
RUN mkdir -p /etc/initramfs-tools/conf.d \
    && echo MODULES=list >/etc/initramfs-tools/conf.d/few \
    && apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        conntrack containerd containernetworking-plugins initramfs-tools iproute2 iptables kmod \
        mount runc tini \
    && printf '%s\n' virtio_pci virtio_blk ext4 crc32c >>/etc/initramfs-tools/modules \
    && apt-get install --yes --no-install-recommends linux-image-cloud-amd64 \
    && update-alternatives --set iptables /usr/sbin/iptables-legacy \
    && update-alternatives --set ip6tables /usr/sbin/ip6tables-legacy \
    && mkdir -p /node /var/lib/containerd \
    && printf '#!/bin/sh\nmount -o ro /dev/vdb /node && exec sh /node/boot.sh\n' >/sbin/node \
    && chmod +x /sbin/node
