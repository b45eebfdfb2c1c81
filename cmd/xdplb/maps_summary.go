package main

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/xdplb/xdplb/loader"
)

// maxSummaryLines holds for a dataplane of any size.
const maxSummaryLines = 99

// mapSummaries stand in for the sections that have an entry for each probe, client or reason.
var mapSummaries = map[string]func(io.Writer, loader.Dump){
	"counters":  summarizeCounters,
	"echoes":    summarizeEchoes,
	"steerings": func(w io.Writer, dump loader.Dump) { writeMapCount(w, len(dump.Steerings)) },
	"flows":     func(w io.Writer, dump loader.Dump) { writeMapCount(w, len(dump.Flows)) },
	"condemned": func(w io.Writer, dump loader.Dump) { writeMapCount(w, len(dump.Condemned)) },
	"sightings": func(w io.Writer, dump loader.Dump) { writeMapCount(w, len(dump.Sightings)) },
}

// writeMapsSummary only names the empty sections, and cuts the longest ones until all fit.
func writeMapsSummary(w io.Writer, sections []mapSection, dump loader.Dump) error {
	var shown []mapSection
	var bodies [][]string
	var empty []string
	for _, section := range sections {
		if summarize, has := mapSummaries[section.name]; has {
			section.write = summarize
		}
		if body := section.lines(dump); len(body) > 0 {
			shown, bodies = append(shown, section), append(bodies, body)
		} else {
			empty = append(empty, section.name)
		}
	}

	const linesAroundSection, linesAtEnd = 2, 2
	longest := longestThatFits(bodies, maxSummaryLines-linesAroundSection*len(shown)-linesAtEnd)
	var page strings.Builder
	for i, section := range shown {
		body := bodies[i]
		if len(body) > longest {
			body = append(body[:longest-1], fmt.Sprintf("... and %d more lines in `xdplb maps dump %s`", len(body)-longest+1, section.name))
		}
		fmt.Fprintln(&page, section.text(body))
	}
	_, err := fmt.Fprintf(w, "%sEmpty: %s\nThis is a summary. Name a map for all of it, or pass --all.\n", &page, listOrNone(empty))
	return err
}

// longestThatFits returns how many lines each body may keep, if all are to have no more than room.
func longestThatFits(bodies [][]string, room int) int {
	for longest := room; ; longest-- {
		total := 0
		for _, body := range bodies {
			total += min(len(body), longest)
		}
		if total <= room {
			return longest
		}
	}
}

func summarizeCounters(w io.Writer, dump loader.Dump) {
	counters := *dump.Counters
	counters.Reasons = maps.Clone(counters.Reasons)
	maps.DeleteFunc(counters.Reasons, func(_ loader.Reason, count uint64) bool { return count == 0 })
	writeMapCounters(w, loader.Dump{Counters: &counters})
}

// summarizeEchoes keeps each member's latest.
func summarizeEchoes(w io.Writer, dump loader.Dump) {
	latest := slices.SortedFunc(slices.Values(dump.Echoes), func(a, b loader.EchoDump) int {
		return cmp.Or(a.Member.Compare(b.Member), cmp.Compare(a.Age, b.Age))
	})
	writeMapEchoes(w, loader.Dump{Echoes: slices.CompactFunc(latest, func(a, b loader.EchoDump) bool { return a.Member == b.Member })})
}

func writeMapCount(w io.Writer, entries int) {
	if entries > 0 {
		fmt.Fprintln(w, "entries:", entries)
	}
}
