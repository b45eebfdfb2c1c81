package masters

import (
	"bytes"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

const (
	// answersPerSecond serves a thousand workers that ask about one service in every round, and bounds what a flood can make an agent sign.
	answersPerSecond = 4000
	answerBurst      = answersPerSecond / 4
	// viewLifetime keeps a member whose loop has stopped from vouching for the past. The loop gives a view every second.
	viewLifetime = 3 * time.Second
)

// An Answerer is a member's side. It keeps nothing about those who ask.
type Answerer struct {
	limiter *rate.Limiter
	view    atomic.Pointer[view] // nil until Set
}

type view struct {
	at         time.Time
	cipherKeys [][]byte
	signer     signer
	masters    map[table.ServiceID][]plan.Master
}

// NewAnswerer returns one that is silent until it is Set.
func NewAnswerer() *Answerer {
	return &Answerer{limiter: rate.NewLimiter(answersPerSecond, answerBurst)}
}

// Set gives it the member's keys and what to say. Only one goroutine may call it.
func (a *Answerer) Set(cipherKeys [][]byte, masters map[table.ServiceID][]plan.Master) {
	next := &view{at: time.Now(), cipherKeys: cipherKeys, masters: masters}
	if last := a.view.Load(); last != nil && slices.EqualFunc(last.cipherKeys, cipherKeys, bytes.Equal) {
		next.signer = last.signer
	} else {
		next.signer = newSigner(cipherKeys)
	}
	a.view.Store(next)
}

// Answer returns the reply to a datagram, which is never longer than that, or nil. It is safe for concurrent use.
func (a *Answerer) Answer(datagram []byte) []byte {
	q, isQuestion := decodeQuestion(datagram)
	current := a.view.Load()
	if !isQuestion || current == nil || time.Since(current.at) > viewLifetime || !a.limiter.Allow() {
		return nil
	}
	return q.answer(current.signer, current.masters[q.service])
}
