package chaos

import (
	"slices"
	"time"
)

const timeLayout = "15:04:05.000"

type period struct{ from, to time.Time }

func (p period) length() time.Duration { return p.to.Sub(p.from) }

func (p period) overlaps(other period) bool {
	return !p.to.Before(other.from) && !other.to.Before(p.from)
}

func (p period) reachingBack(by time.Duration) period { return period{p.from.Add(-by), p.to} }

// around returns the time from before ahead of t until after behind it.
func around(t time.Time, before, after time.Duration) period {
	return period{t.Add(-before), t.Add(after)}
}

func earlier(a, b time.Time) time.Time { return slices.MinFunc([]time.Time{a, b}, time.Time.Compare) }
func later(a, b time.Time) time.Time   { return slices.MaxFunc([]time.Time{a, b}, time.Time.Compare) }

// An incident is a fault as it happened. It took effect at some moment of its onset, and ceased at
// some moment of its repair.
type incident struct {
	fault
	onset, repair period
}

// span is all the time in which it may have been in effect.
func (i incident) span() period { return period{i.onset.from, i.repair.to} }

type history []incident

func (h history) where(keep func(incident) bool) (kept history) {
	for _, i := range h {
		if keep(i) {
			kept = append(kept, i)
		}
	}
	return kept
}

func (h history) of(kinds ...kind) history {
	return h.where(func(i incident) bool { return slices.Contains(kinds, i.kind) })
}

func (h history) at(m member) history { return h.among(only(m)) }

func (h history) among(g group) history {
	return h.where(func(i incident) bool { return g.has(i.victim) })
}

func (h history) during(p period) history {
	return h.where(func(i incident) bool { return i.span().overlaps(p) })
}

func (h history) startingIn(p period) history {
	return h.where(func(i incident) bool { return i.onset.overlaps(p) })
}

func (h history) endingIn(p period) history {
	return h.where(func(i incident) bool { return i.repair.overlaps(p) })
}

func (h history) victims() (victims group) {
	for _, i := range h {
		victims |= only(i.victim)
	}
	return victims
}

// separating selects the incidents that keep two members from hearing each other's echoes.
func (h history) separating(a, b member) history {
	return h.where(func(i incident) bool {
		if i.kind == partition {
			return i.separates(only(a), only(b))
		}
		return i.causes(silent) && (i.victim == a || i.victim == b)
	})
}

// stretches joins the spans that are at most gap apart.
func (h history) stretches(gap time.Duration) (joined []period) {
	for _, i := range slices.SortedFunc(slices.Values(h), func(a, b incident) int { return a.onset.from.Compare(b.onset.from) }) {
		last, span := len(joined)-1, i.span()
		switch {
		case last < 0 || i.onset.from.Sub(joined[last].to) > gap:
			joined = append(joined, span)
		case span.to.After(joined[last].to):
			joined[last].to = span.to
		}
	}
	return joined
}
