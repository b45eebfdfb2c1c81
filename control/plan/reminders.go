package plan

import (
	"net/netip"
	"time"

	"golang.org/x/time/rate"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/loader/table"
)

// burstGaps separate the announcements that follow a claim or a change among the members. Any one can be
// lost, and some neighbours ignore changes that come too soon after the last.
var burstGaps = [...]time.Duration{exchangeTime / 27, exchangeTime / 9, exchangeTime / 3, exchangeTime}

// defenceBurst is how many rival claims a holder answers at once. After that it answers one in each
// exchangeTime, or two holders that can't talk would flood the segment.
const defenceBurst = 10

// reminders say when a holder's neighbours must be told again.
type reminders struct {
	// advertisement is zero until the first announcement.
	advertisement Advertisement
	serial        uint64
	due           time.Time
	sent          int // in this burst

	owesDefence bool
	defences    *rate.Limiter
}

func newReminders() reminders {
	return reminders{defences: rate.NewLimiter(rate.Every(exchangeTime), defenceBurst)}
}

// withdraw leaves a burst due for when the node next holds the VIP.
func (r *reminders) withdraw() { *r = reminders{serial: r.serial, defences: r.defences} }

func (r *reminders) startBurst() { r.due, r.sent = time.Time{}, 0 }

// step renews the advertisement if an announcement is due, and reports whether it did.
func (r *reminders) step(now time.Time, vip netip.Addr, link table.Link) bool {
	defends := r.owesDefence && r.defences.AllowN(now, 1)
	switch last := len(burstGaps) - 1; {
	case !now.Before(r.due) && r.sent <= last:
		r.due = now.Add(burstGaps[r.sent])
		r.sent++
	case defends && r.sent > last:
		// It may be lost, or overtaken by the rival's, so the end of a burst follows.
		r.due, r.sent = now.Add(burstGaps[last-1]), last
	case !now.Before(r.due):
		r.due = now.Add(reminderInterval)
	case !defends:
		return false
	}
	r.owesDefence = r.owesDefence && !defends
	r.serial++
	r.advertisement = Advertisement{VIP: vip, Link: link, By: config.AnnounceByARP, Serial: r.serial}
	return true
}
