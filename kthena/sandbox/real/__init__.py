"""A sandbox whose one node is real: a kubelet, containerd, CoreDNS and a gateway, in Linux namespaces of their own."""
