package balance

import (
	"math"
	"time"

	"github.com/xdplb/xdplb/loader/table"
)

const (
	// GrantInterval is long enough for the counts to show what the last passes did.
	GrantInterval = time.Second

	// A backend is passed over while it has more than boundFactor times its share, and boundSlack more.
	boundFactor, boundSlack = 1.125, 2
)

// Passes say how many more new connections are to pass over each backend.
type Passes = map[table.MemberID]uint16

// Always is more passes than are used up before they are granted again.
const Always = math.MaxUint16

// A Bound is `balance: load` for one service.
//
// Counts are always a little old, and a rule that avoided the full backends for as long as they looked full would
// send a whole burst to the emptiest. So each gets only as many passes as would bring it down to its share, and the
// rest of a burst is spread by the hash.
type Bound struct {
	lastExcess map[table.MemberID]float64
}

// Grant is to be called once every GrantInterval. Only an excess that was also there the last time counts, since
// one of short connections goes by itself.
func (b *Bound) Grant(load Load, forwarders int) Passes {
	passes, excess := Passes{}, map[table.MemberID]float64{}
	for _, backend := range load.Backends {
		excess[backend.Member] = backend.excess()
		lasting := min(backend.excess(), b.lastExcess[backend.Member])
		if lasting > (boundFactor-1)*backend.Share+boundSlack {
			passes[backend.Member] = uint16(min(math.Ceil(lasting/float64(forwarders)), Always))
		}
	}
	b.lastExcess = excess
	return passes
}
