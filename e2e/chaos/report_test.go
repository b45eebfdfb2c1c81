package chaos

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/labtest"
)

const (
	maxTimelines = 8
	maxExamples  = 6
	// A timeline shows the faults this near to what it explains, and the log lines that lead up to it.
	faultsReach  = 8 * time.Second
	logsLookBack = 3 * time.Second
)

// A verdict is all that came of a run.
type verdict struct {
	checker
	reports  reports
	findings []finding
	exposure exposure
}

// objections are the mishaps that nothing excuses.
func (v verdict) objections() []finding {
	return slices.DeleteFunc(slices.Clone(v.findings), func(f finding) bool { return f.excuse != unexcused })
}

// sharingPortsWith adds the mishaps of other connections from the same ports, which may have left something behind.
func (v verdict) sharingPortsWith(some []finding) []finding {
	return slices.DeleteFunc(slices.Clone(v.findings), func(f finding) bool {
		return f.excuse != unexcused && (!f.client.IsValid() || !slices.ContainsFunc(some, func(s finding) bool { return s.client == f.client }))
	})
}

// summary counts the faults, the connections, and the mishaps by their excuse.
func (v verdict) summary() string {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	for _, k := range slices.Compact(slices.Clone(v.kinds)) {
		if count := len(v.of(k)); count > 0 {
			fmt.Fprintf(table, "%d\t%s\n", count, k)
		}
	}

	fmt.Fprintf(table, "\n%v\n", v.exposure)

	counts := map[string]int{}
	for _, f := range v.findings {
		counts[fmt.Sprintf("%s:\t%s", f.mishap, cmp.Or(f.excuse, "NOT EXCUSED"))]++
	}
	for _, line := range slices.Sorted(maps.Keys(counts)) {
		fmt.Fprintf(table, "%d\t%s\n", counts[line], line)
	}
	fmt.Fprintf(table, "\n%v\n", tallyNotices(v.findings))
	_ = table.Flush() // A strings.Builder takes everything.
	return text.String()
}

// expectExcused fails the test with a timeline for each of the first few bursts of unexcused mishaps.
// The whole run's is an artifact.
func (r *rig) expectExcused(v verdict) {
	r.t.Helper()
	happened, left := v.history, v.objections()
	if len(left) > 0 {
		always := period{to: time.Now()}
		whole := r.timeline(happened, v.sharingPortsWith(left), always, func(lab.Line) bool { return true })
		labtest.Check(r.t, os.WriteFile(filepath.Join(r.t.ArtifactDir(), "timeline.txt"), []byte(whole), 0o644))
	}
	for shown := 0; len(left) > 0 && shown < maxTimelines; shown++ {
		size := 1
		for size < len(left) && left[size].at.Sub(left[0].at) < resetTime {
			size++
		}
		r.t.Errorf("no fault excuses %d mishaps:\n%s", size, r.excerpt(happened, left[:min(size, maxExamples)], left[0].at))
		left = left[size:]
	}
}

// excerpt is the part of the timeline that leads up to a moment.
func (r *rig) excerpt(happened history, findings []finding, at time.Time) string {
	return r.timeline(happened, findings, around(at, faultsReach, faultsReach), func(line lab.Line) bool {
		return around(at, logsLookBack, slack).overlaps(around(line.Time, 0, 0)) && concerns(line.Text, findings)
	})
}

// timeline merges mishaps, the faults of a period, and some of the agents' logs.
func (r *rig) timeline(happened history, findings []finding, p period, wanted func(lab.Line) bool) string {
	type event struct {
		at   time.Time
		text string
	}
	var events []event
	for _, f := range findings {
		events = append(events, event{f.at, fmt.Sprintf("%s  %s at %s: %v", cmp.Or(f.excuse, "!!!"), f.mishap, f.vip, f.connection)})
	}
	for _, i := range happened.during(p) {
		events = append(events,
			event{i.onset.from, fmt.Sprintf(">>>  %v (took %v)", i.fault, i.onset.length().Round(time.Millisecond))},
			event{i.repair.from, fmt.Sprintf("<<<  %v (took %v)", i.fault, i.repair.length().Round(time.Millisecond))})
	}
	for _, node := range r.Nodes {
		for _, line := range node.Lines() {
			if wanted(line) {
				_, untimed, _ := strings.Cut(line.Text, "\t")
				events = append(events, event{line.Time, node.Name() + "  " + untimed})
			}
		}
	}

	slices.SortStableFunc(events, func(a, b event) int { return a.at.Compare(b.at) })
	var text strings.Builder
	for _, e := range events {
		fmt.Fprintln(&text, e.at.Format(timeLayout), e.text)
	}
	return text.String()
}

// concerns leaves out the lines about the unused service, and about a VIP to which nothing happened.
func concerns(line string, findings []finding) bool {
	quoted := func(text string) bool { return strings.Contains(line, strconv.Quote(text)) }
	return !quoted(unusedService) && (len(findings) == 0 || !quoted("vip") || quoted(findings[0].vip.String()))
}
