package report

import "fmt"

// A Target is a goal for one row of a table.
type Target struct {
	Text string
	// comparison is set if the target is judged round by round.
	comparison comparison
	// judge gets the row's measure. Its remark says how near the goal the figures are.
	judge func(Results, Measure) (met bool, remark string, measured bool)
}

// Verdict says whether a measure meets the target.
func (t Target) Verdict(results Results, measure Measure) string {
	met, remark, measured := t.judge(results, measure)
	switch {
	case !measured:
		return NotMeasured
	case met:
		return "met" + remark
	default:
		return "**missed**" + remark
	}
}

func bounded(text string, who Contender, holds func(Summary) bool) Target {
	return Target{text, nil, func(results Results, measure Measure) (bool, string, bool) {
		figure, measured := results.Find(measure, who)
		return holds(figure), "", measured
	}}
}

// AtLeast bounds a contender's median from below.
func AtLeast(who Contender, limit float64) Target {
	return bounded(fmt.Sprintf("at least %g", limit), who, func(s Summary) bool { return s.Median >= limit })
}

// AtMost bounds a contender's median from above.
func AtMost(who Contender, limit float64) Target {
	return bounded(fmt.Sprintf("at most %g", limit), who, func(s Summary) bool { return s.Median <= limit })
}

// Never wants every sample to be zero.
func Never(who Contender) Target {
	return bounded("none, ever", who, func(s Summary) bool { return s.Most == 0 })
}

// Below wants a contender's median to be less than a peer's.
func Below(who, peer Contender) Target {
	return Target{fmt.Sprintf("%s below %s", who, peer), nil, func(results Results, measure Measure) (bool, string, bool) {
		ours, haveOurs := results.Find(measure, who)
		theirs, haveTheirs := results.Find(measure, peer)
		return ours.Median < theirs.Median, "", haveOurs && haveTheirs
	}}
}

// Faster wants a peer's cost in a measure to be a multiple of the contender's in the row, in the median round.
func Faster(who Contender, times float64, peer Contender, peerMeasure Measure) Target {
	speedUp := comparison(func(row Measure) (cell, cell) { return cell{peerMeasure, peer}, cell{row, who} })
	return speedUp.target(fmt.Sprintf("%g× %s's speed", times, peer), func(ratio float64) bool { return ratio >= times })
}

// Share wants a contender's cost in the row to be at most a multiple of a peer's, in the median round.
func Share(who Contender, most float64, peer Contender) Target {
	share := comparison(func(row Measure) (cell, cell) { return cell{row, who}, cell{row, peer} })
	return share.target(fmt.Sprintf("at most %g× %s's", most, peer), func(ratio float64) bool { return ratio <= most })
}

// Within wants a contender's cost in the row to be at most a multiple of its own in another measure, in the median round.
func Within(who Contender, times float64, base Measure) Target {
	growth := comparison(func(row Measure) (cell, cell) { return cell{row, who}, cell{base, who} })
	return growth.target(fmt.Sprintf("within %g× of “%s”", times, base), func(ratio float64) bool { return ratio <= times })
}

// Linear wants growth from the first contender to the last to be no worse than proportional to their sizes.
func Linear(small, large Contender, growth float64) Target {
	return Target{fmt.Sprintf("grows at most %.3g×", growth), nil, func(results Results, measure Measure) (bool, string, bool) {
		before, haveBefore := results.Find(measure, small)
		after, haveAfter := results.Find(measure, large)
		return after.Median <= growth*before.Median, ratio(after, before), haveBefore && haveAfter
	}}
}

func ratio(a, b Summary) string {
	if b.Median <= 0 {
		return ""
	}
	return fmt.Sprintf(": %.2f×", a.Median/b.Median)
}
