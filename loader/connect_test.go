package loader

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// dialAndReport is the body of a client process. It prints whom it believes it reached, and then
// what that server says. An IPv4 address in IPv6 form is dialled as such, which package net won't do.
func dialAndReport(address string) error {
	to := netip.MustParseAddrPort(address)
	fd := must(unix.Socket(domainOf(to.Addr()), unix.SOCK_STREAM, 0))
	if err := unix.Connect(fd, sockaddrOf(to)); errors.Is(err, unix.ECONNREFUSED) {
		fmt.Print("refused")
		return nil
	} else if err != nil {
		return err
	}
	switch peer := must(unix.Getpeername(fd)).(type) {
	case *unix.SockaddrInet4:
		fmt.Print(netip.AddrPortFrom(netip.AddrFrom4(peer.Addr), uint16(peer.Port)), " is ")
	case *unix.SockaddrInet6:
		fmt.Print(netip.AddrPortFrom(netip.AddrFrom16(peer.Addr), uint16(peer.Port)), " is ")
	}
	_, err := os.NewFile(uintptr(fd), "socket").WriteTo(os.Stdout)
	return err
}

func domainOf(address netip.Addr) int {
	return map[family]int{ipv4: unix.AF_INET, ipv6: unix.AF_INET6}[familyOf(address)]
}

func sockaddrOf(at netip.AddrPort) unix.Sockaddr {
	if at.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: at.Addr().As4(), Port: int(at.Port())}
	}
	return &unix.SockaddrInet6{Addr: at.Addr().As16(), Port: int(at.Port())}
}

// newCgroup makes a child of the tests' own cgroup.
func newCgroup(t *testing.T) string {
	t.Helper()
	path := filepath.Join(mount(t, "cgroup2"), fmt.Sprint("xdplb-loader-test-", os.Getpid()))
	check(t, os.Mkdir(path, 0o700))
	t.Cleanup(func() { eventually(t, "the cgroup is removed", func() bool { return os.Remove(path) == nil }) })
	return path
}

func dialFrom(t *testing.T, cgroup string, to netip.AddrPort) string {
	t.Helper()
	return runIn(t, cgroup, dialVariable+"="+to.String())
}

// runIn runs the client process that an environment variable asks for, and returns what it prints.
func runIn(t *testing.T, cgroup, variable string, files ...*os.File) string {
	t.Helper()
	directory := must(os.Open(cgroup))
	defer directory.Close()

	cmd := exec.CommandContext(t.Context(), "/proc/self/exe")
	cmd.Env, cmd.ExtraFiles = append(os.Environ(), variable, "GORACE=atexit_sleep_ms=0"), files
	cmd.SysProcAttr = &syscall.SysProcAttr{UseCgroupFD: true, CgroupFD: int(directory.Fd())}
	output, err := cmd.Output()
	check(t, err)
	return string(output)
}

// greet runs a server that says its name.
func greet(t *testing.T, at netip.AddrPort, name string) (stop func() error) {
	listener := listen(t, at)
	go func() {
		for {
			connection, err := listener.Accept()
			if err != nil {
				return
			}
			fmt.Fprint(connection, name)
			_ = connection.Close()
		}
	}()
	return listener.Close
}

var formsOfTheVIP = map[string]netip.Addr{
	"IPv4": ipv4.address(hostVIP), "IPv6": ipv6.address(hostVIP), "mapped": netip.AddrFrom16(ipv4.address(hostVIP).As16()),
}

func TestConnectHook(t *testing.T) {
	for name, vip := range formsOfTheVIP {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, bpfProgXdplbXdp, map[bool]family{true: ipv4, false: ipv6}[vip.Unmap().Is4()])
			cgroup := newCgroup(t)
			must(r.AttachConnectHook(cgroup))
			check(t, r.SetLease(Lease{ExpiresAt: forever}))

			service := r.service(freshPort(), ready)
			dialled := netip.AddrPortFrom(vip, service.Port)
			expect := func(what, server string) {
				t.Helper()
				r.serve(t, service)
				equal(t, what, strings.TrimPrefix(dialFrom(t, cgroup, dialled), dialled.String()+" is "), server)
			}

			expect("with nobody", "refused")
			service.Peers = []netip.AddrPort{r.endpoint(hostSelf+2, freshPort())}
			greet(t, service.Peers[0], "peer")
			expect("Ready, but with no listener", "peer")
			stop := greet(t, service.Target, "local")
			expect("Ready", "local")
			service.Accepting = false
			expect("not Ready", "peer")
			equal(t, "counter", must(r.Counters()).Reasons["steered_to_peer"], 2)

			check(t, stop())
			service.Accepting, service.Target = true, r.endpoint(hostSelf, freshPort())
			greet(t, service.Target, "target")
			expect("on another port", "target")
			equal(t, "another port", dialFrom(t, cgroup, netip.AddrPortFrom(vip, 1)), "refused")

			heir := r.endpoint(hostSelf+1, freshPort())
			greet(t, heir, "heir")
			service.Accepting = false
			check(t, r.SetLease(Lease{ExpiresAt: Now()}))
			offer := r.datagram(255, beacon(dialled, heir.Port()))
			r.expectIgnored(t, "routed beacon", offer.bytes())
			expect("after a routed beacon", "peer")
			offer.toMAC = broadcast
			r.expectIgnored(t, "beacon", offer.bytes())
			expect("without an agent", "heir")
			check(t, r.SetLease(Lease{ExpiresAt: forever}))
			expect("with an agent again", "peer")
		})
	}
}
