package lab

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// sysctls maps names to values.
type sysctls map[string]string

// apply sets them in the calling thread's network namespace.
func (s sysctls) apply() error {
	for name, value := range s {
		path, err := sysctlPath(name)
		if err == nil {
			err = writeKernelFile(path, value)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// hostSysctls undoes what a new namespace inherits from the machine, so that
// hosts behave alike everywhere, and makes addresses usable at once.
func hostSysctls() sysctls {
	s := sysctls{
		"net.ipv4.ip_forward":   "0",
		"net.ipv4.tcp_tw_reuse": "1", // a stream of connections would run out of ports
	}
	for _, scope := range []string{"all", "default"} {
		for _, name := range []string{"rp_filter", "arp_ignore", "arp_announce", "arp_filter", "arp_accept", "accept_local", "proxy_arp"} {
			s["net.ipv4.conf."+scope+"."+name] = "0"
		}
		for _, name := range []string{"disable_ipv6", "accept_dad", "accept_ra"} {
			s["net.ipv6.conf."+scope+"."+name] = "0"
		}
	}
	return s
}

// shortLivedOrphans is for a host that loses power. An orphaned socket can keep a route, and with it
// the interface, from being deleted for the two minutes in which it repeats its FIN.
func shortLivedOrphans() sysctls { return sysctls{"net.ipv4.tcp_orphan_retries": "1"} }

func forwardingSysctls() sysctls {
	return sysctls{"net.ipv4.ip_forward": "1", "net.ipv6.conf.all.forwarding": "1"}
}

func routerSysctls() sysctls {
	s := forwardingSysctls()
	s["net.ipv4.conf.all.send_redirects"] = "0"
	s["net.ipv4.conf.default.send_redirects"] = "0"
	// The stock L4 policy reuses the sending socket's hash, which crosses a veth
	// and changes on retransmission. These fields are addresses, protocol and ports.
	for _, family := range []string{"ipv4", "ipv6"} {
		s["net."+family+".fib_multipath_hash_policy"] = "3"
		s["net."+family+".fib_multipath_hash_fields"] = "0x37"
	}
	return s
}

func sysctlPath(name string) (string, error) {
	if !strings.Contains(name, "/") {
		name = strings.ReplaceAll(name, ".", "/")
	}
	path := filepath.Join("/proc/sys", name)
	if !strings.HasPrefix(path, "/proc/sys/net/") {
		return "", fmt.Errorf("sysctl %q belongs to the whole machine: a host has only those under net", name)
	}
	return path, nil
}

// Sysctl reads a network sysctl, named with dots or with slashes.
func (n *Node) Sysctl(name string) (string, error) {
	path, err := sysctlPath(name)
	if err != nil {
		return "", err
	}
	value, err := n.ReadFile(path)
	return strings.TrimSpace(string(value)), err
}

// SetSysctl sets a network sysctl until the power goes.
func (n *Node) SetSysctl(name, value string) error {
	return n.Do(sysctls{name: value}.apply)
}

func writeKernelFile(path, value string) error {
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = file.WriteString(value)
	return errors.Join(err, file.Close())
}
