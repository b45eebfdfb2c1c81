package report

import "fmt"

// A cell names a figure.
type cell struct {
	measure   Measure
	contender Contender
}

// A comparison names the two figures whose ratio a row is judged by. The ratio is taken round by round:
// where a machine's speed changes during a run, two medians can come from different speeds.
type comparison func(row Measure) (dividend, divisor cell)

// ratios names the figure in which a row's ratios are kept.
func (c comparison) ratios(row Measure) cell {
	dividend, divisor := c(row)
	return cell{Measure(fmt.Sprintf("%s, over %s's “%s”", dividend.measure, divisor.contender, divisor.measure)), dividend.contender}
}

// target judges the median ratio.
func (c comparison) target(text string, holds func(ratio float64) bool) Target {
	return Target{text, c, func(results Results, row Measure) (bool, string, bool) {
		kept := c.ratios(row)
		figure, measured := results.Find(kept.measure, kept.contender)
		low, high := figure.Spread()
		return holds(figure.Median), fmt.Sprintf(": %s× (%s to %s)", Number(figure.Median), Number(low), Number(high)), measured
	}}
}

// EndRound records the ratios by which a table's targets are judged, from each figure's latest sample.
func (p *Part) EndRound(table Table) {
	for _, row := range table.Rows {
		for _, target := range row.Targets {
			if target.comparison == nil {
				continue
			}
			dividend, divisor := target.comparison(row.Measure)
			// A sample is a difference of two timings, which noise can take to zero or below.
			if above, below := p.latest(dividend), p.latest(divisor); above > 0 && below > 0 {
				kept := target.comparison.ratios(row.Measure)
				p.Record(kept.measure, kept.contender, above/below)
			}
		}
	}
}

// RecordSum records the total of the latest samples of some measures, unless one of them has none.
func (p *Part) RecordSum(sum Measure, contender Contender, terms ...Measure) {
	var total float64
	for _, term := range terms {
		if p.index(term, contender) < 0 {
			return
		}
		total += p.latest(cell{term, contender})
	}
	p.Record(sum, contender, total)
}

// latest returns 0 for a figure without samples.
func (p *Part) latest(figure cell) float64 {
	i := p.index(figure.measure, figure.contender)
	if i < 0 {
		return 0
	}
	return p.samples[i][len(p.samples[i])-1]
}
