package doctor

import (
	"context"
	"time"

	"github.com/xdplb/xdplb/internal/duplicates"
	"github.com/xdplb/xdplb/loader/table"
)

// checkDuplicates looks for a member with this node's address or MAC. An agent does so itself, and could
// not be told from one.
func (e *exam) checkDuplicates(ctx context.Context, segments wires) (findings []Finding) {
	if !e.inspected || e.status.Agent || e.keys == nil {
		return nil
	}
	for _, link := range e.sites.KnownAs(e.config.VIPs) {
		for _, w := range segments {
			if w.site.Link.Index == link.Index {
				findings = append(findings, w.findDuplicate(ctx, link, e.keys)...)
				break
			}
		}
	}
	return findings
}

func (w wire) findDuplicate(ctx context.Context, link table.Link, keys [][]byte) []Finding {
	const questions = 3
	about := topic{Interface, w.site.Interface.Name}
	t, err := w.tap(duplicates.Source(link))
	if err != nil {
		return []Finding{about.unchecked(err)}
	}
	defer t.conn.Close()

	detector := duplicates.NewDetector(w.sender.Broadcast)
	for asked := 0; asked < questions && ctx.Err() == nil; asked++ {
		detector.Ask([]table.Link{link}, keys)
		for deadline := time.Now().Add(echoInterval); ; {
			from, datagram, err := t.next(deadline)
			if err != nil {
				break
			}
			detector.Hear(from, datagram)
		}
	}
	if err := detector.Err(); err != nil {
		return []Finding{about.problem("%v", err).remedy("compare `ip address` on the members")}
	}
	return nil
}
