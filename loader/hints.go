package loader

import (
	"fmt"

	"github.com/xdplb/xdplb/loader/table"
)

// A Hint is where the later packets of some connection in a slot are tried first. It may outlast that connection.
type Hint struct {
	Slot    int            `json:"slot"`
	Backend table.MemberID `json:"backend"`
}

func (d *Dataplane) dumpHints(live *liveTable) ([]Hint, error) {
	dump := []Hint{}
	err := visitEntries(d.maps.Hints, func(slot uint32, hints bpfHints) {
		for _, node := range hints.Nodes {
			if id := live.nodes[nodeIndex(node)]; id.IsValid() {
				dump = append(dump, Hint{int(slot), id})
			}
		}
	})
	if err != nil {
		return nil, fmt.Errorf("read the hints: %w", err)
	}
	return dump, nil
}
