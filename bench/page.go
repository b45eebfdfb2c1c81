package main

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/xdplb/xdplb/bench/report"
	"github.com/xdplb/xdplb/internal/kubeadmbench"
)

// Paths in the docs directory.
const (
	pageFile    = "performance.md"
	chartsDir   = "performance"
	resultsFile = chartsDir + "/results.json"
)

// publish merges parts into the results in a docs directory, if there is one, and redraws its page.
func publish(docs string, fresh report.Results) error {
	if docs == "" {
		return nil
	}
	files, err := draw(docs, fresh)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Join(docs, chartsDir), 0o755); err != nil {
		return err
	}
	// Writing in place keeps the owner, who is not root.
	for name, content := range files {
		if err := os.WriteFile(filepath.Join(docs, name), []byte(content), 0o644); err != nil {
			return err
		}
	}
	return nil
}

// draw returns the contents of every file that publish writes.
func draw(docs string, fresh report.Results) (files map[string]string, err error) {
	results, err := report.Load(filepath.Join(docs, resultsFile))
	if err != nil {
		return nil, err
	}
	maps.Copy(results, fresh)
	page, err := os.ReadFile(filepath.Join(docs, pageFile))
	if err != nil {
		return nil, fmt.Errorf("run in the repository's root, or name its docs with -docs: %w", err)
	}

	files = map[string]string{pageFile: string(page)}
	for name, content := range blocks(results) {
		if files[pageFile], err = report.Fill(files[pageFile], name, content); err != nil {
			return nil, fmt.Errorf("%s: %w", pageFile, err)
		}
	}
	for name, table := range map[string]report.Table{
		"forwarding": firstRows(forwardingTable, 5),
		"live":       firstRows(liveTable, 1),
		"traffic":    trafficTable,
		"failover":   firstRows(failoverTable, 1),
	} {
		files[filepath.Join(chartsDir, name+".svg")] = table.SVG(results)
	}
	files[resultsFile], err = results.Encode()
	return files, err
}

func firstRows(table report.Table, count int) report.Table {
	table.Rows = table.Rows[:count]
	return table
}

// blocks returns what stands between the page's markers.
func blocks(results report.Results) map[string]string {
	return map[string]string{
		"summary":     summary(results),
		"runs":        runs(results),
		"forwarding":  forwardingTable.Markdown(results),
		"paths":       wholePathTable.Markdown(results),
		"budgets":     budgets(results),
		"live":        liveTable.Markdown(results),
		"traffic":     trafficTable.Markdown(results),
		"latency":     latencyTable.Markdown(results),
		"rates":       ratesTable.Markdown(results),
		"failover":    failoverTable.Markdown(results),
		"routed":      routedTable.Markdown(results),
		"footprint":   footprintTable.Markdown(results),
		"kubeadm":     kubeadmbench.Table.Markdown(results),
		"members":     scaleTable(memberSizes, func(z size) int { return z.members }).Markdown(results),
		"services":    scaleTable(serviceSizes, func(z size) int { return z.services }).Markdown(results),
		"connections": scaleTable(connectionSizes, func(z size) int { return z.connections }).Markdown(results),
		"start":       startTable.Markdown(results),
		"shares":      sharesTable.Markdown(results),
	}
}

func runs(results report.Results) string {
	var rows [][]string
	for _, p := range parts {
		run := results[p.name]
		if run == nil {
			rows = append(rows, []string{p.name, report.NotMeasured, "", ""})
			continue
		}
		date := run.Date
		if run.Quick {
			date += ", **a quick trial**"
		}
		var peers []string
		for _, peer := range slices.Sorted(maps.Keys(run.Peers)) {
			peers = append(peers, peer+" "+run.Peers[peer])
		}
		rows = append(rows, []string{p.name, date, run.Machine, strings.Join(peers, "; ")})
	}
	return report.Grid([]string{"part", "date", "machine", "peers"}, rows)
}

// budgets sets the programs' cost against the time that a link allows for a minimal frame.
func budgets(results report.Results) string {
	const wireBits = 8 * (64 + 8 + 12) // the frame, its preamble and the gap
	var rows [][]string
	for _, gigabits := range []float64{10, 25, 100} {
		budget := wireBits / gigabits
		cells := []string{fmt.Sprintf("%g GbE", gigabits), report.Number(1e3 / budget), report.Number(budget)}
		for _, contender := range forwardingTable.Contenders {
			cell := report.NotMeasured
			if cost, measured := results.Find(millionFlows, contender); measured {
				cell = report.Number(cost.Median / budget)
			}
			cells = append(cells, cell)
		}
		rows = append(rows, cells)
	}
	return report.Grid([]string{"link", "million frames a second", "ns for each", "cores for xdplb's program", "cores for Katran's"}, rows)
}
