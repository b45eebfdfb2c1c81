package loader

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"reflect"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/loader/table"
)

const (
	isolatedVariable = "XDPLB_LOADER_TEST_ISOLATED"
	dialVariable     = "XDPLB_LOADER_TEST_DIAL"
	socketVariable   = "XDPLB_LOADER_TEST_SOCKET"

	patience = 20 * time.Second
)

// As root the tests run again in namespaces of their own, so that no thread can reach the machine's
// interfaces or mounts. They share those namespaces, and so never run in parallel. Each worker of
// the fuzzer is a child of that process, and gets its own too.
func TestMain(m *testing.M) {
	var err error
	switch {
	case os.Getenv(dialVariable) != "":
		err = dialAndReport(os.Getenv(dialVariable))
	case os.Getenv(socketVariable) != "":
		err = handOverUDPSocket(must(strconv.Atoi(os.Getenv(socketVariable))))
	case os.Geteuid() != 0:
		m.Run()
	case os.Getenv(isolatedVariable) != strconv.Itoa(os.Getppid()):
		err = runIsolated()
	default:
		if err = setUpLoopback(); err == nil {
			m.Run()
		}
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func runIsolated() error {
	cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
	cmd.Env = append(os.Environ(), isolatedVariable+"="+strconv.Itoa(os.Getpid()))
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Unshareflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS | unix.CLONE_NEWCGROUP,
		Pdeathsig:    unix.SIGKILL,
	}
	return cmd.Run()
}

// setUpLoopback makes local every address that the tests' sockets use.
func setUpLoopback() error {
	loopback, err := netlink.LinkByName("lo")
	if err != nil {
		return err
	}
	errs := []error{netlink.LinkSetUp(loopback)}
	for _, f := range families {
		for _, host := range []byte{hostVIP, hostClient, hostSelf, hostSelf + 1, hostSelf + 2} {
			address := &netlink.Addr{IPNet: netlink.NewIPNet(net.IP(f.address(host).AsSlice())), Flags: unix.IFA_F_NODAD}
			errs = append(errs, netlink.AddrAdd(loopback, address))
		}
	}
	return errors.Join(errs...)
}

// A reporter is a *testing.T or a *rapid.T.
type reporter interface {
	Helper()
	Fatalf(format string, args ...any)
}

func check(t reporter, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

// must is for steps that only prepare a test.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func equal[T any](t reporter, what string, got, want T) {
	t.Helper()
	if reflect.DeepEqual(got, want) {
		return // Far quicker than a diff.
	}
	comparables := cmpopts.EquateComparable(table.MemberID{}, table.MemberID{}.Addr, table.Service{}.Target)
	if diff := cmp.Diff(want, got, comparables, cmpopts.EquateEmpty()); diff != "" {
		t.Fatalf("%s (-want +got):\n%s", what, diff)
	}
}

func eventually(t reporter, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !condition(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func mount(t *testing.T, filesystem string) string {
	t.Helper()
	directory := t.TempDir()
	check(t, unix.Mount(filesystem, directory, filesystem, 0, ""))
	t.Cleanup(func() { check(t, unix.Unmount(directory, unix.MNT_DETACH)) })
	return directory
}

func setSysctl(t *testing.T, name, value string) {
	t.Helper()
	path := "/proc/sys/net/" + name
	before := must(os.ReadFile(path))
	check(t, os.WriteFile(path, []byte(value), 0))
	t.Cleanup(func() { check(t, os.WriteFile(path, before, 0)) })
}

func expectError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got error %v, want one with %q", err, text)
	}
}
