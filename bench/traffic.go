package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/xdplb/xdplb/bench/report"
	"github.com/xdplb/xdplb/lab"
)

const (
	trafficRounds = 7
	// The rate of new connections varies most from one second to the next.
	connectionRounds = 15

	bulkRate       report.Measure = "bulk download, Gbit/s"
	uploadRate     report.Measure = "bulk upload, Gbit/s"
	requestRate    report.Measure = "keep-alive requests a second"
	connectionRate report.Measure = "new connections a second"

	bulkShare       report.Measure = "bulk download"
	uploadShare     report.Measure = "bulk upload"
	requestShare    report.Measure = "keep-alive requests"
	connectionShare report.Measure = "new connections"
)

// A trafficLoad runs for a second. It returns its rate, and the fewest packets that its client can have sent.
type trafficLoad struct {
	rate, share report.Measure
	rounds      int
	run         func(context.Context, *route) (rate float64, packets uint64, err error)
}

func runTraffic(ctx context.Context, s *session) error {
	var loads []trafficLoad
	withBulk := s.have(iperfTool)
	if withBulk {
		loads = append(loads, trafficLoad{bulkRate, bulkShare, trafficRounds, bulk("--reverse")}, trafficLoad{uploadRate, uploadShare, trafficRounds, bulk()})
	}
	if s.have(wrkTool) {
		loads = append(loads, trafficLoad{requestRate, requestShare, trafficRounds, requests()},
			trafficLoad{connectionRate, connectionShare, connectionRounds, requests("--header", "Connection: close")})
	}

	return withClosers(func(c *closers) error {
		var routes []*route
		for _, kind := range s.routeKinds() {
			r, err := kind.build(ctx, c, withBulk)
			if err != nil {
				return fmt.Errorf("set up %s: %w", kind.name, err)
			}
			routes = append(routes, r)
		}
		// Latency comes first, while no closed connections are being cleared away.
		if err := s.measureLatency(ctx, c, routes); err != nil {
			return err
		}
		for _, load := range loads {
			s.progress("%s", load.share)
			if err := s.repeat(ctx, load.rounds, func(round int) error { return load.round(ctx, s.Part, rotated(routes, round)) }); err != nil {
				return fmt.Errorf("%s: %w", load.share, err)
			}
		}
		return nil
	})
}

// rotated lets each route go first in turn.
func rotated(routes []*route, round int) []*route {
	first := round % len(routes)
	return slices.Concat(routes[first:], routes[:first])
}

// round compares each route with the direct one of the same round.
func (l trafficLoad) round(ctx context.Context, part *report.Part, routes []*route) error {
	rates := map[report.Contender]float64{}
	for _, r := range routes {
		if err := r.verified(func() (packets uint64, err error) {
			rates[r.name], packets, err = l.run(ctx, r)
			return packets, err
		}); err != nil {
			return err
		}
	}
	for _, r := range routes {
		part.Record(l.rate, r.name, rates[r.name])
		if r.name != direct {
			part.Record(l.share, r.name, rates[r.name]/rates[direct])
		}
	}
	return nil
}

func bulk(flags ...string) func(context.Context, *route) (float64, uint64, error) {
	return func(ctx context.Context, r *route) (float64, uint64, error) {
		output, err := runTool(ctx, r.client, lab.Cmd(iperfTool.program,
			slices.Concat(flags, []string{"--client", r.target.String(), "--port", strconv.Itoa(int(bulkPort)), "--time", "1", "--json"})...))
		if err != nil {
			return 0, 0, err
		}
		return parseIperf(output)
	}
}

func parseIperf(output string) (gigabits float64, packets uint64, err error) {
	var result struct {
		End struct {
			Received struct {
				Bytes uint64  `json:"bytes"`
				Rate  float64 `json:"bits_per_second"`
			} `json:"sum_received"`
		} `json:"end"`
	}
	if json.Unmarshal([]byte(output), &result) != nil || result.End.Received.Bytes == 0 {
		return 0, 0, fmt.Errorf("iperf3 received nothing: %.2000q", output)
	}
	const largestWindow = 32 << 20 // Each needs an acknowledgement.
	return result.End.Received.Rate / 1e9, result.End.Received.Bytes / largestWindow, nil
}

func requests(flags ...string) func(context.Context, *route) (float64, uint64, error) {
	return func(ctx context.Context, r *route) (float64, uint64, error) {
		url := "http://" + netip.AddrPortFrom(r.target, httpPort).String()
		output, err := runTool(ctx, r.client, lab.Cmd(wrkTool.program,
			slices.Concat(flags, []string{"--threads", "1", "--connections", "32", "--duration", "1s", url})...))
		if err != nil {
			return 0, 0, err
		}
		return parseWrk(output)
	}
}

var wrkPattern = regexp.MustCompile(`(?s)(\d+) requests in.*Requests/sec: *([\d.]+)`)

// parseWrk refuses a run in which any request failed.
func parseWrk(output string) (rate float64, count uint64, err error) {
	if match := wrkPattern.FindStringSubmatch(output); match != nil {
		_, err = fmt.Sscan(match[1]+" "+match[2], &count, &rate)
	}
	if err != nil || count == 0 || strings.Contains(output, "Socket errors") || strings.Contains(output, "Non-2xx") {
		return 0, 0, fmt.Errorf("requests failed: %.2000q", output)
	}
	return rate, count, nil
}
