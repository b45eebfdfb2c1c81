package duplicates

import (
	"crypto/sha256"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/xdplb/xdplb/loader/table"
)

type broadcast struct {
	from     netip.Addr
	datagram []byte
}

// A segment brings each broadcast to all of its nodes, the sender too.
type segment struct {
	nodes []*Detector
	log   []broadcast
	heard int
}

func (s *segment) join(mac byte, address string) *Detector {
	link := table.Link{MAC: table.MAC{2, 0, 0, 0, 0, mac}}
	if parsed := netip.MustParseAddr(address); parsed.Is4() {
		link.IPv4 = parsed
	} else {
		link.IPv6 = parsed
	}
	node := NewDetector(func(_ table.Link, from netip.Addr, datagram []byte) error {
		s.log = append(s.log, broadcast{from, datagram})
		return nil
	})
	s.nodes = append(s.nodes, node)
	node.Ask([]table.Link{link}, [][]byte{[]byte("the key")})
	for ; s.heard < len(s.log); s.heard++ {
		for _, listener := range s.nodes {
			listener.Hear(s.log[s.heard].from, s.log[s.heard].datagram)
		}
	}
	return node
}

func TestANewcomerLearnsWhatItShares(t *testing.T) {
	for _, tc := range []struct {
		mac           byte
		address, want string
	}{
		{3, "10.0.0.3", "<nil>"},
		{3, "fd00::3", "<nil>"},
		{3, "10.0.0.1", "at 02:00:00:00:00:01, has this node's address 10.0.0.1"},
		{3, "fd00::2", "has this node's address fd00::2"},
		{2, "10.0.0.3", "at fd00::2, has this node's MAC 02:00:00:00:00:02"},
	} {
		var s segment
		s.join(1, "10.0.0.1")
		s.join(2, "fd00::2")
		if got := fmt.Sprint(s.join(tc.mac, tc.address).Err()); !strings.Contains(got, tc.want) {
			t.Errorf("%+v: got %s", tc, got)
		}
	}
}

func TestReplayedRoutedShortAndForgedDatagramsRaiseNoAlarm(t *testing.T) {
	var earlier, later segment
	earlier.join(1, "10.0.0.1")
	earlier.join(2, "10.0.0.1")
	node := later.join(2, "10.0.0.1")
	for _, old := range earlier.log {
		node.Hear(old.from, old.datagram)
	}
	if err := node.Err(); err != nil {
		t.Errorf("after a replay: %v", err)
	}

	answer := earlier.log[len(earlier.log)-1]
	node.token = earlier.nodes[1].token
	node.Hear(netip.MustParseAddr("10.9.0.1"), answer.datagram)
	node.Hear(answer.from, answer.datagram[:len(answer.datagram)-1])
	body := slices.Clone(answer.datagram[:len(answer.datagram)-sha256.Size])
	node.Hear(answer.from, append(body, signature([]byte("another key"), body)...))
	if err := node.Err(); err != nil {
		t.Errorf("after a routed, a short and a forged answer: %v", err)
	}
	if node.Hear(answer.from, answer.datagram); node.Err() == nil {
		t.Error("the whole answer from a neighbour does not count")
	}
}
