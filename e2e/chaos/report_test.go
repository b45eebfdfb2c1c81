package chaos

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
)

const (
	maxTimelines = 8
	maxExamples  = 6
	// A timeline shows the faults this near to what it explains, and the log lines that lead up to it.
	faultsReach  = 8 * time.Second
	logsLookBack = 3 * time.Second
)

// exposure says how many connections had to work.
type exposure struct{ attempts, exposedAttempts, sessions, survivors int }

func (c checker) exposure(reports reports) (e exposure) {
	for _, report := range reports {
		e.attempts += len(report.Attempts)
		e.sessions += len(report.Sessions)
		e.survivors += len(report.Sessions.Intact())
		for _, attempt := range report.Attempts {
			if c.excuseLostSYN(attempt) == unexcused {
				e.exposedAttempts++
			}
		}
	}
	return e
}

// enough asks for a quarter of each kind.
func (e exposure) enough() bool {
	return 4*e.exposedAttempts >= e.attempts && 4*e.survivors >= e.sessions
}

// summary counts the faults, the connections, and the mishaps by their excuse.
func (c checker) summary(reports reports, findings []finding) string {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	for _, k := range c.kinds {
		if count := len(c.of(k)); count > 0 {
			fmt.Fprintf(table, "%d\t%s\n", count, k)
		}
	}

	e := c.exposure(reports)
	fmt.Fprintf(table, "\n%d\tnew connections, %d of them when no loss would have been excused\n", e.attempts, e.exposedAttempts)
	fmt.Fprintf(table, "%d\tlong-lived connections, %d of which lived to their end\n\n", e.sessions, e.survivors)

	counts := map[string]int{}
	for _, f := range findings {
		counts[fmt.Sprintf("%s:\t%s", f.mishap, cmp.Or(f.excuse, "NOT EXCUSED"))]++
	}
	for _, line := range slices.Sorted(maps.Keys(counts)) {
		fmt.Fprintf(table, "%d\t%s\n", counts[line], line)
	}
	fmt.Fprintf(table, "\n%v\n", tallyNotices(findings))
	_ = table.Flush() // A strings.Builder takes everything.
	return text.String()
}

// expectExcused fails the test with a timeline for each of the first few bursts of unexcused mishaps.
func (r *rig) expectExcused(happened history, findings []finding) {
	r.t.Helper()
	left := slices.DeleteFunc(slices.Clone(findings), func(f finding) bool { return f.excuse != unexcused })
	for shown := 0; len(left) > 0 && shown < maxTimelines; shown++ {
		size := 1
		for size < len(left) && left[size].at.Sub(left[0].at) < resetTime {
			size++
		}
		r.t.Errorf("no fault excuses %d mishaps:\n%s", size, r.timeline(happened, left[:size], left[0].at))
		left = left[size:]
	}
}

// timeline merges faults, mishaps and the agents' logs.
func (r *rig) timeline(happened history, findings []finding, at time.Time) string {
	type entry struct {
		at   time.Time
		text string
	}
	var entries []entry
	for i, f := range findings {
		if i < maxExamples || i == len(findings)-1 {
			entries = append(entries, entry{f.at, fmt.Sprintf("!!!  %s: %v", f.mishap, f.connection)})
		}
	}
	for _, i := range happened.during(around(at, faultsReach, faultsReach)) {
		entries = append(entries,
			entry{i.onset.from, fmt.Sprintf(">>>  %v (took %v)", i.fault, i.onset.length().Round(time.Millisecond))},
			entry{i.repair.from, fmt.Sprintf("<<<  %v (took %v)", i.fault, i.repair.length().Round(time.Millisecond))})
	}
	for _, node := range r.Nodes {
		for _, line := range node.Lines() {
			if around(at, logsLookBack, slack).overlaps(around(line.Time, 0, 0)) && concerns(line.Text, findings) {
				_, untimed, _ := strings.Cut(line.Text, "\t")
				entries = append(entries, entry{line.Time, node.Name() + "  " + untimed})
			}
		}
	}

	slices.SortStableFunc(entries, func(a, b entry) int { return a.at.Compare(b.at) })
	var text strings.Builder
	for _, e := range entries {
		fmt.Fprintln(&text, e.at.Format(timeLayout), e.text)
	}
	return text.String()
}

// concerns leaves out the lines about the unused service, and about a VIP to which nothing happened.
func concerns(line string, findings []finding) bool {
	quoted := func(text string) bool { return strings.Contains(line, strconv.Quote(text)) }
	return !quoted(unusedService) && (len(findings) == 0 || !quoted("vip") || quoted(findings[0].vip.String()))
}
