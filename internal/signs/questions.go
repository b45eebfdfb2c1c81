package signs

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/frame"
	"github.com/xdplb/xdplb/internal/handshake"
	"github.com/xdplb/xdplb/loader/table"
)

// An answer is something that was heard from a machine, or about it.
type answer struct {
	kind    answerKind
	machine netip.Addr
	at      time.Time
	link    table.Ifindex // zero if unknown
	mac     table.MAC     // what a neighbourReply names, if anything
}

type answerKind int

const (
	// ownWord can only have come from the machine.
	ownWord answerKind = iota
	// gossipAccepted and gossipRefused are its own word too, about a member's gossip port.
	gossipAccepted
	gossipRefused
	// neighbourReply is an ARP reply or a neighbour advertisement, which a proxy may have sent.
	neighbourReply
	// hopLimitExceeded is a router's word that it lies on the way to the machine.
	hopLimitExceeded
)

// question sends one round.
func (a *Asker) question(ctx context.Context, now time.Time, s *subject, pace pace) {
	s.asked, s.answered = now, false
	if s.proxy.admitsQuestion(now) {
		a.solicit(s, s.mac(), 1)
	}
	a.wire.echo(s.Address, s.Link, frame.DefaultTTL)

	if s.silentFor(now) > pace.longSilence && now.Sub(s.knocked) < pace.rest {
		return
	}
	s.knocked = now
	if s.Target.IsValid() {
		a.knock(ctx, s.Address, s.Target, ownWord, ownWord)
	}
	if s.MAC.IsUnicast() {
		a.knock(ctx, s.Address, netip.AddrPortFrom(s.Address, config.GossipPort), gossipAccepted, gossipRefused)
	}
}

// solicit asks a MAC who has the subject's address, if that is on the link.
func (a *Asker) solicit(s *subject, to table.MAC, times int) {
	if !s.way.isOnLink() || !to.IsUnicast() {
		return
	}
	for range times {
		a.wire.solicit(s.way, to, s.Address)
	}
}

// knock tries a handshake in the background. The answer is dated by the question, which surely came before it.
func (a *Asker) knock(ctx context.Context, machine netip.Addr, port netip.AddrPort, ifAccepted, ifRefused answerKind) {
	a.helpers.Go(func() {
		ctx, cancel := context.WithTimeout(ctx, maxHandshakeTime)
		defer cancel()
		start := time.Now()
		switch _, err := handshake.Try(ctx, port); {
		case err == nil:
			deliver(a.answers, answer{kind: ifAccepted, machine: machine, at: start})
		case errors.Is(err, handshake.ErrReset):
			deliver(a.answers, answer{kind: ifRefused, machine: machine, at: start})
		}
	})
}

// deliver drops an answer for which there is no room, as the network might have.
func deliver(answers chan<- answer, heard answer) {
	select {
	case answers <- heard:
	default:
	}
}

func (a *Asker) hear(heard answer) {
	for s := range a.subjects {
		otherLink := heard.link != 0 && heard.link != s.way.link.Index
		if s.Address != heard.machine || otherLink {
			continue
		}
		switch heard.kind {
		case ownWord:
			s.credit(heard.at)
		case gossipAccepted, gossipRefused:
			s.credit(heard.at)
			s.sign.Vacated = heard.kind == gossipRefused
		case neighbourReply:
			a.hearNeighbour(s, heard)
		case hopLimitExceeded:
			s.proxy.noteRouter(heard.at)
		}
	}
}

func (a *Asker) hearNeighbour(s *subject, reply answer) {
	now := time.Now()
	if s.learn(reply.mac) {
		a.locateAt = now // Whether it may be a witness depends on its MAC.
	}
	if otherMachine := reply.mac.IsUnicast() && reply.mac != s.mac(); otherMachine || !s.way.isOnLink() {
		return
	}
	if s.isGateway {
		s.credit(reply.at)
		return
	}

	switch s.proxy.judge(now, reply.at, now.Sub(s.asked)) {
	case believe:
		s.credit(reply.at)
	case confirm:
		a.solicit(s, s.mac(), confirmations)
	case control:
		a.solicit(s, nobody, controlQuestions)
		a.wire.echo(s.Address, s.Link, 1)
	case ignore:
	}
}

func (a *Asker) concludeControl(now time.Time, s *subject) {
	if s.proxy.conclude(now) == confirm {
		a.solicit(s, s.mac(), confirmations)
	}
}
