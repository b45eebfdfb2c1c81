package signs

import (
	"cmp"
	"time"

	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

// A subject is a machine that is being asked: one of the plan's, or a witness.
type subject struct {
	plan.LifeQuery
	since time.Time
	way   way
	// learnedMAC is the latest at which it was found. The kernel forgets that of a machine that falls silent.
	learnedMAC table.MAC
	proxy      proxyTest
	// isGateway spares it the proxy test: a gateway is often a switch, and then its word is the network's.
	isGateway bool

	asked, knocked time.Time // the latest round of questions, and the latest with handshakes
	answered       bool      // since that round
	sign           plan.Sign
}

func (s *subject) mac() table.MAC { return cmp.Or(s.MAC, s.learnedMAC) }

func (s *subject) follow(to way) {
	s.way, s.sign.Own, s.sign.Router = to, to.isOwn, to.gateway
	s.learn(to.mac)
}

// learn takes note of the MAC that its address resolves to, and reports whether that is news.
func (s *subject) learn(mac table.MAC) bool {
	if !mac.IsUnicast() || s.MAC.IsUnicast() || mac == s.learnedMAC {
		return false
	}
	s.learnedMAC, s.proxy = mac, proxyTest{}
	return true
}

// due returns when the next round is.
func (s *subject) due(pace pace) time.Time {
	if s.answered {
		return s.asked.Add(pace.rest)
	}
	return s.asked.Add(pace.retry)
}

// credit records a sign of life, unless it is older than the question or than the last.
func (s *subject) credit(at time.Time) {
	if !at.Before(s.since) && at.After(s.sign.At) {
		s.sign.At, s.answered = at, true
	}
}

// silentFor counts from the latest sign, or else from the first question.
func (s *subject) silentFor(now time.Time) time.Duration {
	return now.Sub(cmp.Or(s.sign.At, s.since))
}
