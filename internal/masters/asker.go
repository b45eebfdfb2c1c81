package masters

import (
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"reflect"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/mailbox"
	"github.com/xdplb/xdplb/loader/table"
)

// answerLimit is how long a question may be answered.
const answerLimit = Round(2 * time.Second / RoundInterval)

// A Request says what to ask about, and whom to begin with.
type Request struct {
	Config config.Config
	// Peers are the addresses of the config's.
	Peers []netip.Addr
}

// Findings are what an Asker knows. They are never modified.
type Findings struct {
	Memory Memory
	// Statuses are in the order of their services.
	Statuses []admin.Masters
}

// An Asker is a worker's side. It keeps a List for each service.
type Asker struct {
	Wanted mailbox.Mailbox[Request]
	Found  mailbox.Mailbox[Findings]

	port    uint16
	request Request
	found   Findings
	// memory is the latest that had learnt anything, so that a mistaken edit of the peers can be taken back.
	memory  Memory
	lists   map[table.ServiceID]*List
	pending map[nonce]asking
}

// An asking is a question that has yet to be answered.
type asking struct {
	question
	of    netip.AddrPort
	round Round
}

type reply struct {
	from     netip.AddrPort
	datagram []byte
}

// NewAsker returns one that carries on from a memory, once it is given a request.
func NewAsker(memory Memory) *Asker {
	return &Asker{Wanted: mailbox.New[Request](), Found: mailbox.New[Findings](), port: config.GossipPort, memory: memory}
}

// Run puts findings in Found whenever they change, until ctx ends.
func (a *Asker) Run(ctx context.Context) error {
	socket, err := net.ListenUDP("udp", nil)
	if err != nil {
		return fmt.Errorf("open a socket to ask the masters: %w", err)
	}
	replies := make(chan reply)
	both, ctx := errgroup.WithContext(ctx)
	both.Go(func() error { return receive(ctx, socket, replies) })
	both.Go(func() error {
		a.converse(ctx, socket, replies)
		return socket.Close()
	})
	return both.Wait()
}

func receive(ctx context.Context, socket *net.UDPConn, replies chan<- reply) error {
	buffer := make([]byte, maxDatagram+1) // One that is too long must not look whole.
	for {
		size, from, err := socket.ReadFromUDPAddrPort(buffer)
		if ctx.Err() != nil {
			return nil //nolint:nilerr // The end of ctx is what cut the read short.
		}
		if err != nil {
			return fmt.Errorf("receive the masters' answers: %w", err)
		}
		select {
		case replies <- reply{netip.AddrPortFrom(from.Addr().Unmap(), from.Port()), slices.Clone(buffer[:size])}:
		case <-ctx.Done():
		}
	}
}

func (a *Asker) converse(ctx context.Context, socket *net.UDPConn, replies <-chan reply) {
	rounds := time.NewTicker(RoundInterval)
	rounds.Stop() // until the first request
	defer rounds.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case request := <-a.Wanted:
			a.follow(request)
			a.ask(socket)
			rounds.Reset(RoundInterval)
		case <-rounds.C:
			a.ask(socket)
		case r := <-replies:
			a.hear(socket, r)
		}
	}
}

func (a *Asker) follow(request Request) {
	lists := map[table.ServiceID]*List{}
	for service, record := range a.memory.For(request.Config).Services {
		lists[service] = NewList(record)
		if running := a.lists[service]; running != nil && len(record.Masters) > 0 && len(running.record.Masters) > 0 {
			lists[service] = running
		}
	}
	a.request, a.lists, a.pending = request, lists, map[nonce]asking{}
}

func (a *Asker) ask(socket *net.UDPConn) {
	maps.DeleteFunc(a.pending, func(_ nonce, asked asking) bool { return a.lists[asked.service].round-asked.round >= answerLimit })
	for service, list := range a.lists {
		round, addresses := list.NextRound(a.request.Peers)
		a.send(socket, service, round, addresses)
	}
	a.publish()
}

func (a *Asker) send(socket *net.UDPConn, service table.ServiceID, round Round, addresses []netip.Addr) {
	for _, address := range addresses {
		asked := asking{question{service: service}, netip.AddrPortFrom(address, a.port), round}
		rand.Read(asked.nonce[:])
		a.pending[asked.nonce] = asked
		_, _ = socket.WriteToUDPAddrPort(asked.encode(), asked.of) // It is then unanswered, and the checks say why.
	}
}

// hear spends nothing on a datagram unless it is the first reply to a question, from the machine that was asked.
func (a *Asker) hear(socket *net.UDPConn, r reply) {
	n, isAnswer := nonceOf(r.datagram)
	asked := a.pending[n]
	if !isAnswer || asked.of != r.from {
		return
	}
	delete(a.pending, n)
	answer, err := asked.decodeAnswer(r.datagram)
	list := a.lists[asked.service]
	a.send(socket, asked.service, asked.round, list.Hear(r.from.Addr(), asked.round, answer, err))
	// A drain or a death must not wait for the next round, as a mere change of status can.
	if !reflect.DeepEqual(list.record, a.found.Memory.Services[asked.service]) {
		a.publish()
	}
}

func (a *Asker) publish() {
	next := Findings{Memory: emptyMemory(a.request.Config)}
	for _, service := range slices.SortedFunc(maps.Keys(a.lists), table.ServiceID.Compare) {
		next.Memory.Services[service] = a.lists[service].Record()
		next.Statuses = append(next.Statuses, a.lists[service].Status(service))
	}
	if next.Memory.HasLearnt() {
		a.memory = next.Memory
	}
	if !reflect.DeepEqual(next, a.found) {
		a.found = next
		a.Found.Put(next)
	}
}
