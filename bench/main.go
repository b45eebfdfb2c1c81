// Command bench measures xdplb beside its peers in the lab, and redraws docs/performance.md from the
// results. It needs root, and a machine with nothing else to do.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/xdplb/xdplb/bench/report"
	"github.com/xdplb/xdplb/lab/workload"
)

// A part is one group of measurements.
type part struct {
	name string
	run  func(context.Context, *session) error
}

var parts = []part{
	{"forwarding", runForwarding},
	{"live", runLive},
	{"traffic", runTraffic},
	{"failover", runFailover},
	{"routed", runRouted},
	{"footprint", runFootprint},
	{"kubeadm", runKubeadm},
	{"scale", runScale},
	{"shares", runShares},
}

type options struct {
	binary, katran, katranDecap, docs string
	kubeVIP                           string
	only                              []string
	quick                             bool
}

func main() {
	workload.Main()

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	err := run(ctx, parseFlags())
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func parseFlags() (o options) {
	var names []string
	for _, p := range parts {
		names = append(names, p.name)
	}
	flag.StringVar(&o.binary, "xdplb", "bin/xdplb", "the `binary` to measure")
	flag.StringVar(&o.katran, "katran", "", "Katran's compiled balancer `object`")
	flag.StringVar(&o.katranDecap, "katran-decap", "", "Katran's compiled decapsulation `object`")
	flag.StringVar(&o.kubeVIP, "kube-vip", "", "kube-vip's `binary`")
	flag.StringVar(&o.docs, "docs", "", "the `directory` whose performance.md and results to update (default docs, and none with -quick)")
	flag.BoolVar(&o.quick, "quick", false, "a trial, with too few rounds to rely on")
	only := flag.String("only", strings.Join(names, ","), "the `parts` to run; the others keep their results, and an empty list only redraws")
	flag.Parse()

	o.only = strings.FieldsFunc(*only, func(r rune) bool { return r == ',' })
	if o.docs == "" && !o.quick {
		o.docs = "docs"
	}
	return o
}

// run saves after every part, and goes on after one that fails, which keeps its earlier results.
func run(ctx context.Context, o options) (err error) {
	for _, name := range o.only {
		if !slices.ContainsFunc(parts, func(p part) bool { return p.name == name }) {
			return fmt.Errorf("there is no part %q: -help lists them", name)
		}
	}
	if o.binary, err = filepath.Abs(o.binary); err != nil {
		return err
	}
	if err := publish(o.docs, nil); err != nil {
		return err
	}

	var failures []error
	for _, p := range parts {
		if !slices.Contains(o.only, p.name) || ctx.Err() != nil {
			continue
		}
		measured, err := p.measure(ctx, o)
		if err != nil {
			fmt.Println("  failed:", err)
			failures = append(failures, fmt.Errorf("%s: %w", p.name, err))
		} else if err := publish(o.docs, report.Results{p.name: measured}); err != nil {
			return err
		}
	}
	return errors.Join(failures...)
}

func (p part) measure(ctx context.Context, o options) (*report.Part, error) {
	fmt.Println(p.name)
	start := time.Now()
	s := &session{o, &report.Part{Machine: thisMachine(), Date: start.Format(time.DateOnly), Quick: o.quick, Peers: map[string]string{}}}
	if err := p.run(ctx, s); err != nil {
		return nil, err
	}
	for _, figure := range s.Figures {
		s.progress("%-56s %-24s %v", figure.Measure, figure.Contender, figure.Summary)
	}
	s.progress("took %v", time.Since(start).Round(time.Second))
	return s.Part, nil
}
