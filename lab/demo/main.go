// Command demo shows xdplb on real traffic: three masters and a client in network namespaces, and a
// power cut. It needs root, and leaves nothing behind.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/fleet"
	"github.com/xdplb/xdplb/lab/workload"
)

const (
	masters    = 3
	beforeCut  = 2 * time.Second
	afterCut   = 4 * time.Second
	startLimit = 30 * time.Second

	bfdInterval = 50 * time.Millisecond
)

func main() {
	workload.Main()
	binary := flag.String("xdplb", "bin/xdplb", "the `binary` to run")
	router := flag.String("router", "", "put the masters in three racks, behind this `suite`: frr or bird")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	err := run(ctx, os.Stdout, *binary, fleet.Suite(*router))
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "demo:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, out io.Writer, binary string, router fleet.Suite) (err error) {
	if binary, err = filepath.Abs(binary); err != nil {
		return err
	}
	network, err := lab.New()
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, network.Close()) }()

	if router == "" {
		return onOneSegment(ctx, out, network, binary)
	}
	return inRacks(ctx, out, network, binary, router)
}

func onOneSegment(ctx context.Context, out io.Writer, network *lab.Lab, binary string) error {
	fmt.Fprintf(out, "Starting %d masters with xdplb in native XDP, and a client.\n", masters)
	cluster, err := fleet.New(network, binary, fleet.Config(config.AttachNative))
	if err != nil {
		return err
	}
	starting, cancel := context.WithTimeout(ctx, startLimit)
	defer cancel()
	if err := cluster.Start(starting, masters); err != nil {
		return fmt.Errorf("the cluster did not start: %w\n%s", err, cluster.Logs())
	}

	cut, err := cluster.CutHolder(ctx, trafficTo(out, fleet.API), beforeCut, afterCut)
	if err != nil {
		return err
	}
	return narrate(out, cut, fmt.Sprintf("%s holds the VIP. Its power is cut, and %s takes over.", cut.Victim.Name(), cut.Successor.Name()))
}

func inRacks(ctx context.Context, out io.Writer, network *lab.Lab, binary string, router fleet.Suite) error {
	if err := router.Installed(); err != nil {
		return fmt.Errorf("the router must be frr or bird, and Debian's package frr or bird2 installed: %w", err)
	}
	fmt.Fprintf(out, "Starting %d masters in %[1]d racks, which announce the VIP to %s by BGP, with BFD every %v.\n", masters, router, bfdInterval)
	starting, cancel := context.WithTimeout(ctx, startLimit)
	defer cancel()
	cluster, err := fleet.StartRouted(starting, network, binary, router, bfdInterval)
	if err != nil {
		return err
	}

	cut, err := cluster.CutPower(ctx, cluster.Nodes[0], trafficTo(out, fleet.RoutedAPI), beforeCut, afterCut)
	if err != nil {
		return err
	}
	return narrate(out, cut, fmt.Sprintf("The power of %s is cut, and the router spreads the VIP over the other two.", cut.Victim.Name()))
}

// trafficTo describes the client's load, and returns it.
func trafficTo(out io.Writer, target netip.AddrPort) workload.Config {
	traffic := workload.Config{Target: target, Interval: 2 * time.Millisecond, Busy: 45, Idle: 45, PingInterval: 20 * time.Millisecond}
	fmt.Fprintf(out, "The client keeps %d connections to %s open, and makes a new one every %v.\n\n", traffic.Busy+traffic.Idle, target, traffic.Interval)
	return traffic
}

func narrate(out io.Writer, cut fleet.PowerCut, event string) error {
	dead := cut.Victim.Name()
	before, after := cut.Attempts.Between(time.Time{}, cut.At), cut.Attempts.Since(cut.At)
	others, own := cut.Sessions.NotServedBy(dead), cut.Sessions.ServedBy(dead)
	if len(before) == 0 || len(before.Failed()) == len(before) {
		return fmt.Errorf("no connection worked: %v", before)
	}

	fmt.Fprintf(out, "  new connections   %s\n", spread(before.Spread()))
	fmt.Fprintf(out, "  open connections  %s\n\n", spread(cut.Sessions.Spread()))
	fmt.Fprintf(out, "%s\n\n", event)
	fmt.Fprintf(out, "  outage            %v (%d new connections lost their first SYN or failed)\n", after.Outage().Round(time.Millisecond), len(after.Failed()))
	fmt.Fprintf(out, "  new connections   %s\n", spread(after.Spread()))
	fmt.Fprintf(out, "  survived          %d of the %d open to the other masters\n", len(others.Intact()), len(others))
	fmt.Fprintf(out, "  ended             %d of the %d open to %s, idle ones too, within %v\n", len(own.Broken()), len(own), dead, cut.LastReset().Round(100*time.Millisecond))

	if broken := others.Broken(); len(broken) > 0 {
		return fmt.Errorf("connections to healthy masters broke: %v", broken)
	}
	return nil
}

func spread(counts map[string]int) string {
	var parts []string
	for _, backend := range slices.Sorted(maps.Keys(counts)) {
		parts = append(parts, fmt.Sprintf("%s %4d", backend, counts[backend]))
	}
	return strings.Join(parts, "   ")
}
